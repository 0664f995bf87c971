"""Keeps a machine in each open shard, within the budget: offers, spares, replacements, leases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import KeyRefused, NoOffers, OfferTaken, RemoteGpuError, RentingRefused, SoldOut
from ...text import dollars, format_duration, one_line
from ..model import (
    Action,
    Connect,
    Create,
    Created,
    Lease,
    Limits,
    Machine,
    MachineSpec,
    Notice,
    Offer,
    Search,
    Searched,
    State,
    Status,
    TakeWarm,
    Warm,
)
from . import budget, hedging
from .inventory import Inventory
from .labels import Label
from .offers import Market

# How long a shard waits for a create with an unclear answer to show up, before taking a spare.
_ADOPTION_WAIT_S = 15.0
# More would only queue at the provider's rate limit, using up their paid time.
_CREATES_AT_ONCE = 4
_SHORTEST_RENTAL_S = 3.0
# On a one-way link nothing can be taken back from a machine, so this much is kept for spares.
_KEPT_FOR_SPARES = 0.15
_LABEL_GRACE_S = 60
# For how long later runs may go on taking a machine that was rented to be kept.
_REUSE_S = 8 * 3600


@dataclass(eq=False)
class Slot:
    """A place for one machine."""

    number: int
    kind: MachineSpec
    # Gives its recorded orders; None on a live link.
    share: Callable[[], dict[str, Any]] | None = None
    open: bool = False
    failed: bool = False
    failures: int = 0
    machine: Machine | None = None
    last_loss: str = ""
    # A second machine, while the first is slow to boot.
    rival: Machine | None = None
    rivals: int = 0
    # The others will have finished before a new machine could begin.
    too_late: bool = False


@dataclass
class News:
    """What the schedulers must hear."""

    # Each machine, and whether the test that it was running may have been the cause.
    lost: list[tuple[Machine, bool]] = field(default_factory=list)
    failed_shards: list[tuple[Slot, str]] = field(default_factory=list)
    fatal: RemoteGpuError | None = None


class Fleet:
    def __init__(
        self,
        limits: Limits,
        identity: tuple[str, str],
        started: float,
        actions: list[Action],
        last_gpu: str | None = None,
        warm: Sequence[Warm] = (),
    ) -> None:
        """`identity` is the run's id and the user's label."""
        self.limits = limits
        self.deadline = started + limits.timeout
        # No machine that this run rents lives longer, whoever renews its lease.
        self.latest = self.deadline + (limits.keep + _REUSE_S if limits.keep else 0)
        self.inventory = Inventory(limits, actions, self._trouble)
        self.market = Market(last_gpu)
        self.warm = list(warm)
        self.news = News()
        self.out_of_money = False
        self.any_unclear = False
        self._identity = identity
        self._actions = actions
        self._shards: list[Slot] = []
        self._shard_of: dict[Machine, Slot] = {}
        self._now = started
        self._halted = False
        self._hedges = limits.hedges

    @property
    def machines(self) -> list[Machine]:
        return self.inventory.machines

    def open_shard(self, shard: Slot) -> bool:
        """Returns False for a shard that has used up its replacements."""
        if shard not in self._shards:
            self._shards.append(shard)
        shard.open = not (shard.failed or self._halted)
        return shard.open

    def close_shard(self, shard: Slot, fate: str, now: float, may_keep: bool = False) -> None:
        shard.open = False
        if shard.rival:
            self.inventory.dismiss(shard.rival, fate, now)
            shard.rival = None
        machine, shard.machine = shard.machine, None
        if machine and not (may_keep and not shard.share and self._keep(machine, now)):
            self.inventory.dismiss(machine, fate, now)

    def _keep(self, machine: Machine, now: float) -> bool:
        if not self.limits.keep or machine.state is not State.UP or machine.cards is None:
            return False
        machine.paid_until = self._affordable(machine, now + self.limits.keep, now)
        if machine.paid_until < now + _SHORTEST_RENTAL_S:
            return False
        self.inventory.keep(machine, now)
        return True

    def halt(self, fate: str, now: float) -> None:
        self._halted = True
        for shard in self._shards:
            self.close_shard(shard, fate, now)
        self.inventory.close(now)

    def lose(self, machine: Machine, reason: str, now: float, suspect_test: bool = True) -> None:
        """Give up on a machine and its host. Its shard gets a spare."""
        if not machine.fate:
            self.market.failed(machine.offer)
            self._vacate(machine, f"lost: {one_line(reason)}", now)
            self.news.lost.append((machine, suspect_test))
            self._actions.append(Notice(f"{machine.name} is {machine.fate}", warning=True))

    def _vacate(self, machine: Machine, fate: str, now: float) -> None:
        shard = self._shard_of[machine]
        if shard.machine is machine:
            shard.machine, shard.last_loss = shard.rival, fate
            shard.failures += 1
        shard.rival = None
        self.inventory.dismiss(machine, fate, now)

    def _trouble(self, machine: Machine, reason: str, status: Status) -> None:
        if status is Status.BAD_IMAGE:
            text = f"the image cannot be pulled ({one_line(reason)}). Check the `image` setting"
            self.news.fatal = RemoteGpuError(text)
        elif not machine.fate and self._now < machine.paid_until - 2:
            live = not self._shard_of[machine].share
            if machine.heard_at is None and machine.running_at and live:
                reason += " (a machine ends itself unless we log in within the lease)"
            self.lose(machine, reason, self._now, suspect_test=status is not Status.REVOKED)

    def heard(self, machine: Machine, now: float) -> None:
        machine.heard_at = now
        self.inventory.runs(machine, now)
        shard = self._shard_of[machine]
        if shard.machine and shard.rival:
            loser = shard.rival if machine is shard.machine else shard.machine
            shard.machine, shard.rival = machine, None
            self.inventory.dismiss(loser, hedging.OUTPACED, now)
            self._actions.append(Notice(f"{loser.name} was outpaced by {machine.name}"))

    def advance(self, now: float) -> None:
        self._now = now

    def search(self, kind: MachineSpec) -> None:
        shelf = self.market.shelf(kind)
        shelf.searching, shelf.searched_with = True, self._releases()
        self._actions.append(Search(kind))

    def _releases(self) -> int:
        """Changes whenever a machine has gone, which makes a new search worth its while."""
        return sum(machine.state is State.GONE for machine in self.machines)

    def searched(self, event: Searched) -> None:
        shelf = self.market.shelf(event.kind)
        shelf.searching = False
        busy = {machine.offer.host for machine in self.machines if machine.state is not State.GONE}
        self.market.restock(event.kind, event.offers, busy)
        if shelf.spares:
            shelf.searched_with = None
        if isinstance(event.error, KeyRefused):
            self.news.fatal = event.error
        elif event.error:
            shelf.why_empty = str(event.error)
            # No machine that ends will bring an offer of a kind that we never had.
            if not isinstance(event.error, NoOffers) or not shelf.ever_stocked:
                shelf.refusal = shelf.why_empty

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
        shard = self._shard_of[machine]
        if isinstance(event.error, KeyRefused):
            self.news.fatal = event.error
        elif isinstance(event.error, RentingRefused) and machine is shard.rival:
            # The account may be at a limit that leaves room for a replacement.
            self._hedges = False
        elif isinstance(event.error, RentingRefused):
            self.market.shelf(machine.kind).refusal = str(event.error)
        if isinstance(event.error, SoldOut):
            self.market.sold_out(machine.offer)
            # There are only so many flavors to try, so this uses up no retry.
            shard.failures -= machine is shard.machine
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
            for shard in self._shards if self._hedges else ():
                self._hedge(shard, now)

    def _watch(self, machine: Machine, now: float) -> None:
        limits = self.limits
        if machine.state is State.UNCLEAR:
            if now >= (machine.answered_at or now) + _ADOPTION_WAIT_S:
                self.lose(machine, f"no clear answer to the request ({machine.detail})", now)
            return
        if not self._shard_of[machine].share and machine.state is State.UP:
            self._renew(machine, now)
        if self.deadline > machine.paid_until <= now:
            self.out_of_money |= not self._shard_of[machine].rival
            self._vacate(machine, "out of budget", now)
            self.news.lost.append((machine, False))
        elif not machine.heard_at and now >= (machine.answered_at or now) + limits.boot_timeout:
            status = f"; its last status: {machine.detail}" if machine.detail else ""
            reason = (
                f"no sign of life within the boot-timeout of {format_duration(limits.boot_timeout)}"
            )
            self.lose(machine, reason + status, now)

    def _renew(self, machine: Machine, now: float) -> None:
        lease = self.limits.lease
        if machine.leased_at is not None and now < min(
            machine.leased_at + min(lease / 4, 10), machine.paid_until
        ):
            return
        until = self._affordable(machine, min(now + lease, self.deadline), now)
        machine.paid_until = max(machine.paid_until, until)
        machine.leased_at = now
        self._actions.append(Lease(machine, until))

    def _affordable(self, machine: Machine, until: float, now: float) -> float:
        """`until`, or sooner: the money that is left is shared, so that all run out together."""
        hourly = sum(each.offer.price_per_hour for each in self.inventory.wanted())
        if until <= machine.paid_until or not hourly:
            return until
        seconds = max(0.0, self._money_left(now)) / hourly * 3600
        start = max(machine.paid_until, now)
        return min(until, start + seconds if seconds > 1 else machine.paid_until)

    def _money_left(self, now: float) -> float:
        return self.limits.budget - budget.reserved(self.machines, now)

    def money_to_spare(self, now: float) -> float:
        """What is left once the shards that wait for a machine have had theirs."""
        money, first_rental = self._money_left(now), self.limits.boot_timeout + self.limits.lease
        for offer in self._next_offers(self._empty_shards()):
            money -= budget.worst_cost_of(offer, first_rental)
        return money

    def offers_in_use(self, kind: MachineSpec) -> list[Offer]:
        return [machine.offer for machine in self.inventory.wanted() if machine.kind == kind]

    def _empty_shards(self) -> list[Slot]:
        return [s for s in self._shards if s.open and not s.machine and not s.too_late]

    def _next_offers(self, shards: list[Slot]) -> list[Offer]:
        spares = {each.kind: iter(self.market.shelf(each.kind).spares) for each in shards}
        return [offer for each in shards if (offer := next(spares[each.kind], None))]

    def _may_create(self) -> bool:
        creating = sum(machine.state is State.CREATING for machine in self.machines)
        return creating < _CREATES_AT_ONCE and not self.inventory.listing_error

    def _hedge(self, shard: Slot, now: float) -> None:
        limits, slow = self.limits, shard.machine
        if not slow or shard.rival or shard.too_late or shard.rivals >= limits.retries:
            return
        if not hedging.is_slow(slow, limits, not shard.share, now):
            return
        shelf = self.market.shelf(shard.kind)
        if not shelf.spares or shelf.refusal or self._empty_shards() or not self._may_create():
            return
        # On a one-way link its time is fixed, and must do for the same tests.
        seconds = slow.paid_until - slow.created_at if shard.share else limits.boot_timeout
        until = min(now + seconds + (0 if shard.share else limits.lease), self.deadline)
        cost = budget.worst_cost_of(shelf.spares[0], until - now)
        in_time = now + limits.typical_boot < self.deadline
        if in_time and cost <= hedging.SHARE_FOR_A_RIVAL * self._money_left(now):
            shard.rivals += 1
            shard.rival = self._create(shard, until, now)
            waited = format_duration(now - slow.created_at)
            text = f"{slow.name} is not up after {waited}, so {shard.rival.name} races it"
            self._actions.append(Notice(text))

    def _fill_shards(self, now: float) -> None:
        empty = self._empty_shards()
        for index, shard in enumerate(empty):
            cause = self._rent(empty[index:], now)
            if cause:
                shard.open, shard.failed = False, True
                if shard.last_loss and not self.out_of_money and cause not in shard.last_loss:
                    cause += f". The last machine was {shard.last_loss}"
                self.news.failed_shards.append((shard, cause))

    def _rent(self, empty: list[Slot], now: float) -> str | None:
        """Rent for the first of these shards, or wait. Returns the cause if it never can."""
        limits, shard = self.limits, empty[0]
        shelf = self.market.shelf(shard.kind)
        over_budget = f"the budget of {dollars(limits.budget)} is used up"
        if self.out_of_money:
            return over_budget
        if self._take_warm(shard, now):
            return None
        if shelf.refusal:
            return one_line(shelf.refusal)
        if shard.failures > limits.retries:
            return f"{shard.failures} machines in a row failed (`retries` is {limits.retries})"
        if shelf.searching or not self._may_create():
            return None
        present = self.inventory.present()
        # A machine that ends gives back its offer, and the money that it has not used.
        may_improve = any(not m.fate or now < m.phases["ending"] + 30 for m in present)
        if not shelf.spares:
            if shelf.searched_with != self._releases():
                self.search(shard.kind)
                return None
            return None if may_improve else shelf.why_empty

        money, wanted = self._money_left(now), limits.boot_timeout + limits.lease
        if shard.share:
            money, wanted = money * (1 - _KEPT_FOR_SPARES), limits.timeout
        # The empty shards get equal times, but no more of them than can get past their boot.
        boot = min(wanted, limits.typical_boot)
        offers = self._next_offers(empty)
        affordable = budget.seconds_for(offers[: budget.how_many(offers, money, boot)], money)
        if may_improve and affordable < max(boot, _SHORTEST_RENTAL_S):
            return None
        if affordable < _SHORTEST_RENTAL_S:
            self.out_of_money = True
            return over_budget
        shard.machine = self._create(shard, min(now + min(wanted, affordable), self.deadline), now)
        return None

    def _add(self, shard: Slot, offer: Offer, label: str, until: float, now: float) -> Machine:
        machine = Machine(len(self.machines), shard.number, offer, label, now, until)
        machine.gpu, machine.kind = offer.gpu, shard.kind
        self.machines.append(machine)
        self._shard_of[machine] = shard
        return machine

    def _create(self, shard: Slot, paid_until: float, now: float) -> Machine:
        run, text = self._identity
        label = Label(run, len(self.machines), int(self.latest) + _LABEL_GRACE_S, text)
        machine = self._add(shard, self.market.take(shard.kind), str(label), paid_until, now)
        machine.phases["renting"] = now
        self._actions.append(Create(machine, paid_until, shard.share() if shard.share else None))
        return machine

    def _take_warm(self, shard: Slot, now: float) -> bool:
        warm = next((each for each in self.warm if each.kind == shard.kind), None)
        if warm is None or shard.share:
            return False
        seconds = min(budget.seconds_for([warm.offer], self._money_left(now)), _SHORTEST_RENTAL_S)
        if seconds < _SHORTEST_RENTAL_S:
            return False
        self.warm.remove(warm)
        machine = self._add(shard, warm.offer, warm.instance.label, now + seconds, now)
        shard.machine = machine
        machine.was_warm, machine.running_at, machine.listed_at = True, now, now
        self.inventory.adopt(machine, warm.instance, now)
        self._actions.extend([TakeWarm(machine), Connect(machine, warm.instance)])
        self._renew(machine, now)
        return True
