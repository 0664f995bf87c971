"""An earlier run to compare with."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path


class Baseline:
    def __init__(self, path: Path) -> None:
        self.notices: list[str] = []

    def durations(self, files: Collection[str]) -> dict[str, float]:
        """Seconds by node id, for the tests of these files."""
        return {}
