"""Keeps a machine in each open shard, within the budget: offers, spares, replacements, leases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import KeyRefused, NoOffers, OfferTaken, RemoteGpuError, RentingRefused
from . import budget
from .inventory import Inventory
from .labels import Label
from .market import Market
from .model import (
    Action,
    Connect,
    Create,
    Created,
    Lease,
    Limits,
    Machine,
    Notice,
    Search,
    Searched,
    State,
    Status,
)
from .text import dollars, one_line, span

# How long a shard waits for a create with an unclear answer to show up, before taking a spare.
_ADOPTION_WAIT_S = 15.0
# More would only queue at the provider's rate limit, using up their paid time.
_CREATES_AT_ONCE = 4
_SHORTEST_RENTAL_S = 3.0
# On a one-way link nothing can be taken back from a machine, so this much is kept for spares.
_KEPT_FOR_SPARES = 0.15
_LABEL_GRACE_S = 60


@dataclass
class _Shard:
    open: bool = True
    failed: bool = False
    failures: int = 0
    machine: Machine | None = None
    last_loss: str = ""


@dataclass
class News:
    """What the scheduler must hear."""

    # Each machine, and whether the test that it was running may have been the cause.
    lost: list[tuple[Machine, bool]] = field(default_factory=list)
    failed_shards: list[tuple[int, str]] = field(default_factory=list)
    fatal: RemoteGpuError | None = None


class Fleet:
    def __init__(
        self,
        limits: Limits,
        identity: tuple[str, str],
        started: float,
        actions: list[Action],
        last_gpu: str | None = None,
    ) -> None:
        """`identity` is the run's id and the user's label."""
        self.limits = limits
        self.deadline = started + limits.timeout
        self.inventory = Inventory(limits, actions, self._trouble)
        self.market = Market(last_gpu)
        self.news = News()
        self.out_of_money = False
        self.any_unclear = False
        # Gives a shard's recorded orders; None on a live link.
        self.share_for: Callable[[int], dict[str, Any]] | None = None
        self._identity = identity
        self._actions = actions
        self._shards: dict[int, _Shard] = {}
        self._now = started
        self._searching = False
        self._searched_with: int | None = None
        self._no_offers = "no offer is left"
        self._refusal = ""
        self._halted = False

    @property
    def machines(self) -> list[Machine]:
        return self.inventory.machines

    def open_shards(self) -> list[int]:
        return [number for number, shard in self._shards.items() if shard.open]

    def machine_of(self, shard: int) -> Machine | None:
        return self._shards[shard].machine

    def open_shard(self, number: int) -> bool:
        """Returns False for a shard that has used up its replacements."""
        shard = self._shards.setdefault(number, _Shard())
        shard.open = not (shard.failed or self._halted)
        return shard.open

    def close_shard(self, number: int, fate: str, now: float) -> None:
        shard = self._shards[number]
        shard.open = False
        if shard.machine:
            self.inventory.dismiss(shard.machine, fate, now)
            shard.machine = None

    def start_over(self, now: float) -> None:
        """Dismiss every machine, and give each shard its replacements anew."""
        for number in self._shards:
            self.close_shard(number, "replaced", now)
        self._shards.clear()

    def halt(self, fate: str, now: float) -> None:
        self._halted = True
        for number in self._shards:
            self.close_shard(number, fate, now)
        self.inventory.close(now)

    def lose(self, machine: Machine, reason: str, now: float, suspect_test: bool = True) -> None:
        """Give up on a machine and its host. Its shard gets a spare."""
        if not machine.fate:
            self.market.failed(machine.offer)
            self._vacate(machine, f"lost: {one_line(reason)}", now)
            self.news.lost.append((machine, suspect_test))
            self._actions.append(Notice(f"{machine.name} is {machine.fate}", warning=True))

    def _vacate(self, machine: Machine, fate: str, now: float) -> None:
        shard = self._shards[machine.shard]
        shard.machine, shard.last_loss = None, fate
        shard.failures += 1
        self.inventory.dismiss(machine, fate, now)

    def _trouble(self, machine: Machine, reason: str, status: Status) -> None:
        if status is Status.BAD_IMAGE:
            text = f"the image cannot be pulled ({one_line(reason)}). Check the `image` setting"
            self.news.fatal = RemoteGpuError(text)
        elif self._now < machine.paid_until - 2:
            if machine.heard_at is None and machine.running_at and not self.share_for:
                reason += " (a machine ends itself unless we log in within the lease)"
            self.lose(machine, reason, self._now)

    def heard(self, machine: Machine, now: float) -> None:
        machine.heard_at = now
        self.inventory.runs(machine, now)

    def advance(self, now: float) -> None:
        self._now = now

    def search(self) -> None:
        self._searching = True
        self._searched_with = self._releases()
        self._actions.append(Search())

    def _releases(self) -> int:
        """Changes whenever a machine has gone, which makes a new search worth its while."""
        return sum(machine.state is State.GONE for machine in self.machines)

    def searched(self, event: Searched, shards: int) -> None:
        self._searching = False
        busy = {machine.offer.host for machine in self.inventory.present()}
        self.market.restock(event.offers, shards, busy)
        if self.market.spares:
            self._searched_with = None
        if isinstance(event.error, KeyRefused):
            self.news.fatal = event.error
        elif event.error:
            self._no_offers = str(event.error)
            if not isinstance(event.error, NoOffers):
                self._refusal = self._no_offers

    def created(self, event: Created, now: float) -> None:
        machine = self.machines[event.machine]
        if event.instance:
            self.inventory.adopt(machine, event.instance, now)
            if not machine.fate:
                self._actions.append(Connect(machine, event.instance))
            return
        if machine.state is not State.CREATING:
            return  # A listing has found it meanwhile.
        machine.answered_at = now
        machine.detail = str(event.error)
        self.market.refused(machine.offer)
        if not isinstance(event.error, (OfferTaken, RentingRefused, KeyRefused)):
            machine.state, self.any_unclear = State.UNCLEAR, True
            return
        machine.state, machine.gone_at = State.GONE, now
        if isinstance(event.error, KeyRefused):
            self.news.fatal = event.error
        elif isinstance(event.error, RentingRefused):
            self._refusal = str(event.error)
        if not machine.fate:
            self._vacate(machine, f"not rented: {one_line(machine.detail)}", now)
            self._actions.append(Notice(f"{machine.name} was {machine.fate}"))

    def step(self, now: float) -> None:
        inventory = self.inventory
        if isinstance(inventory.listing_error, KeyRefused):
            self.news.fatal = inventory.listing_error
        blind_for = now - (inventory.listing_fails_since or now)
        if blind_for > 12 * self.limits.poll and not any(m.heard_at for m in inventory.wanted()):
            text = f"the provider does not list its machines ({inventory.listing_error})"
            self.news.fatal = RemoteGpuError(text)
        for machine in inventory.wanted():
            self._watch(machine, now)
        if not self.news.fatal:
            self._fill_shards(now)

    def _watch(self, machine: Machine, now: float) -> None:
        limits = self.limits
        if machine.state is State.UNCLEAR:
            if now >= (machine.answered_at or now) + _ADOPTION_WAIT_S:
                self.lose(machine, f"no clear answer to the request ({machine.detail})", now)
            return
        if not self.share_for and machine.state is State.UP:
            self._renew(machine, now)
        if self.deadline > machine.paid_until <= now:
            self.out_of_money = True
            self._vacate(machine, "out of budget", now)
            self.news.lost.append((machine, False))
        elif not machine.heard_at and now >= (machine.answered_at or now) + limits.boot_timeout:
            status = f"; its last status: {machine.detail}" if machine.detail else ""
            reason = f"no sign of life within the boot-timeout of {span(limits.boot_timeout)}"
            self.lose(machine, reason + status, now)

    def _renew(self, machine: Machine, now: float) -> None:
        lease = self.limits.lease
        if machine.leased_at is not None and now < min(
            machine.leased_at + min(lease / 4, 10), machine.paid_until
        ):
            return
        until = min(now + lease, self.deadline)
        if until > machine.paid_until:
            # The money that is left is shared, so that the machines run out together.
            hourly = sum(each.offer.price_per_hour for each in self.inventory.wanted())
            if hourly:
                start = max(machine.paid_until, now)
                affordable = max(0.0, self._money_left(now)) / hourly * 3600
                until = min(until, start + affordable if affordable > 1 else machine.paid_until)
            machine.paid_until = until
        machine.leased_at = now
        self._actions.append(Lease(machine, until))

    def _money_left(self, now: float) -> float:
        return self.limits.budget - budget.reserved(self.machines, now)

    def _fill_shards(self, now: float) -> None:
        empty = [n for n, shard in self._shards.items() if shard.open and not shard.machine]
        for index, number in enumerate(empty):
            shard = self._shards[number]
            cause = self._rent(number, len(empty) - index, now)
            if cause:
                shard.open, shard.failed = False, True
                if shard.last_loss and not self.out_of_money and cause not in shard.last_loss:
                    cause += f". The last machine was {shard.last_loss}"
                self.news.failed_shards.append((number, cause))

    def _rent(self, number: int, empty_shards: int, now: float) -> str | None:
        """Rent for a shard, or wait. Returns the cause if it will never get a machine."""
        limits, shard, present = self.limits, self._shards[number], self.inventory.present()
        over_budget = f"the budget of {dollars(limits.budget)} is used up"
        if self.out_of_money:
            return over_budget
        if self._refusal:
            return one_line(self._refusal)
        if shard.failures > limits.retries:
            return f"{shard.failures} machines in a row failed (`retries` is {limits.retries})"
        creating = sum(machine.state is State.CREATING for machine in present)
        if self._searching or self.inventory.listing_error or creating >= _CREATES_AT_ONCE:
            return None
        # A machine that ends gives back its offer, and the money that it has not used.
        may_improve = any(not m.fate or now < m.phases["ending"] + 30 for m in present)
        if not self.market.spares:
            if self._searched_with != self._releases():
                self.search()
                return None
            return None if may_improve else self._no_offers

        money, wanted = self._money_left(now), limits.boot_timeout + limits.lease
        if self.share_for:
            money, wanted = money * (1 - _KEPT_FOR_SPARES), limits.timeout
        # The empty shards get equal times, but no more of them than can get past their boot.
        boot = min(wanted, limits.typical_boot)
        offers = self.market.spares[:empty_shards]
        affordable = budget.seconds_for(offers[: budget.how_many(offers, money, boot)], money)
        if may_improve and affordable < max(boot, _SHORTEST_RENTAL_S):
            return None
        if affordable < _SHORTEST_RENTAL_S:
            self.out_of_money = True
            return over_budget
        self._create(number, min(now + min(wanted, affordable), self.deadline), now)
        return None

    def _create(self, number: int, paid_until: float, now: float) -> None:
        run, text = self._identity
        attempt = len(self.machines)
        label = Label(run, attempt, int(self.deadline) + _LABEL_GRACE_S, text)
        offer = self.market.take()
        machine = Machine(attempt, number, offer, str(label), now, paid_until, gpu=offer.gpu)
        machine.phases["renting"] = now
        self.machines.append(machine)
        self._shards[number].machine = machine
        share = self.share_for(number) if self.share_for else None
        self._actions.append(Create(machine, paid_until, share))
