"""What must hold at the end of every schedule."""

from collections import Counter

from pytest_remotegpu.core.fleet.budget import DESTROY_MARGIN_S
from pytest_remotegpu.core.fleet.labels import parse_label, run_state
from pytest_remotegpu.core.fleet.machine import EndReason
from pytest_remotegpu.core.outputs import Rechecked, TestDone
from pytest_remotegpu.protocol.items import DEPENDENCY
from pytest_remotegpu.protocol.requirements import NO_REQUIREMENTS
from tests.simulators.virtual.world import RUN, START, World

# With these, the controller may be unable to destroy on time a machine that cannot end itself.
HINDERING = {"client_killed", "sleep", "outage", "bad_key", "destroy_fails", "gateway", "throttle"}
HINDERING |= {"list_lag", "list_error"}


def check(seed, faults=None):
    world = World(seed, faults)
    try:
        world.play()
        assert world.dead or world.settled, "the run never ended"
        world.ending = "killed" if world.dead else check_results(world)
        check_money(world)
        check_fleet(world)
        check_nothing_is_left(world)
    except Exception as error:
        error.args = (f"seed {seed}, faults {sorted(world.faults)}: {error}",)
        raise
    return world


def check_results(world):
    assert world.trace[-1][0] < START + world.limits.timeout + 300, "the run ended late"
    endings = {check_entry(world, entry) for entry in world.run.entries.values()}
    return min(endings, key=["failed", "incomplete", "green"].index)


def place_of(item):
    file, _, name = item.nodeid.partition("::test_")
    return file, int(name.partition("[")[0])


def check_entry(world, entry):
    run, stop = world.run, entry.stop_reason or world.run.stop_reason
    every = [output for output in run.outputs if isinstance(output, TestDone)]
    done = [each for each in every if each.origin.variant == entry.variant]
    assert all(entry.variant.model in ("", each.origin.gpu) for each in done), (
        "a result on the wrong GPU"
    )
    results = Counter(place_of(each.item) for each in done)
    missing = [each for each in run.not_run() if each.variant == entry.variant]
    for each in missing:
        assert each.cause, "an error without its cause"
        if isinstance(each.what, str):
            results.update((each.what, n) for n in range(len(world.suite.get(each.what, ()))))
        else:
            results[place_of(each.what)] += 1
    assert set(results.values()) <= {1}, "a test has two results"

    tests = set(world.order)
    failed = any(each.result.failures for each in every)
    failed |= any(each.tally.has_collection_errors for each in run.entries.values())
    if not (stop and not stop.cause and failed):
        assert set(results) == tests, "a test has no result"
    complete = not missing and not (stop and stop.cause)
    executed = [each for each in world.executed if each[2].machine.kind.variant == entry.variant]
    passes = [(file, n) for file, n, _, outcome, _ in executed if outcome == "passed"]
    if not failed and complete:
        assert set(passes) == tests, "falsely green"
        check_dependencies(world, executed)
    if not world.faults:
        assert complete, "incomplete for no reason"
        # On the logs link, the next machine cannot be told of a file whose ids keep changing.
        unstable = {file for file, _ in world.unstable if world.needs and not world.live}
        once = [each for each in passes if each[0] not in unstable and not is_chained(world, each)]
        assert len(once) == len(set(once)), "a test ran twice"
        for each in done if not stop else ():
            file, n = place_of(each.item)
            fails = world.suite[file][n][1] in ("failed", "crashes")
            if not is_chained(world, (file, n)):
                assert bool(each.result.failures) == fails, "a crowded test was not run alone"
                assert not fails or len(each.earlier) == world.policy.reruns, "wrong reruns"
        if world.policy.rechecks and world.live and not stop:
            check_rechecks(world, done, every)
    return "failed" if failed else "green" if complete else "incomplete"


def check_rechecks(world, done, every):
    """Without faults, each failure runs again on its own host, and has run on another."""
    hosts = {machine.name: machine.offer.host for machine in world.run.fleet.machines}
    rechecks = [each for each in world.run.outputs if isinstance(each, Rechecked)]
    for failure in done:
        test, own_host = place_of(failure.item), hosts[failure.origin.name]
        again = [each for each in rechecks if each.failure.result is failure.result]
        if not failure.result.failures or is_chained(world, test):
            assert not again, "a needless recheck"
            continue
        assert all(each.is_same_host == (hosts[each.origin.name] == own_host) for each in again)
        assert sum(each.is_same_host for each in again) == 1, "not rechecked on its own host"
        in_matrix = [each for each in every if place_of(each.item) == test]
        tried_on = {hosts[each.origin.name] for each in (*again, *in_matrix)}
        offered = {offer.host for offer in world.offers}
        assert len(tried_on) > 1 or len(offered) < 20, "not rechecked on another host"


def is_chained(world, test):
    return world.ties.get(test, [""])[0].startswith(DEPENDENCY)


def check_dependencies(world, executed):
    """pytest-dependency would skip a test whose process has not run the tests before it."""
    for file, n, _, _, before in executed:
        if is_chained(world, (file, n)):
            chain = [test for test, ties in world.ties.items() if ties == world.ties[file, n]]
            earlier = {test for test in chain if world.order[test] < world.order[file, n]}
            assert earlier <= set(before), "a test ran without those that it depends on"


def check_money(world):
    spent = 0.0
    for box in world.boxes:
        due = box.machine.paid_until + DESTROY_MARGIN_S
        end = world.now if box.destroyed is None else box.destroyed
        could_end_itself = box.ends_itself and box.started <= box.machine.paid_until
        assert not box.kept or not box.is_blocked, "a machine that cannot end itself was kept"
        # A kept machine may be stopped by its provider later, and then nobody is there to see it.
        if not could_end_itself and (world.faults & HINDERING or box.kept):
            end = min(end, due)
        assert end <= max(due, box.created + DESTROY_MARGIN_S), "billing past its paid-until time"
        spent += (
            box.offer.price_per_hour * max(0, end - box.created) / 3600 + box.offer.transfer_usd
        )
    assert spent <= world.limits.budget + 1e-9, "over budget"


def check_fleet(world):
    for machine in world.run.fleet.machines:
        lost_race = machine.end_reason is EndReason.LOST_RACE
        assert not (lost_race and machine.heard_at), "the winner was destroyed"
        assert machine.end or not world.settled, "a machine was forgotten"
    for entry in world.run.entries.values():
        ordinary = {
            slot.number for slot in entry.shards.slots if slot.kind.needs == NO_REQUIREMENTS
        }
        assert len(ordinary) <= (world.shards or 6), "more shards than were allowed"


def check_nothing_is_left(world):
    if world.settled:
        named = {machine.label for machine in world.run.survivors()}
        ended_at = world.trace[-1][0]
        alive = {b.label for b in world.boxes if b.destroyed is None or b.destroyed > ended_at}
        named |= {box.label for box in world.boxes if box.kept}
        assert alive <= named, "a machine is billing, and the run did not say so"
    # One `reap`, by the ledger of the dead run or, from another computer, by expiry alone.
    by_ledger = world.random.random() < 0.5
    world.now += 60 if by_ledger else world.run.fleet.latest - START + 120
    for instance in world.listing():
        label = parse_label(instance.label)
        alive = False if label and label.run == RUN and by_ledger else None
        if label and run_state(label, world.now, alive).abandoned:
            world.destroy(next(b for b in (*world.boxes, *world.foreign) if b.id == instance.id))
    assert not world.billing(), "a machine survived `reap`"
    assert all(box.destroyed is None for box in world.foreign), "a foreign machine was touched"
