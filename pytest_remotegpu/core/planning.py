"""The plan made before renting, from what can be known without importing anything."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..agent.listing import path_hash, shard_of

MOST_PINS = 200
_MOST_AUTO_SHARDS = 8
_SECONDS_PER_BYTE = 0.001
_FILES_PER_SHARD = 8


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


def make_plan(
    files: Mapping[str, PlannedFile],
    durations: Mapping[str, float],
    shards: int | None,
    typical_boot: float,
    most_machines: int,
) -> Plan:
    recorded: defaultdict[str, float] = defaultdict(float)
    for nodeid, seconds in durations.items():
        file = nodeid.partition("::")[0]
        if file in files:
            recorded[file] += max(seconds, 0.001)
    total = sum(recorded.values())
    known_bytes = sum(files[file].size for file in recorded)
    rate = total / known_bytes if known_bytes else _SECONDS_PER_BYTE
    weights = {name: recorded.get(name, max(file.size, 1) * rate) for name, file in files.items()}

    reason = ""
    if shards is None:
        if recorded:
            # Each machine should test for at least as long as it takes to start.
            shards = int(sum(weights.values()) / max(typical_boot, 1))
            reason = "chosen from recorded durations"
        else:
            shards = min(4, math.ceil(len(files) / _FILES_PER_SHARD))
            reason = "chosen from the number of files"
        shards = max(1, min(shards, _MOST_AUTO_SHARDS, most_machines))
    tests = sum(shards if file.most_tests is None else file.most_tests for file in files.values())
    return Plan(weights, max(1, min(shards, tests)), shards, durations, reason)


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
