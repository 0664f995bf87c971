"""Keeps a machine in each open slot, within the budget: renting, leases, hedges, replacements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...errors import KeyRefused, NoOffers, OfferTaken, RemoteGpuError, RentingRefused, SoldOut
from ...text import dollars, format_duration, one_line
from ..model import (
    Action,
    Connect,
    Create,
    Created,
    Lease,
    Limits,
    MachineSpec,
    Notice,
    Offer,
    Search,
    Searched,
    Status,
    TakeWarm,
    WarmMachine,
)
from . import budget, hedging
from .inventory import Inventory
from .labels import Label
from .machine import End, EndReason, Machine, Phase, State, Trigger
from .offers import OfferPool
from .slots import RenewableLease, Slot

# How long a slot waits for a machine in the state UNCLEAR to be listed, before renting another.
_ADOPTION_WAIT_S = 15.0
# More would only queue at the provider's rate limit, using up their paid time.
_CREATES_AT_ONCE = 4
_SHORTEST_RENTAL_S = 3.0
# A taken offer costs nothing, so it does not count towards `retries`. Vast's own QA allows 12.
_MOST_OFFERS_MISSED = 12
_LABEL_GRACE_S = 60


@dataclass
class FleetEvents:
    """What has happened to the fleet since the run last told its schedulers."""

    # Each lost machine, and whether the test that it was running may have been the cause.
    lost: list[tuple[Machine, bool]] = field(default_factory=list)
    # Each slot that can get no more machines, and why.
    failed_slots: list[tuple[Slot, str]] = field(default_factory=list)
    # An error that ends the run.
    fatal: RemoteGpuError | None = None


class Fleet:
    def __init__(
        self,
        limits: Limits,
        identity: tuple[str, str],
        started: float,
        actions: list[Action],
        last_gpu: str | None = None,
        warm: Sequence[WarmMachine] = (),
    ) -> None:
        """`identity` is the run's id and the user's label."""
        self.limits = limits
        self.deadline = started + limits.timeout
        # No machine that this run rents lives longer, whoever renews its lease.
        self.latest = self.deadline + (limits.keep + limits.reuse if limits.keep else 0)
        self.inventory = Inventory(limits, actions, self._trouble)
        self.offers = OfferPool(last_gpu)
        self.warm = list(warm)
        self.events = FleetEvents()
        self.out_of_money = False
        self.any_unclear = False
        self._identity = identity
        self._actions = actions
        self._slots: list[Slot] = []
        self._slot_of: dict[Machine, Slot] = {}
        self._now = started
        self._halted = False
        self._may_hedge = limits.hedges
        # By profile of a matrix: why its image cannot be had. The other profiles go on.
        self._bad_images: dict[str, str] = {}

    @property
    def machines(self) -> list[Machine]:
        return self.inventory.machines

    # What the run and its schedulers ask for.

    def open_slot(self, slot: Slot) -> bool:
        """Returns False if the slot has failed, or the fleet is halted."""
        if slot not in self._slots:
            self._slots.append(slot)
        slot.open = not (slot.failed or self._halted)
        return slot.open

    def close_slot(self, slot: Slot, reason: EndReason, now: float, may_keep: bool = False) -> None:
        """Release its machines. With `may_keep`, a machine that is ready joins the warm pool."""
        slot.open = False
        if slot.hedge:
            self.inventory.release(slot.hedge, End(reason), now)
            slot.hedge = None
        machine, slot.machine = slot.machine, None
        if machine and not (may_keep and slot.lease.renewable and self._keep(machine, now)):
            self.inventory.release(machine, End(reason), now)

    def _keep(self, machine: Machine, now: float) -> bool:
        has_project = machine.gpus is not None or machine.was_warm
        if not (self.limits.keep and machine.state is State.UP and has_project):
            return False
        until = min(now + self.limits.keep, machine.ends_by or math.inf)
        machine.paid_until = self._affordable(machine, until, now)
        if machine.paid_until < now + _SHORTEST_RENTAL_S:
            return False
        self.inventory.keep(machine, now)
        return True

    def halt(self, reason: EndReason, now: float, may_keep: bool = False) -> None:
        """Close every slot, for good."""
        self._halted = True
        for slot in self._slots:
            self.close_slot(slot, reason, now, may_keep)
        self.inventory.close(now)

    def lose(self, machine: Machine, cause: str, now: float, suspect_test: bool = True) -> None:
        """Give up on a machine and its host. Its slot gets a replacement."""
        if machine.is_wanted:
            # A kept machine that cannot be taken up says nothing against a fresh one there.
            if not machine.was_warm or machine.gpus is not None:
                self.offers.failed(machine.offer)
            self._release_from_slot(machine, End(EndReason.LOST, one_line(cause)), now)
            self.events.lost.append((machine, suspect_test))
            self._actions.append(Notice(f"{machine.name} is {machine.end}", warning=True))

    def _release_from_slot(self, machine: Machine, end: End, now: float) -> None:
        """The slot stays open, and its hedge, if it has one, becomes its machine."""
        slot = self._slot_of[machine]
        if slot.machine is machine:
            slot.machine, slot.last_end = slot.hedge, end
            slot.failures += end.reason is not EndReason.NOT_RENTED
        slot.hedge = None
        self.inventory.release(machine, end, now)

    def search(self, kind: MachineSpec) -> None:
        offers = self.offers.of(kind)
        offers.searching, offers.gone_at_last_search = True, self._machines_gone()
        self._actions.append(Search(kind))

    def _machines_gone(self) -> int:
        """A machine that has gone frees its offer, so a search is repeated when this changes."""
        return sum(machine.state is State.GONE for machine in self.machines)

    def money_to_spare(self, now: float) -> float:
        """What is left after renting a machine for each slot that is waiting for one."""
        money, seconds = self._money_left(now), RenewableLease().first_term(self.limits)
        for offer in self._next_offers(self._empty_slots()):
            money -= budget.worst_cost_of(offer, seconds)
        return money

    def offers_in_use(self, kind: MachineSpec) -> list[Offer]:
        return [machine.offer for machine in self.inventory.wanted() if machine.kind == kind]

    # What the provider and the machines report.

    def advance(self, now: float) -> None:
        self._now = now

    def searched(self, event: Searched) -> None:
        offers = self.offers.of(event.kind)
        offers.searching = False
        busy = {machine.offer.host for machine in self.machines if machine.state is not State.GONE}
        busy |= {warm.offer.host for warm in self.warm}
        self.offers.refill(event.kind, event.offers, busy)
        if offers.available:
            offers.gone_at_last_search = None
        if isinstance(event.error, KeyRefused):
            self.events.fatal = event.error
        elif event.error:
            offers.why_empty = str(event.error)
            # Waiting for our machines to free their offers helps only if there ever were any.
            if not isinstance(event.error, NoOffers) or not offers.ever_found:
                offers.refusal = offers.why_empty

    def created(self, event: Created, now: float) -> None:
        machine = self.machines[event.machine]
        if event.instance:
            self._slot_of[machine].offers_missed = 0
            self.inventory.adopt(machine, event.instance, now)
            if machine.is_wanted:
                self._actions.append(Connect(machine.number, event.instance))
            return
        if machine.state is not State.CREATING:
            return  # A listing has found it meanwhile.
        machine.answered_at = now
        machine.detail = str(event.error)
        self.offers.refused(machine.offer)
        if isinstance(event.error, (OfferTaken, RentingRefused, KeyRefused)):
            self._refused(machine, event.error, now)
        else:
            machine.fire(Trigger.NO_CLEAR_ANSWER)
            self.any_unclear = True

    def _refused(self, machine: Machine, error: RemoteGpuError, now: float) -> None:
        machine.fire(Trigger.REFUSED)
        machine.gone_at = now
        slot = self._slot_of[machine]
        if isinstance(error, KeyRefused):
            self.events.fatal = error
        elif isinstance(error, RentingRefused) and machine is slot.hedge:
            # The account may be at a limit that still leaves room for a replacement.
            self._may_hedge = False
        elif isinstance(error, RentingRefused):
            self.offers.of(machine.kind).refusal = str(error)
        if isinstance(error, SoldOut):
            self.offers.sold_out(machine.offer)  # Flavors are few, so these need no limit.
        elif isinstance(error, OfferTaken):
            slot.offers_missed += 1
        if machine.is_wanted:
            end = End(EndReason.NOT_RENTED, one_line(machine.detail))
            self._release_from_slot(machine, end, now)
            self._actions.append(Notice(f"{machine.name} was {end}"))

    def _trouble(self, machine: Machine, cause: str, status: Status) -> None:
        """A listing shows the machine as failed, or no longer shows it."""
        profile = machine.kind.variant.profile
        if status is Status.BAD_IMAGE or self._no_host_can_pull(profile):
            text = f"the image cannot be pulled ({one_line(cause)}). Check the `image` setting"
            if profile:
                self._bad_images[profile] = text
                self.lose(machine, text, self._now)
            else:
                self.events.fatal = RemoteGpuError(text)
        # Near its paid-until time it has ended itself, which `_watch` reports as out of budget.
        elif machine.is_wanted and self._now < machine.paid_until - 2:
            needs_login = self._slot_of[machine].lease.renewable
            if machine.heard_at is None and machine.running_at and needs_login:
                cause += " (a machine ends itself unless we log in soon after it starts)"
            self.lose(machine, cause, self._now, suspect_test=status is not Status.REVOKED)

    def _no_host_can_pull(self, profile: str) -> bool:
        """One host may have a bad mirror, so it takes two, and none that has started the image."""
        peers = [each for each in self.machines if each.kind.variant.profile == profile]
        refused = {each.offer.host for each in peers if each.status is Status.PULL_REFUSED}
        return len(refused) > 1 and not any(each.running_at for each in peers)

    def heard(self, machine: Machine, now: float) -> None:
        """A record has arrived from the machine. If its slot has a hedge, it has won the race."""
        machine.heard_at = now
        self.inventory.note_running(machine, now)
        slot = self._slot_of[machine]
        if slot.machine and slot.hedge:
            loser = slot.hedge if machine is slot.machine else slot.machine
            slot.machine, slot.hedge = machine, None
            self.inventory.release(loser, End(EndReason.LOST_RACE), now)
            self._actions.append(Notice(f"{loser.name} lost the race to {machine.name}"))

    # What is decided after every event.

    def step(self, now: float) -> None:
        inventory = self.inventory
        if isinstance(inventory.listing_error, KeyRefused):
            self.events.fatal = inventory.listing_error
        blind_for = now - (inventory.listing_fails_since or now)
        if blind_for > 12 * self.limits.poll and not any(m.heard_at for m in inventory.wanted()):
            text = f"the provider does not list its machines ({inventory.listing_error})"
            self.events.fatal = RemoteGpuError(text)
        for machine in inventory.wanted():
            self._watch(machine, now)
        if not self.events.fatal:
            self._fill_slots(now)
            for slot in self._slots if self._may_hedge else ():
                self._hedge(slot, now)

    def _watch(self, machine: Machine, now: float) -> None:
        """Renew a wanted machine's lease, or give it up if one of its time limits has passed."""
        limits, slot = self.limits, self._slot_of[machine]
        if machine.state is State.UNCLEAR:
            if now >= (machine.answered_at or now) + _ADOPTION_WAIT_S:
                self.lose(machine, f"no clear answer to the request ({machine.detail})", now)
            return
        if slot.lease.renewable and machine.state is State.UP:
            self._renew(machine, now)
        if machine.paid_until <= now and machine.paid_until < self.deadline:
            self.out_of_money |= not slot.hedge
            self._release_from_slot(machine, End(EndReason.OUT_OF_BUDGET), now)
            self.events.lost.append((machine, False))
        elif not machine.heard_at and now >= (machine.answered_at or now) + limits.boot_timeout:
            status = f"; its last status: {machine.detail}" if machine.detail else ""
            timeout = format_duration(limits.boot_timeout)
            self.lose(machine, f"no sign of life within the boot-timeout of {timeout}{status}", now)

    def _renew(self, machine: Machine, now: float) -> None:
        lease = self.limits.lease
        if machine.leased_at is not None and now < min(
            machine.leased_at + min(lease / 4, 10), machine.paid_until
        ):
            return
        until = self._affordable(machine, min(now + lease, self.deadline), now)
        machine.paid_until = max(machine.paid_until, until)
        machine.leased_at = now
        self._actions.append(Lease(machine.number, until))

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

    def _empty_slots(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.open and not (slot.machine or slot.too_late)]

    def _next_offers(self, slots: list[Slot]) -> list[Offer]:
        """The offers that these slots would get, in this order."""
        available = {slot.kind: iter(self.offers.of(slot.kind).available) for slot in slots}
        return [offer for slot in slots if (offer := next(available[slot.kind], None))]

    def _may_create(self) -> bool:
        """While listings fail, a create with a lost answer could not be found, so none is sent."""
        creating = sum(machine.state is State.CREATING for machine in self.machines)
        return creating < _CREATES_AT_ONCE and not self.inventory.listing_error

    def _hedge(self, slot: Slot, now: float) -> None:
        limits, slow = self.limits, slot.machine
        if not slow or slot.hedge or slot.too_late or slot.hedges >= limits.retries:
            return
        if not hedging.is_slow(slow, limits, slot.lease, now):
            return
        offers = self.offers.of(slot.kind)
        if not offers.available or offers.refusal or self._empty_slots() or not self._may_create():
            return
        until = min(now + slot.lease.hedge_term(limits, slow), self.deadline)
        cost = budget.worst_cost_of(offers.available[0], until - now)
        in_time = now + limits.typical_boot < self.deadline
        if in_time and cost <= hedging.MOST_OF_THE_MONEY * self._money_left(now):
            slot.hedges += 1
            slot.hedge = self._create(slot, until, now)
            waited = format_duration(now - slow.created_at)
            text = f"{slow.name} is not up after {waited}, so {slot.hedge.name} races it"
            self._actions.append(Notice(text))

    def _fill_slots(self, now: float) -> None:
        empty = self._empty_slots()
        for index, slot in enumerate(empty):
            cause = self._rent(empty[index:], now)
            if cause:
                slot.open, slot.failed = False, True
                if slot.last_end and not self.out_of_money and cause not in slot.last_end.detail:
                    cause += f". The last machine was {slot.last_end}"
                self.events.failed_slots.append((slot, cause))

    def _rent(self, empty: list[Slot], now: float) -> str | None:
        """Rent for the first of these slots, or wait. Returns the cause if it never can."""
        limits, slot = self.limits, empty[0]
        offers = self.offers.of(slot.kind)
        over_budget = f"the budget of {dollars(limits.budget)} is used up"
        if self.out_of_money:
            return over_budget
        if self._take_warm(slot, now):
            return None
        if refusal := offers.refusal or self._bad_images.get(slot.kind.variant.profile):
            return one_line(refusal)
        if slot.failures > limits.retries:
            return f"{slot.failures} machines in a row failed (`retries` is {limits.retries})"
        if slot.offers_missed >= _MOST_OFFERS_MISSED:
            return f"{slot.offers_missed} offers in a row could not be rented"
        if offers.searching or not self._may_create():
            return None
        # A machine that ends gives back its offer, and the money that it has not used.
        may_improve = any(
            machine.is_wanted or now < machine.phases[Phase.ENDING] + 30
            for machine in self.inventory.present()
        )
        if not offers.available:
            if offers.gone_at_last_search != self._machines_gone():
                self.search(slot.kind)
                return None
            return None if may_improve else offers.why_empty

        money, wanted = slot.lease.spendable(self._money_left(now)), slot.lease.first_term(limits)
        # The money is divided evenly among as many empty slots as it can take past their boot.
        boot = min(wanted, limits.typical_boot)
        planned = self._next_offers(empty)
        affordable = budget.seconds_for(planned[: budget.how_many(planned, money, boot)], money)
        if may_improve and affordable < max(boot, _SHORTEST_RENTAL_S):
            return None
        if affordable < _SHORTEST_RENTAL_S:
            self.out_of_money = True
            return over_budget
        slot.machine = self._create(slot, min(now + min(wanted, affordable), self.deadline), now)
        return None

    def _add(self, slot: Slot, offer: Offer, label: str, until: float, now: float) -> Machine:
        number = len(self.machines)
        machine = Machine(number, slot.number, offer, label, now, until, slot.kind, gpu=offer.gpu)
        self.machines.append(machine)
        self._slot_of[machine] = slot
        return machine

    def _create(self, slot: Slot, paid_until: float, now: float) -> Machine:
        run, text = self._identity
        label = str(Label(run, len(self.machines), int(self.latest) + _LABEL_GRACE_S, text))
        offer = self.offers.take(slot.kind)
        machine = self._add(slot, offer, label, paid_until, now)
        machine.enter(Phase.RENTING, now)
        assignment = slot.lease.assignment()
        self._actions.append(Create(machine.number, offer, label, paid_until, assignment))
        return machine

    def _take_warm(self, slot: Slot, now: float) -> bool:
        warm = next((each for each in self.warm if each.kind == slot.kind), None)
        if warm is None or not slot.lease.renewable:
            return False
        if budget.seconds_for([warm.offer], self._money_left(now)) < _SHORTEST_RENTAL_S:
            return False
        self.warm.remove(warm)
        instance = warm.instance
        machine = self._add(slot, warm.offer, instance.label, now + _SHORTEST_RENTAL_S, now)
        slot.machine = machine
        machine.was_warm, machine.running_at, machine.listed_at = True, now, now
        self.inventory.adopt(machine, instance, now)
        self._actions.extend([TakeWarm(instance.id), Connect(machine.number, instance)])
        self._renew(machine, now)
        return True
