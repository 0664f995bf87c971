"""Which offers are taken, and what earlier runs have taught about their hosts."""

import dataclasses

import pytest

from pytest_remotegpu.core.fleet.machine import End, EndReason, Machine
from pytest_remotegpu.core.fleet.offers import Demand, OfferPool, shortlist
from pytest_remotegpu.core.fleet.reputation import (
    FAILED,
    SLOW,
    WORKED,
    HostOutcome,
    apply_history,
    host_outcomes,
)
from pytest_remotegpu.core.model import MachineSpec, Offer

USUAL = Offer("", "", "A", 0.1, 0.01, 0.03, start_s=25, pull_s=150, gpu_speed=40, cpu_speed=3)
NOW, DAY = 1_800_000_000, 86400


def offer(name, **changes):
    return dataclasses.replace(USUAL, id=name, host=name, **changes)


def order(offers, machines=1, seconds=300, last_gpu=None):
    return "".join(each.id for each in shortlist(offers, Demand(machines, seconds), last_gpu))


@pytest.mark.parametrize(
    "flaw",
    [
        {"pull_s": 800},
        {"transfer_usd": 0.3},
        {"reliability": 0.8},
        {"gpu_speed": 10},
        {"cpu_speed": 1.5},
    ],
    ids=str,
)
def test_the_cheapest_hour_loses_by_any_flaw(flaw):
    others = [offer("b"), offer("c")]
    assert order([*others, offer("a", price_per_hour=0.09)]) == "abc"
    assert order([offer("a", price_per_hour=0.09, **flaw), *others]) == "bca"


def test_the_hourly_price_counts_for_more_in_a_long_run():
    offers = [offer("a", price_per_hour=0.05, transfer_usd=0.06), offer("b")]
    assert (order(offers, seconds=60), order(offers, seconds=3600)) == ("ba", "ab")


def test_one_model_is_kept_to_but_not_at_any_price():
    offers = [offer("a", gpu="B", pull_s=100), offer("b"), offer("c")]
    assert order(offers, 2) == "bca"
    assert order([*offers, offer("d", gpu="B", price_per_hour=0.2)], 2, last_gpu="B") == "adbc"
    assert order([*offers, offer("d", gpu="B", transfer_usd=0.64)], 2, last_gpu="B") == "bcad"


def test_offers_that_say_nothing_of_their_hosts_keep_their_order():
    assert order([Offer("a", "a", "A", 2.0), Offer("b", "b", "A", 1.0)]) == "ab"


def test_history_moves_hosts_up_and_down_and_fades():
    offers = [offer(name) for name in "abcde"]
    history = [
        HostOutcome("a", NOW, FAILED),
        HostOutcome("b", NOW, SLOW),
        HostOutcome("c", NOW, WORKED, "another image"),
        HostOutcome("e", NOW, WORKED, "ours"),
    ]
    known = apply_history(offers, history, "ours", NOW + 60)
    assert order(known, 2) == "ecdba"
    assert known[-1].transfer_usd == USUAL.transfer_usd, "the budget must reserve it all the same"
    later = apply_history(offers, history, "ours", NOW + 60 * DAY)
    assert (later[0].reliability, later[-1].holds_image) == pytest.approx((1, 0), abs=0.001)


def machine(name, reason, seconds, **facts):
    rented = Machine(0, 0, offer(name), "", NOW, NOW, id=name, answered_at=NOW, **facts)
    rented.mark_released(End(reason), NOW + seconds)
    return rented


def test_a_host_is_blamed_only_for_what_it_did():
    locked_out = machine("locked", EndReason.LOST, 300, running_at=NOW + 100)
    machines = [
        machine("good", EndReason.FINISHED, 500, running_at=NOW + 100, heard_at=NOW + 120),
        machine("broken", EndReason.LOST, 50),
        machine("stuck", EndReason.LOST_RACE, 400),
        machine("hedge", EndReason.LOST_RACE, 30),
        machine("unneeded", EndReason.NOT_NEEDED, 100),
        locked_out,
    ]
    assert {past.host: past.outcome for past in host_outcomes(machines, "ours")} == {
        "good": WORKED,
        "broken": FAILED,
        "stuck": SLOW,
        "locked": FAILED,
    }
    assert not list(host_outcomes([locked_out], "ours")), "our own firewall would do the same"


def test_a_gpu_without_kernels_rules_out_those_that_can_have_none_either():
    offers = [Offer(str(c), str(c), "GPU", capability=c) for c in (7.5, 8.0, 8.6, 8.9, 12.0)]
    pool, kind = OfferPool(None), MachineSpec()
    pool.of(kind).demand = Demand(2)
    pool.refill(kind, offers, ())
    pool.lacks_kernels(offers[2])
    for _ in ("at once", "after another search"):
        assert [each.capability for each in pool.of(kind).available] == [7.5, 8.9, 12.0]
        pool.refill(kind, offers, ())
