"""How many machines a suite is worth, before the run and while it lasts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...text import count, format_duration
from ..fleet import budget
from ..fleet.fleet import Fleet
from ..fleet.offers import Demand, cost_to_start
from ..fleet.slots import Slot
from ..model import Action, MachineSpec, Notice, Offer
from .estimate import Estimator
from .plan import Plan, machines_for

# To end the run a minute sooner is worth so many minutes of the best offer.
_WORTH_OF_TIME = 100
# Estimates of the work are often low, and a run that runs out of money is worth nothing.
_MARGIN = 1.5
# A kept machine is ready at once.
_WARM_START_S = 5.0
# A guess at the length of the suite needs tests that have taken this part of a boot.
_LEAST_EVIDENCE = 1 / 6


def worth_renting(offers: Sequence[Offer], seconds: float, have: int = 0) -> int:
    """How many of these offers save more of `seconds` of tests than they cost to start."""
    per_second = _WORTH_OF_TIME * offers[0].price_per_hour / 3600 if offers else 0.0
    for index, offer in enumerate(offers):
        others = have + index
        if others and cost_to_start(offer) > per_second * seconds / (others * (others + 1)):
            return index
    return len(offers)


def can_finish(offers: Sequence[Offer], dollars: float, seconds: float, boot: float) -> int:
    """How many of these offers leave money enough for the tests, once all have started."""
    for number in range(len(offers), 1, -1):
        if budget.seconds_for(offers[:number], dollars) >= boot + _MARGIN * seconds / number:
            return number
    return 1


def most_machines(plan: Plan, offers: list[Offer], dollars: float, boot: float) -> tuple[int, str]:
    """The most that a run may start with, and why no more."""
    bounds = {"no more were found": len(offers)}
    if plan.grows_to and plan.seconds:
        bounds["more would cost more to start than they save"] = worth_renting(offers, plan.seconds)
        offers = offers[: can_finish(offers, dollars, plan.seconds, boot)]
    bounds["the budget buys no more"] = budget.how_many(offers, dollars, 2 * boot)
    why = min(bounds, key=bounds.__getitem__)
    return bounds[why], why


class Autoscaler:
    """Decides on more ordinary machines for one matrix entry. Work is in seconds of one machine."""

    def __init__(self, fleet: Fleet, kind: MachineSpec, plan: Plan, actions: list[Action]) -> None:
        self._fleet, self._kind, self._plan, self._actions = fleet, kind, plan, actions
        # How long a new machine takes until its first test.
        self._boot = fleet.limits.typical_boot
        self.may_grow = bool(plan.grows_to)
        self._searched = False
        self._nearly_done_since: float | None = None

    def note_collection(self, seconds: float) -> None:
        """Each new machine must collect the whole suite too."""
        self._boot = self._fleet.limits.typical_boot + seconds

    def step(
        self,
        shards: list[Slot],
        estimator: Estimator,
        first_tests: list[float],
        free: int,
        now: float,
    ) -> int:
        """Returns how many shards to add, and tells those for which it is too late to rent."""
        up = [s.machine.workers for s in shards if s.machine and s.machine.workers]
        workers = sum(up) / len(up) if up else 1
        seconds, enough = estimator.seconds_left(first_tests), _LEAST_EVIDENCE * self._boot
        is_late = self._is_nearly_done(len(up), seconds / workers, now)
        for shard in shards:
            has_tried = bool(shard.failures or shard.machine)
            shard.too_late = is_late and has_tried and estimator.measured_s >= enough
        if not self.may_grow:
            return 0
        if estimator.has_guesses and estimator.measured_s + sum(first_tests) < enough:
            return 0
        parts = min(estimator.parts_left(), sum(up) + free)
        more = self._more(shards, seconds / workers, int(parts / workers), now)
        if more:
            which = f" for {self._kind.variant}" if self._kind.variant else ""
            left = format_duration(seconds)
            text = f"About {left} of tests are left: adding {count(more, 'machine')}"
            self._actions.append(Notice(f"{text}{which}."))
        return more

    def _is_nearly_done(self, up: int, work: float, now: float) -> bool:
        """Whether the machines that are up will finish before a new one could help."""
        if work >= up * self._boot:
            self._nearly_done_since = None
            return False
        self._nearly_done_since = self._nearly_done_since or now
        # After so long the estimate has proved wrong: a test may hang.
        return now < self._nearly_done_since + 1.5 * self._boot

    def _more(self, shards: Sequence[Slot], work: float, parts: int, now: float) -> int:
        """`parts` is how many machines the tests that are left could keep busy."""
        fleet, have = self._fleet, sum(shard.open for shard in shards)
        room = min(self._plan.grows_to - len(shards), parts - have)
        if room <= 0 or not have or any(shard.failed for shard in shards):
            return 0
        if warm := sum(each.kind == self._kind for each in fleet.warm):
            more = min(room, warm, int(work / _WARM_START_S) - have)
            return max(0, more) if all(shard.machine for shard in shards if shard.open) else 0
        # What will be left when a machine that is rented now can begin.
        work -= sum(self._head_start(shard, now) for shard in shards if shard.open)
        wanted = min(room, machines_for(work, self._boot, least_use=0.5) - have)
        # A few large steps, since each is announced.
        if wanted < math.ceil(have / 5) or now + 2 * self._boot > fleet.deadline:
            return 0
        offers = self._offers(shards, Demand(have + wanted, work / (have + wanted)))[:wanted]
        return self._affordable(offers[: worth_renting(offers, work, have)], work, now)

    def _head_start(self, shard: Slot, now: float) -> float:
        machine = shard.machine
        if machine and machine.workers:
            return self._boot
        return min(self._boot, now - machine.created_at) if machine else 0.0

    def _offers(self, shards: Sequence[Slot], demand: Demand) -> list[Offer]:
        offers = self._fleet.offers.of(self._kind)
        if offers.searching or offers.refusal:
            return []
        unclaimed = offers.available[sum(shard.open and not shard.machine for shard in shards) :]
        if not unclaimed and not self._searched:
            self._searched, offers.demand = True, demand
            self._fleet.search(self._kind)
        return unclaimed

    def _affordable(self, offers: list[Offer], work: float, now: float) -> int:
        """What is reserved for the new machines must not be lacking for the tests."""
        fleet, limits = self._fleet, self._fleet.limits
        prices = [each.price_per_hour for each in (*offers, *fleet.offers_in_use(self._kind))]
        money = fleet.money_to_spare(now) - _MARGIN * work * max(prices, default=0.0) / 3600
        for index, offer in enumerate(offers):
            money -= budget.worst_cost_of(offer, limits.boot_timeout + limits.lease)
            if money < 0:
                return index
        return len(offers)
