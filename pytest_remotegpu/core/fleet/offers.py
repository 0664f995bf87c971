"""Which offers to rent, by what each is expected to cost until its share of the tests is done."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...protocol.requirements import NO_REQUIREMENTS
from ..model import MachineSpec, Offer

OFFERS_PER_SLOT = 4
# Logging in, installing and collecting, at the full price.
SETUP_S = 90.0
# The user's wait for a boot is priced like renting this many median offers for that time.
_WAITING = 6.0
# The parts of a test's time that depend on the speed of the GPU, and of one CPU core.
_GPU_BOUND, _CPU_BOUND = 0.2, 0.4
# An offer that costs this many times the others is not taken just to keep to one GPU model.
_TOO_EXPENSIVE = 2.0


@dataclass(frozen=True)
class Demand:
    """What the run expects to need of one kind of machine."""

    machines: int
    # The seconds of tests for each of them.
    seconds: float = 0.0
    # How many machines the run may grow to.
    most: int = 0


def cost_to_start(offer: Offer) -> float:
    """The dollars that are spent before its first test."""
    hourly = offer.boot_price_per_hour * offer.boot_s + offer.price_per_hour * SETUP_S
    return hourly / 3600 + offer.transfer_usd * (1 - offer.holds_image)


def _median(values: list[float]) -> float:
    return statistics.median([value for value in values if value] or [0.0])


def _slower(speed: float, usual: float) -> float:
    """The extra time, as a fraction of the usual. It is capped, since hosts rate themselves."""
    return min(max(usual / speed, 0.25), 4.0) - 1 if speed else 0.0


def expected_costs(offers: Sequence[Offer], seconds: float) -> Callable[[Offer], float]:
    """Prices one of these offers for `seconds` of tests, with waiting and the risk of failure."""
    waiting = _WAITING * _median([offer.price_per_hour for offer in offers])
    gpu = _median([offer.gpu_speed for offer in offers])
    cpu = _median([offer.cpu_speed for offer in offers])

    def cost(offer: Offer) -> float:
        slower = _GPU_BOUND * _slower(offer.gpu_speed, gpu)
        testing = seconds * (1 + slower + _CPU_BOUND * _slower(offer.cpu_speed, cpu))
        hourly = offer.price_per_hour * testing + waiting * offer.boot_s
        return (cost_to_start(offer) + hourly / 3600) / max(offer.reliability, 0.01)

    return cost


def shortlist(offers: Sequence[Offer], demand: Demand, last_gpu: str | None) -> list[Offer]:
    """The offers to rent, then fallback offers, all on different hosts.

    Results compare best on one GPU model, so a model with enough offers for all machines leads:
    the last run's, else the one whose last needed offer is the best. Offers that say nothing of
    their hosts keep their provider's order.
    """
    rated = any(offer.boot_s for offer in offers)
    cost = expected_costs(offers, demand.seconds) if rated else lambda offer: 0.0
    by_host: dict[str, Offer] = {}
    for offer in sorted(offers, key=cost):
        by_host.setdefault(offer.host, offer)
    ranked = list(by_host.values())

    usual = max(map(cost, ranked[: demand.machines]), default=0.0)
    by_model: defaultdict[str, list[Offer]] = defaultdict(list)
    chosen: list[Offer] = []
    for offer in ranked:
        same = by_model[offer.gpu]
        if not same or cost(offer) <= _TOO_EXPENSIVE * max(usual, cost(same[0])):
            same.append(offer)
        if not chosen and len(same) == demand.machines:
            chosen = same
    if last_gpu and len(by_model[last_gpu]) >= demand.machines:
        chosen = by_model[last_gpu]
    others = (offer for offer in ranked if offer not in chosen)
    return [*chosen, *others][: max(OFFERS_PER_SLOT * demand.machines, 2 * demand.most)]


class OfferList:
    """The offers for one kind of machine, and the state of the search for more."""

    def __init__(self, last_gpu: str | None) -> None:
        # Not tried yet, the best first.
        self.available: list[Offer] = []
        # The GPU model that was rented last, which later rentals prefer.
        self.gpu = last_gpu
        self.demand = Demand(1)
        self.searching = False
        # How many of our machines had gone at the last search; None if that found offers.
        self.gone_at_last_search: int | None = None
        self.ever_found = False
        self.why_empty = "no offer is left"
        # Why nothing more of this kind can be rented in this run.
        self.refusal = ""

    def take(self) -> Offer:
        self.gpu = self.available[0].gpu
        return self.available.pop(0)


class OfferPool:
    """An offer list for each kind of machine, without what has failed in this run."""

    def __init__(self, last_gpu: str | None) -> None:
        self._lists: dict[MachineSpec, OfferList] = {}
        self._last_gpu = last_gpu
        self._refused_offers: set[str] = set()
        self._failed_hosts: set[str] = set()
        self._sold_out: set[str] = set()
        # By profile, since each installs its own build.
        self._lacking_kernels: defaultdict[str, set[float]] = defaultdict(set)

    def of(self, kind: MachineSpec) -> OfferList:
        if kind not in self._lists:
            is_open = not kind.variant.model and kind.needs == NO_REQUIREMENTS
            self._lists[kind] = OfferList(self._last_gpu if is_open else None)
        return self._lists[kind]

    def refill(
        self, kind: MachineSpec, found: Sequence[Offer], busy_hosts: Collection[str]
    ) -> None:
        usable = [
            offer
            for offer in found
            if offer.id not in self._refused_offers
            and offer.flavor not in self._sold_out
            and offer.host not in self._failed_hosts
            and offer.host not in busy_hosts
            and self._may_have_kernels(offer, kind)
        ]
        offers = self.of(kind)
        offers.available = shortlist(usable, offers.demand, offers.gpu)
        offers.ever_found |= bool(found)

    def take(self, kind: MachineSpec) -> Offer:
        taken = self.of(kind).take()
        self._drop(lambda offer: offer.host == taken.host)
        return taken

    def refused(self, offer: Offer) -> None:
        self._refused_offers.add(offer.id)

    def sold_out(self, offer: Offer) -> None:
        self._sold_out.add(offer.flavor)
        self._drop(lambda other: other.flavor == offer.flavor)

    def failed(self, offer: Offer) -> None:
        self._failed_hosts.add(offer.host)

    def avoid(self, offer: Offer) -> None:
        """Rent nothing more on its host."""
        self.failed(offer)
        self._drop(lambda other: other.host == offer.host)

    def lacks_kernels(self, offer: Offer, profile: str = "") -> None:
        """The project's code has no kernels for this offer's GPU, so leave its generation."""
        self._lacking_kernels[profile].add(offer.capability)
        for kind, offers in self._lists.items():
            offers.available = [o for o in offers.available if self._may_have_kernels(o, kind)]

    def _may_have_kernels(self, offer: Offer, kind: MachineSpec) -> bool:
        # Kernels also run on later minor versions, so the earlier ones cannot have any either.
        lacking = self._lacking_kernels[kind.variant.profile]
        return not any(int(bad) <= offer.capability <= bad for bad in lacking)

    def _drop(self, is_unusable: Callable[[Offer], bool]) -> None:
        for offers in self._lists.values():
            offers.available = [offer for offer in offers.available if not is_unusable(offer)]
