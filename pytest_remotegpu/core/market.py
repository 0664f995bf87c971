"""The offers in hand: which to rent next, and which never again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from .model import Offer

OFFERS_PER_SHARD = 4


def shortlist(offers: Sequence[Offer], shards: int, last_gpu: str | None) -> list[Offer]:
    """The offers to rent and their spares, on different hosts. `offers` come cheapest first.

    Results compare best on one GPU model, so a model with enough offers for all shards leads:
    the last run's, else the one whose last needed offer is the cheapest.
    """
    by_host: dict[str, Offer] = {}
    by_model: defaultdict[str, list[Offer]] = defaultdict(list)
    chosen = None
    for offer in offers:
        if by_host.setdefault(offer.host, offer) is offer:
            by_model[offer.gpu].append(offer)
            if chosen is None and len(by_model[offer.gpu]) == shards:
                chosen = offer.gpu
    if last_gpu and len(by_model[last_gpu]) >= shards:
        chosen = last_gpu
    ranked = sorted(by_host.values(), key=lambda offer: offer.gpu != chosen)
    return ranked[: OFFERS_PER_SHARD * shards]


class Market:
    def __init__(self, last_gpu: str | None) -> None:
        self.spares: list[Offer] = []
        self._gpu = last_gpu
        self._refused_offers: set[str] = set()
        self._failed_hosts: set[str] = set()

    def restock(self, offers: Sequence[Offer], shards: int, busy_hosts: Collection[str]) -> None:
        usable = [
            offer
            for offer in offers
            if offer.id not in self._refused_offers
            and offer.host not in self._failed_hosts
            and offer.host not in busy_hosts
        ]
        self.spares = shortlist(usable, shards, self._gpu)

    def take(self) -> Offer:
        self._gpu = self.spares[0].gpu
        return self.spares.pop(0)

    def refused(self, offer: Offer) -> None:
        self._refused_offers.add(offer.id)

    def failed(self, offer: Offer) -> None:
        self._failed_hosts.add(offer.host)
