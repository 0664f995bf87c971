"""What earlier runs took, kept in pytest's cache for each provider and GPU model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..results.model import Entry, is_own_result
from ..values import gpu_key, gpu_matches

_VERSION = 1
_MOST_MODELS = 8

# Seconds by node id, by GPU model (empty for none), the latest model first.
_Models = dict[str, dict[str, float]]


class Cache(Protocol):
    """The part of `pytest.Cache` that is used here."""

    def get(self, key: str, default: Any) -> Any: ...

    def set(self, key: str, value: object) -> None: ...


@dataclass
class History:
    durations: dict[str, float] = field(default_factory=dict)
    gpu: str | None = None


def _key(provider: str) -> str:
    return f"remotegpu/history-{provider}"


def _read(cache: Cache | None, provider: str) -> _Models:
    """Invalid entries are skipped, since the history only guides the plan."""
    stored = cache.get(_key(provider), None) if cache else None
    if not isinstance(stored, dict) or stored.get("version") != _VERSION:
        return {}
    gpu, others = stored.get("gpu"), stored.get("others")
    models = {gpu if isinstance(gpu, str) else "": stored.get("durations")}
    for name, durations in others.items() if isinstance(others, dict) else ():
        models.setdefault(name, durations)
    return {
        name: {
            nodeid: seconds
            for nodeid, seconds in (durations.items() if isinstance(durations, dict) else ())
            if isinstance(seconds, (int, float)) and 0 <= seconds < 1e7
        }
        for name, durations in models.items()
    }


def load_history(cache: Cache | None, provider: str, model: str | None = None) -> History:
    """The durations on `model`, or on the latest one. Other models fill in what it never ran."""
    models = _read(cache, provider)
    names = sorted(models, key=lambda name: not (model and gpu_matches(model, name)))
    durations: dict[str, float] = {}
    for name in reversed(names):
        durations.update(models[name])
    return History(durations, (names[0] or None) if names else None)


def save_history(
    cache: Cache, provider: str, entries: Iterable[Entry], whole_files: Collection[str]
) -> None:
    """Drops stored tests of `whole_files` that were not measured, as they no longer exist."""
    measured: _Models = defaultdict(dict)
    for entry in filter(is_own_result, entries):
        measured[entry.get("gpu") or ""][entry["nodeid"]] = entry["duration_s"]
    if not measured:
        return
    existing = {nodeid for durations in measured.values() for nodeid in durations}
    models = {
        gpu_key(name): (
            name,
            {
                nodeid: seconds
                for nodeid, seconds in durations.items()
                if nodeid in existing or nodeid.partition("::")[0] not in whole_files
            },
        )
        for name, durations in _read(cache, provider).items()
    }
    for name in sorted(measured, key=lambda name: len(measured[name])):
        _, kept = models.pop(gpu_key(name), (name, {}))
        models = {gpu_key(name): (name, {**kept, **measured[name]}), **models}
    (gpu, durations), *others = list(models.values())[:_MOST_MODELS]
    latest = {"version": _VERSION, "gpu": gpu or None, "durations": durations}
    cache.set(_key(provider), {**latest, "others": dict(others)})
