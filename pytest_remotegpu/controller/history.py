"""What earlier runs took, kept in pytest's cache for each provider."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import pytest

_VERSION = 1


@dataclass
class History:
    durations: dict[str, float] = field(default_factory=dict)
    gpu: str | None = None


def _key(provider: str) -> str:
    return f"remotegpu/history-{provider}"


def load_history(cache: pytest.Cache | None, provider: str) -> History:
    """It only guides the plan, so whatever is wrong in it is passed over."""
    stored = cache.get(_key(provider), None) if cache else None
    if not isinstance(stored, dict) or stored.get("version") != _VERSION:
        return History()
    durations, gpu = stored.get("durations"), stored.get("gpu")
    return History(
        {
            nodeid: seconds
            for nodeid, seconds in (durations.items() if isinstance(durations, dict) else ())
            if isinstance(seconds, (int, float)) and 0 <= seconds < 1e7
        },
        gpu if isinstance(gpu, str) else None,
    )


def save_history(
    cache: pytest.Cache,
    provider: str,
    history: History,
    measured: Mapping[str, float],
    whole_files: Collection[str],
) -> None:
    """Tests of `whole_files` that were not measured no longer exist."""
    kept = {
        nodeid: seconds
        for nodeid, seconds in history.durations.items()
        if nodeid.partition("::")[0] not in whole_files
    }
    durations = {**kept, **measured}
    cache.set(_key(provider), {"version": _VERSION, "gpu": history.gpu, "durations": durations})
