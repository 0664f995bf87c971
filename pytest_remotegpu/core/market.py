"""The offers in hand: which to rent next, and which never again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from .model import Kind, Offer
from .ranking import Demand, shortlist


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
        self._shelves: defaultdict[Kind, Shelf] = defaultdict(lambda: Shelf(None))
        self._shelves[Kind()] = Shelf(last_gpu)
        self._refused_offers: set[str] = set()
        self._failed_hosts: set[str] = set()
        self._sold_out: set[str] = set()

    def shelf(self, kind: Kind) -> Shelf:
        return self._shelves[kind]

    def restock(self, kind: Kind, offers: Sequence[Offer], busy_hosts: Collection[str]) -> None:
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

    def take(self, kind: Kind) -> Offer:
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
