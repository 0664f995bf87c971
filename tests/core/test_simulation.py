"""Thousands of fault schedules through the shipped core, and proof that they catch mistakes."""

import dataclasses
from collections import Counter

import pytest

from pytest_remotegpu.core.fleet import hedging
from pytest_remotegpu.core.fleet.fleet import Fleet
from pytest_remotegpu.core.fleet.inventory import Inventory
from pytest_remotegpu.core.fleet.machine import State
from pytest_remotegpu.core.fleet.teardown import Teardown
from pytest_remotegpu.core.run import Run
from pytest_remotegpu.scheduling import worksteal
from pytest_remotegpu.scheduling.suite import Suite
from tests.simulators.virtual.invariants import check

SCHEDULES = 2000
HAPPENINGS = ("races it", "lost the race", "tests are left: adding", "Looking for another host")


def test_the_invariants_hold():
    endings, happened = Counter(), Counter()
    for world in map(check, range(SCHEDULES)):
        endings[world.ending] += 1
        happened.update(word for word in HAPPENINGS if word in " ".join(world.notices))
    assert all(happened[word] > 10 for word in HAPPENINGS), happened
    assert all(endings[ending] > 100 for ending in ("green", "failed", "incomplete", "killed"))


def test_the_invariants_hold_while_machines_race():
    others = ("create_lost", "offer_taken", "destroy_fails", "client_killed", "signal", "bad_gpu")
    worlds = [check(seed, {"slow_pull", others[seed % 6]}) for seed in range(400)]
    raced = Counter(w.live for w in worlds if any("races it" in text for text in w.notices))
    assert min(raced[True], raced[False]) > 5, raced


def test_a_machine_that_cannot_end_itself_is_never_kept():
    worlds = [check(seed, {"watchdog_blocked"}) for seed in range(300)]
    boxes = [box for w in worlds if w.live and w.limits.keep for box in w.boxes if box.agent]
    counts = Counter((box.is_blocked, box.kept) for box in boxes)
    assert min(counts[True, False], counts[False, True]) > 10, counts
    assert any("cannot be kept: it cannot reach" in " ".join(w.notices) for w in worlds)


def test_a_seed_replays_exactly():
    for seed in range(20):
        assert check(seed).trace == check(seed).trace


def failed_listing_is_empty(original):
    return lambda self, event, now: original(self, dataclasses.replace(event, error=None), now)


def any_listed_machine_is_ours(original):
    def match(self, instances, now):
        label = self.machines[0].label
        original(self, [dataclasses.replace(each, label=label) for each in instances], now)

    return match


def destroy_needs_no_confirming(original):
    def answered(self, event, now):
        for machine in [each for each in self._attempts if each.id in event.ids]:
            machine.state, machine.gone_at = State.GONE, now
            del self._attempts[machine]

    return answered


def any_machine_is_kept(original):
    return lambda self, machine, obstacle, now: original(self, machine, "", now)


def second_results_count(original):
    def finish(self, test, *args, **options):
        test.done = False
        return original(self, test, *args, **options)

    return finish


def forget_dependencies(original):
    return lambda tests: [test for test in original(tests) if not test.done]


@pytest.mark.parametrize(
    ("owner", "name", "break_it", "caught_as"),
    [
        (Inventory, "listed", failed_listing_is_empty, "billing"),
        (Inventory, "_match_labels", lambda _: lambda *_: None, "billing"),
        (Inventory, "_match_labels", any_listed_machine_is_ours, "foreign machine"),
        (Teardown, "answered", destroy_needs_no_confirming, "billing"),
        (Inventory, "keep_answered", any_machine_is_kept, "cannot end itself was kept"),
        (Fleet, "_money_left", lambda _: lambda *_: 1e6, "over budget"),
        (hedging, "patience", lambda _: lambda _: 10, "a hedge too early"),
        (Suite, "finish", second_results_count, "two results"),
        (worksteal, "with_chains", forget_dependencies, "without those that it depends on"),
        (Run, "not_run", lambda _: lambda _: [], "no result"),
    ],
)
def test_a_broken_safeguard_is_caught(monkeypatch, owner, name, break_it, caught_as):
    monkeypatch.setattr(owner, name, break_it(getattr(owner, name)))
    with pytest.raises(AssertionError, match=caught_as):
        [check(seed) for seed in range(SCHEDULES)]
