"""Joins the cache's service to a run: to its links, its budget and its timeout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ..cache.service import CacheService
from ..cache.store import Store
from ..core.fleet.fleet import Fleet
from ..core.fleet.machine import Machine
from ..core.model import Notice
from ..protocol.cache import Answer

# A machine that has run its tests must be able to end before the timeout does.
_LAST_SECONDS = 30.0
# The cache's traffic may take this much of the budget.
_BUDGET_SHARE = 0.1


class Caching:
    def __init__(
        self,
        folder: Path | None,
        fleet: Fleet,
        now: Callable[[], float],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._fleet, self._now, self._post = fleet, now, post
        self._dollars_left = _BUDGET_SHARE * fleet.limits.budget
        self._service = CacheService(Store(folder) if folder else None, self._may_transfer)

    def ask(self, machine: Machine, body: bytes) -> Future[tuple[Answer, bytes]]:
        """For a link's thread. The engine's thread answers."""
        future: Future[tuple[Answer, bytes]] = Future()

        def answer() -> None:
            try:
                future.set_result(self._service.answer(machine, body))
            except Exception as error:
                future.set_exception(error)

        self._post(answer)
        return future

    def _may_transfer(self, machine: Machine, size: int) -> bool:
        now, offer = self._now(), machine.offer
        dollars = offer.usd_per_gb * size / 1e9
        if now > self._fleet.deadline - _LAST_SECONDS:
            return False
        if dollars:
            if dollars > min(self._dollars_left, self._fleet.money_to_spare(now)):
                return False
            self._dollars_left -= dollars
            machine.offer = dataclasses.replace(offer, transfer_usd=offer.transfer_usd + dollars)
        return True

    def close(self) -> list[Notice]:
        return self._service.close()
