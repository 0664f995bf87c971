"""What must hold at the end of every schedule."""

from collections import Counter

from pytest_remotegpu.core.budget import DESTROY_MARGIN_S
from pytest_remotegpu.core.labels import parse_label, run_state
from pytest_remotegpu.core.suite import TestDone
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
        check_nothing_is_left(world)
    except Exception as error:
        error.args = (f"seed {seed}, faults {sorted(world.faults)}: {error}",)
        raise
    return world


def check_results(world):
    run, stop = world.run, world.run.stop_reason
    assert world.trace[-1][0] < START + world.limits.timeout + 300, "the run ended late"
    done = [output for output in run.outputs if isinstance(output, TestDone)]
    results = Counter((each.file.name, each.position) for each in done)
    missing = run.not_run()
    for each in missing:
        assert each.cause, "an error without its cause"
        if isinstance(each.what, str):
            results.update((each.what, n) for n in range(len(world.suite.get(each.what, ()))))
        else:
            file, _, name = each.what.nodeid.partition("::test_")
            results[file, int(name.partition("[")[0])] += 1
    assert set(results.values()) <= {1}, "a test has two results"

    tests = {(file, n) for file, cases in world.suite.items() for n in range(len(cases))}
    failed = any(r.outcome == "failed" for each in done for r in each.reports)
    failed |= run.suite.has_collection_errors()
    if not (stop and not stop.cause and failed):
        assert set(results) == tests, "a test has no result"
    complete = not missing and not (stop and stop.cause)
    if not failed and complete:
        assert {(file, n) for file, n, _ in world.executed} == tests, "falsely green"
        assert all(world.suite[file][n][1] == "passed" for file, n in tests), "falsely green"
    if not world.faults:
        assert complete, "incomplete for no reason"
        assert len(world.executed) == len({each[:2] for each in world.executed}), "a test ran twice"
    return "failed" if failed else "green" if complete else "incomplete"


def check_money(world):
    spent = 0.0
    for box in world.boxes:
        due = box.machine.paid_until + DESTROY_MARGIN_S
        end = world.now if box.destroyed is None else box.destroyed
        could_end_itself = box.ends_itself and box.started <= box.machine.paid_until
        if not could_end_itself and world.faults & HINDERING:
            end = min(end, due)
        assert end <= max(due, box.created + DESTROY_MARGIN_S), "billing past its paid-until time"
        spent += (
            box.offer.price_per_hour * max(0, end - box.created) / 3600 + box.offer.transfer_usd
        )
    assert spent <= world.limits.budget + 1e-9, "over budget"


def check_nothing_is_left(world):
    if world.settled:
        named = {machine.label for machine in world.run.survivors()}
        ended_at = world.trace[-1][0]
        alive = {b.label for b in world.boxes if b.destroyed is None or b.destroyed > ended_at}
        assert alive <= named, "a machine is billing, and the run did not say so"
    # One `reap`, by the ledger of the dead run or, from another computer, by expiry alone.
    by_ledger = world.random.random() < 0.5
    world.now += 60 if by_ledger else world.limits.timeout + 120
    for instance in world.listing():
        label = parse_label(instance.label)
        alive = False if label and label.run == RUN and by_ledger else None
        if label and run_state(label, world.now, alive).abandoned:
            world.destroy(next(b for b in (*world.boxes, *world.foreign) if b.id == instance.id))
    assert not world.billing(), "a machine survived `reap`"
    assert all(box.destroyed is None for box in world.foreign), "a foreign machine was touched"
