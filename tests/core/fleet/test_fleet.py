"""Hedging and `shards=auto`, in the benchmark's world with hosts that each test chooses."""

import dataclasses

import pytest

from benchmarks import fleet
from benchmarks.fleet_market import File, make_market
from benchmarks.fleet_world import START, Box, World
from pytest_remotegpu.core import model
from pytest_remotegpu.core.fleet.machine import EndReason, Phase
from pytest_remotegpu.core.model import Instance, MachineSpec, Offer, Status, WarmMachine
from pytest_remotegpu.core.run import Run
from pytest_remotegpu.core.shards.base import Policy
from pytest_remotegpu.errors import OfferTaken, RentingRefused
from pytest_remotegpu.providers.http import Limiter

FINISHED, LOST, LOST_RACE = EndReason.FINISHED, EndReason.LOST, EndReason.LOST_RACE


def market(*first, listed=2000, per_gb=0.001):
    """Good hosts that pull in 50 s. The cheapest take so many seconds, or have this fault."""
    hosts = make_market(0)[:40]
    for number, host in enumerate(hosts):
        quirk = first[number] if number < len(first) else 50
        row = {**host.row, "inet_down": listed, "inet_down_cost": per_gb, "reliability": 1}
        pull_s, fault = (50, quirk) if isinstance(quirk, str) else (quirk, "")
        hosts[number] = dataclasses.replace(host, row=row, pull_s=pull_s, fault=fault)
    return hosts


def one_file(*tests):
    return {"test_a.py": File(1000, list(tests), len(tests))}


def recorded(suite):
    return {f"{name}::test_{n}": s for name, f in suite.items() for n, s in enumerate(f.tests)}


def world_of(hosts, suite, durations=(), shards=None, **limits):
    world = World(hosts, suite, dict(durations), shards)
    world.limits = dataclasses.replace(world.limits, **limits)
    return world


def ends(world):
    return [machine.end_reason for machine in world.run.fleet.machines]


def rented_at(world):
    return [machine.created_at - START for machine in world.run.fleet.machines]


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        (market("silent"), [LOST_RACE, FINISHED]),
        (market(130), [FINISHED, LOST_RACE]),
        (market(400, "error"), [LOST_RACE, LOST, FINISHED]),
        (market(50), [FINISHED]),
        (market(400, listed=200), [FINISHED]),
    ],
    ids=["hedge wins", "hedge loses", "hedge fails", "quick", "as slow as listed"],
)
def test_a_boot_that_is_slow_for_its_host_gets_a_hedge(hosts, expected):
    assert ends(world_of(hosts, one_file(5)).play()) == expected


def test_no_hedge_comes_before_a_minute():
    world = world_of(market("silent", listed=100_000), one_file(5)).play()
    assert 60 <= rented_at(world)[1] - rented_at(world)[0] < 63


@pytest.mark.parametrize("limits", [{"hedges": False}, {"budget": 0.06}], ids=str)
def test_without_leave_or_money_there_is_no_hedge(limits):
    assert ends(world_of(market(400), one_file(5), **limits).play()) == [FINISHED]


def test_a_queued_machine_gets_no_hedge(monkeypatch):
    world = world_of(market(450), one_file(5))
    listed = world._instance

    def queued(box):
        status = {"status": Status.QUEUED} if world.now < START + 400 else {}
        return dataclasses.replace(listed(box), **status)

    monkeypatch.setattr(world, "_instance", queued)
    assert ends(world.play()) == [FINISHED]


def test_a_refused_hedge_does_not_rule_out_a_replacement(monkeypatch):
    world = world_of(market("silent"), one_file(5))
    create = world._create

    def one_at_a_time(machine):
        if any(box.machine.is_wanted for box in world.boxes.values()):
            world._post(model.Created(machine.number, None, RentingRefused("spend_rate_limit")))
        else:
            create(machine)

    monkeypatch.setattr(world, "_create", one_at_a_time)
    assert ends(world.play()) == [LOST, EndReason.NOT_RENTED, FINISHED]


@pytest.mark.parametrize("taken", [11, 12])
def test_taken_offers_have_an_allowance_of_their_own(monkeypatch, taken):
    world = world_of(market(), one_file(5), retries=0)
    create = world._create

    def after_some_refusals(machine):
        if machine.number < taken:
            world._post(model.Created(machine.number, None, OfferTaken("no_such_ask")))
        else:
            create(machine)

    monkeypatch.setattr(world, "_create", after_some_refusals)
    if taken < 12:
        assert ends(world.play()) == [*[EndReason.NOT_RENTED] * taken, FINISHED]
    else:
        with pytest.raises(AssertionError, match="12 offers in a row could not be rented"):
            world.play()


