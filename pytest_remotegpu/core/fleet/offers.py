"""Which offers to rent, by what each is expected to cost until its share of the tests is done."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..model import MachineSpec, Offer

OFFERS_PER_SHARD = 4
# Logging in, installing and collecting, at the full price.
SETUP_S = 90.0
# Waiting for a boot counts as much as renting so many usual machines meanwhile.
_WAITING = 6.0
# The parts of a test's time that go by the speed of the GPU, and of one CPU core.
_GPU_BOUND, _CPU_BOUND = 0.2, 0.4
# Keeping to one model is no reason to take an offer that costs this many times the others.
_TOO_DEAR = 2.0


@dataclass(frozen=True)
class Demand:
    machines: int
    # The seconds of tests for each of them.
    seconds: float = 0.0
    # How many there may come to be.
    most: int = 0


def cost_to_start(offer: Offer) -> float:
    """The dollars that are spent before its first test."""
    hourly = offer.boot_price_per_hour * offer.boot_s + offer.price_per_hour * SETUP_S
    return hourly / 3600 + offer.transfer_usd * (1 - offer.holds_image)


def _median(values: list[float]) -> float:
    return statistics.median([value for value in values if value] or [0.0])


def _slower(speed: float, usual: float) -> float:
    """Hosts rate themselves, so only so much of a difference is believed."""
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
    """The offers to rent and their spares, on different hosts.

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
        if not same or cost(offer) <= _TOO_DEAR * max(usual, cost(same[0])):
            same.append(offer)
        if not chosen and len(same) == demand.machines:
            chosen = same
    if last_gpu and len(by_model[last_gpu]) >= demand.machines:
        chosen = by_model[last_gpu]
    others = (offer for offer in ranked if offer not in chosen)
    return [*chosen, *others][: max(OFFERS_PER_SHARD * demand.machines, 2 * demand.most)]


class Shelf:
    """The offers for one kind of machine, and how the search for more stands."""

    def __init__(self, last_gpu: str | None) -> None:
        self.spares: list[Offer] = []
        self.gpu = last_gpu
        self.demand = Demand(1)
        self.searching = False
        # How many machines had gone at the last search, if it found nothing.
        self.searched_with: int | None = None
        self.ever_stocked = False
        self.why_empty = "no offer is left"
        self.refusal = ""

    def take(self) -> Offer:
        self.gpu = self.spares[0].gpu
        return self.spares.pop(0)


class Market:
    def __init__(self, last_gpu: str | None) -> None:
        self._shelves: defaultdict[MachineSpec, Shelf] = defaultdict(lambda: Shelf(None))
        self._shelves[MachineSpec()] = Shelf(last_gpu)
        self._refused_offers: set[str] = set()
        self._failed_hosts: set[str] = set()
        self._sold_out: set[str] = set()

    def shelf(self, kind: MachineSpec) -> Shelf:
        return self._shelves[kind]

    def restock(
        self, kind: MachineSpec, offers: Sequence[Offer], busy_hosts: Collection[str]
    ) -> None:
        usable = [
            offer
            for offer in offers
            if offer.id not in self._refused_offers
            and offer.flavor not in self._sold_out
            and offer.host not in self._failed_hosts
            and offer.host not in busy_hosts
        ]
        shelf = self._shelves[kind]
        shelf.spares = shortlist(usable, shelf.demand, shelf.gpu)
        shelf.ever_stocked |= bool(offers)

    def take(self, kind: MachineSpec) -> Offer:
        offer = self._shelves[kind].take()
        for shelf in self._shelves.values():
            shelf.spares = [spare for spare in shelf.spares if spare.host != offer.host]
        return offer

    def refused(self, offer: Offer) -> None:
        self._refused_offers.add(offer.id)

    def sold_out(self, offer: Offer) -> None:
        self._sold_out.add(offer.flavor)
        for shelf in self._shelves.values():
            shelf.spares = [spare for spare in shelf.spares if spare.flavor != offer.flavor]

    def failed(self, offer: Offer) -> None:
        self._failed_hosts.add(offer.host)
