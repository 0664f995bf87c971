"""Money: what machines may cost at worst, and what they probably did cost."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..model import Offer
from .machine import Machine, Phase, State

# Reserved past each paid-until time, for the watchdog to notice it and its request to arrive.
DESTROY_MARGIN_S = 5.0


def worst_cost_of(offer: Offer, seconds: float) -> float:
    """The most that a machine can cost if its deadline is `seconds` after its creation."""
    billed = seconds + DESTROY_MARGIN_S + offer.billing_step_s
    return offer.price_per_hour * billed / 3600 + offer.transfer_usd


def seconds_for(offers: Sequence[Offer], dollars: float) -> float:
    """How long `dollars` can keep a new machine from each of these offers."""
    hourly = sum(offer.price_per_hour for offer in offers)
    left = dollars - sum(
        o.transfer_usd + o.price_per_hour * o.billing_step_s / 3600 for o in offers
    )
    if not hourly:
        return math.inf if left >= 0 else 0.0
    return left / hourly * 3600 - DESTROY_MARGIN_S


def how_many(offers: Sequence[Offer], dollars: float, seconds: float) -> int:
    """How many of the first offers `dollars` can keep for `seconds`; one at least."""
    counts = range(len(offers), 1, -1)
    return next((n for n in counts if seconds_for(offers[:n], dollars) >= seconds), 1)


def reserved(machines: Iterable[Machine], now: float) -> float:
    """The most that these machines can have cost once they are gone."""
    total = 0.0
    for machine in machines:
        if machine.state is State.KEPT:
            total += worst_cost_of(machine.offer, machine.paid_until - machine.created_at)
        elif machine.state is not State.GONE:
            total += worst_cost_of(machine.offer, max(machine.paid_until, now) - machine.created_at)
        elif machine.confirmed_at is not None:
            seconds = machine.confirmed_at - machine.created_at + machine.offer.billing_step_s
            total += machine.offer.price_per_hour * seconds / 3600 + machine.offer.transfer_usd
    return total


def runs_out_at(machines: Sequence[Machine], dollars: float, now: float) -> float:
    """When a budget of `dollars` is used up, if all the wanted machines stay."""
    wanted = [machine for machine in machines if machine.is_wanted]
    hourly = sum(machine.offer.price_per_hour for machine in wanted)
    if not hourly:
        return math.inf
    paid_until = max(now, min(machine.paid_until for machine in wanted))
    return paid_until + max(0.0, dollars - reserved(machines, now)) / hourly * 3600


def likely_cost(machine: Machine, now: float, transfer_usd: float | None = None) -> float:
    """Our estimate of the bill. `transfer_usd` is the provider's own figure, if it has one."""
    if machine.id is None:
        return 0.0
    offer, end = machine.offer, now if machine.gone_at is None else machine.gone_at
    running_at = end if machine.running_at is None else min(machine.running_at, end)
    booting = max(0.0, running_at - (machine.answered_at or machine.created_at))
    if transfer_usd is None:
        transfer_usd = 0.0 if machine.running_at is None else offer.transfer_usd
    hourly = offer.boot_price_per_hour * booting + offer.price_per_hour * (end - running_at)
    if offer.billing_step_s:
        hourly += offer.price_per_hour * (-(booting + end - running_at) % offer.billing_step_s)
    return hourly / 3600 + transfer_usd


def cost_of_all_tests(
    machines: Sequence[Machine], finished: int, tests: int, now: float
) -> float | None:
    """What all the tests would cost at the pace of the finished ones, if there are any."""
    used = [machine for machine in machines if Phase.TESTING in machine.phases]
    if not used or not finished:
        return None
    testing = sum(
        m.offer.price_per_hour * (m.phases.get(Phase.ENDING, now) - m.phases[Phase.TESTING]) / 3600
        for m in used
    )
    spent = sum(likely_cost(machine, now) for machine in machines)
    return spent + testing * (tests - finished) / finished
