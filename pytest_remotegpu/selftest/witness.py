"""Stands in for a provider: passes each call on to it, and notes what it sees."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ..providers import Instance, Launch, Offer, Provider, Route, Status, Tunnel


class Witness:
    def __init__(self, provider: Provider, before_destroy: Callable[[Sequence[str]], None]) -> None:
        """`before_destroy` gets the ids, and holds back the request for as long as it runs."""
        self._provider, self._before_destroy = provider, before_destroy
        # By label: each request, the seconds from its answer until a listing had that label, and
        # the statuses that listings gave it, without repeats.
        self.launches: dict[str, Launch] = {}
        self.listing_lags: dict[str, float] = {}
        self.statuses: dict[str, list[Status]] = {}
        self._launched_at: dict[str, float] = {}
        # The run's private SSH key.
        self.key: Path | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        self.launches[launch.label] = launch
        try:
            return self._provider.launch(offer, launch)
        finally:
            self._launched_at[launch.label] = time.monotonic()

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        found, now = self._provider.instances(labels), time.monotonic()
        for instance in found:
            if (label := instance.label) in self.launches:
                self.listing_lags.setdefault(label, now - self._launched_at.get(label, now))
                seen = self.statuses.setdefault(label, [])
                if seen[-1:] != [instance.status]:
                    seen.append(instance.status)
        return found

    def destroy(self, ids: Sequence[str]) -> None:
        try:
            self._before_destroy(ids)
        finally:
            self._provider.destroy(ids)

    def connect(
        self, instance: Instance, source: str, key: Path | None
    ) -> Sequence[Route | Tunnel]:
        self.key = key
        return self._provider.connect(instance, source, key)
