"""The plan made before renting, from what can be known without importing anything."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...protocol.ids import path_hash, shard_of
from ...text import count, format_duration
from ..fleet.offers import SETUP_S, Demand

MOST_PINS = 200
_MOST_AUTO_SHARDS = 32
_MODEST_START = 4
# One more machine must shorten the run by this part of a boot.
_LEAST_GAIN = 1 / 12
_SECONDS_PER_BYTE = 0.001


@dataclass(frozen=True)
class PlannedFile:
    size: int
    # At most this many tests, by the look of its text; None if there is no telling.
    most_tests: int | None = None


@dataclass(frozen=True)
class Plan:
    # Estimated seconds by file, in pytest's order.
    weights: dict[str, float]
    # The shards to start with, and the most that may be used once the tests are known.
    shards: int
    most_shards: int
    durations: Mapping[str, float] = field(default_factory=dict)
    reason: str = ""
    # What one machine would take for all the tests; 0 if unknown.
    seconds: float = 0.0
    # With `shards=auto`: the most machines for a suite that turns out long. Otherwise 0.
    grows_to: int = 0

    @property
    def demand(self) -> Demand:
        return Demand(self.shards, self.seconds / self.shards or 2 * SETUP_S, self.grows_to)


def machines_for(seconds: float, boot: float, least_use: float = 1.0) -> int:
    """Each machine shortens the run, and tests for `least_use` times as long as it starts."""
    boots = max(0.0, seconds) / max(boot, 1)
    # The n-th machine saves seconds / (n * (n - 1)).
    return int(min(boots / least_use, 0.5 + math.sqrt(0.25 + boots / _LEAST_GAIN)))


def _first_guess(files: Mapping[str, PlannedFile]) -> int:
    """One machine for 8 files, up to 4; or one for each 10 kB of their text, up to 12.

    Machines share the tests of one file, so a few large files are worth as many as many small ones.
    """
    text = sum(file.size for file in files.values())
    modest = min(_MODEST_START, math.ceil(len(files) / 8))
    return max(modest, min(12, text // 10_000))


def make_plan(
    files: Mapping[str, PlannedFile],
    durations: Mapping[str, float],
    shards: int | None,
    typical_boot: float,
    most_machines: int,
    *,
    workers: int = 1,
    narrowed: bool = False,
) -> Plan:
    """`narrowed` says that the run may select few of the recorded tests, as with `-k`."""
    recorded: defaultdict[str, float] = defaultdict(float)
    for nodeid, seconds in durations.items():
        file = nodeid.partition("::")[0]
        if file in files:
            recorded[file] += max(seconds, 0.001)
    total = sum(recorded.values())
    known_bytes = sum(files[file].size for file in recorded)
    rate = total / known_bytes if known_bytes else _SECONDS_PER_BYTE
    weights = {name: recorded.get(name, max(file.size, 1) * rate) for name, file in files.items()}

    work = sum(weights.values()) if recorded and not narrowed else 0.0
    reason, grows_to = "", 0
    if shards is None:
        grows_to = max(1, min(_MOST_AUTO_SHARDS, most_machines))
        if work:
            shards = machines_for(work / workers, typical_boot)
            boot = format_duration(typical_boot)
            reason = f"{format_duration(work)} of recorded tests, against {boot} to start each"
        else:
            shards = _first_guess(files)
            if narrowed:
                shards = min(shards, _MODEST_START)
            if recorded:
                shards = min(shards, machines_for(sum(weights.values()) / workers, typical_boot))
            reason = f"a start for {count(len(files), 'file')} of unknown length"
        shards = max(1, min(shards, grows_to))
    tests = sum(shards if file.most_tests is None else file.most_tests for file in files.values())
    first = max(1, min(shards, tests))
    return Plan(weights, first, shards, durations, reason, work / workers, grows_to)


def pin_files(weights: Mapping[str, float], shards: int) -> dict[int, int]:
    """Balance the shards of a one-way link by placing the heaviest files; the rest go by hash."""
    heaviest = heapq.nlargest(MOST_PINS, weights, key=weights.__getitem__)
    loads = [0.0] * shards
    for file in weights.keys() - heaviest:
        loads[shard_of(file, shards, {})] += weights[file]
    pins: dict[int, int] = {}
    for file in heaviest:
        shard = pins.setdefault(path_hash(file), loads.index(min(loads)))
        loads[shard] += weights[file]
    return pins