def test_a_run_does_not_wait_for_a_machine_that_it_no_longer_needs():
    suite = one_file(*[5] * 20)
    world = world_of(market(0, 500, listed=200), suite, shards=2).play()
    assert ends(world) == [FINISHED, EndReason.NOT_NEEDED]
    assert world.seconds < world_of(market(0), suite, shards=1).play().seconds + 5


@pytest.mark.parametrize(("tests", "replaced"), [(30, False), (300, True)])
def test_a_machine_is_replaced_only_if_the_next_can_still_help(tests, replaced):
    hosts = market(0, "error", listed=200)
    hosts[1] = dataclasses.replace(hosts[1], pull_s=160)
    world = world_of(hosts, one_file(*[5] * tests), shards=2).play()
    assert ends(world) == [FINISHED, LOST, *[FINISHED] * replaced]


def test_a_suite_that_is_slow_to_collect_gets_fewer_machines():
    def machines(cases):
        suite = {"test_a.py": File(1000, [10] * 200, cases)}
        return len(world_of(market(), suite).play().run.fleet.machines)

    # The second takes each machine five minutes to collect.
    assert machines(200) >= 2 * machines(1_500_000)


def test_a_long_suite_gets_more_machines_and_says_why():
    world = world_of(market(), one_file(*[5] * 720)).play()
    assert world.plan.shards == 1
    assert 10 <= len(world.boxes) <= 16
    assert set(ends(world)) == {FINISHED}
    assert " of tests are left: adding " in world.notices[0]
    assert world.seconds < 800


@pytest.mark.parametrize(
    ("suite", "shards"),
    [
        (one_file(*[5] * 40), None),
        (one_file(200, *[0.05] * 1000), None),
        (one_file(0.05, 200, *[0.05] * 1000), None),
        (one_file(1000, 1000), None),
        (one_file(*[5] * 400), 1),
    ],
    ids=["short", "slow first test", "one slow test", "nothing to share", "told"],
)
def test_one_machine_stays_alone(suite, shards):
    assert len(world_of(market(), suite, shards=shards).play().boxes) == 1


@pytest.mark.parametrize("knows", [False, True])
def test_machines_are_not_added_with_the_money_for_the_tests(knows):
    suite = one_file(*[5] * 600)
    world = world_of(market(), suite, recorded(suite) if knows else {}, budget=0.13).play()
    assert 1 < len(world.boxes) < 8
    assert world.dollars < 0.13


def test_machines_that_are_dear_to_start_are_fewer():
    suite = one_file(*[5] * 720)
    world = world_of(market(per_gb=0.03), suite, recorded(suite)).play()
    assert (world.plan.shards, len(world.boxes)) == (16, 5)
    assert world.notices == ["Using 5 machines: more would cost more to start than they save."]


@pytest.mark.parametrize(("selected", "grows"), [(4, False), (720, True)])
def test_kept_machines_start_at_once_and_others_join_only_a_long_suite(selected, grows):
    hosts = market(0)
    world = world_of(hosts, one_file(*[5] * selected), recorded(one_file(*[5] * 720)))
    host = str(hosts[0].row["id"])
    warm = WarmMachine(
        MachineSpec(), Offer(host, host, "GPU 0", 0.05), Instance("m0", "kept", Status.RUNNING)
    )
    plans, identity = {model.NO_MATRIX: world.plan}, ("0" * 12, "")
    run = Run(world.limits, plans, Policy(), identity, world.now, live=True, warm=[warm])
    assert not run.actions, "it searched"
    run.handle(None, world.now)
    world.boxes[0] = Box(hosts[0], run.fleet.machines[0], START - 100)
    world.play(run)
    assert (len(world.boxes) > 8, world.rows > 0) == (grows, grows)
    assert grows or len(world.boxes) == 1


def test_32_machines_trip_no_rate_limit(monkeypatch):
    scenario = next(each for each in fleet.SCENARIOS if each.shards == 32)
    world = fleet.play(scenario, 0)
    assert sum(Phase.TESTING in box.machine.phases for box in world.boxes.values()) > 24
    assert (len(world.boxes) >= 32, world.throttled) == (True, 0)
    monkeypatch.setattr(Limiter, "reserve", lambda *_: 0.0)
    assert fleet.play(scenario, 0).throttled


@pytest.mark.parametrize("suite", fleet.SUITES)
def test_the_fleet_beats_the_script_and_not_the_planner(suite):
    trial = fleet.trial(fleet.Scenario(suite, ""), 1)
    assert trial.ours.dollars < trial.script.dollars / 2
    assert trial.planner.seconds < trial.best_with_ours_s < trial.ours.seconds
    assert trial.ours.seconds < min(trial.script.seconds * 0.6, trial.best_with_ours_s * 1.2)
