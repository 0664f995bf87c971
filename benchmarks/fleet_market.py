"""The seeded market and suites of the fleet benchmark. docs/performance.md explains each figure."""

from __future__ import annotations

import math
import operator
import random
from dataclasses import dataclass
from typing import Any

OFFERS = 300
IMAGE_GB = 8
START_S = 25.0
INSTALL_S = 60.0
SUITE_S = 3600.0
# From Vast's documentation and its users' reports.
LOGIN_S = 40.0
DESTROY_S = 2.0
DISK_PER_HOUR = 32 * 0.2 / 720
GAPS = {"search": 6, "create": 4.5, "destroy": 3, "bulk": 3, "list": 1, "ssh": 2}
BURST = 5
# Our own choices.
REQUEST_S = 0.3
PROCESS_S = 1.0
COLLECT_PER_CASE_S = 0.0002
CUDA_START_S = 2.0

_OPERATORS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le}


@dataclass(frozen=True)
class Host:
    # All that a search shows.
    row: dict[str, Any]
    # 0 if it holds the image.
    pull_s: float
    # Once it has booted, a bad host shows an "error", or stays "silent".
    fault: str

    @property
    def boot_s(self) -> float:
        return START_S + self.pull_s

    def bill(self, seconds: float) -> float:
        """For a rental of this length: the disk, the GPU once it runs, and what it has pulled."""
        running = 0.0 if self.fault else max(0.0, seconds - self.boot_s)
        pulled = min(1.0, seconds / self.pull_s) if self.pull_s else 0.0
        hourly = DISK_PER_HOUR * seconds + self.row["dph_base"] * running
        return float(hourly / 3600 + pulled * IMAGE_GB * self.row["inet_down_cost"])


def make_market(seed: int, models: int = 1) -> list[Host]:
    """Cheapest first. What a host lists says nothing of its cache, its honesty or its faults."""
    rng, hosts = random.Random(seed), []
    for number in range(1, OFFERS + 1):
        price, listed = rng.uniform(0.05, 0.20), rng.uniform(200, 2000)
        # Median 0.0039, nine in ten under 0.039, none above 0.08.
        per_gb = min(0.08, rng.lognormvariate(math.log(0.0039), math.log(10) / 1.2816))
        row = {
            **dict.fromkeys(("id", "machine_id"), number),
            "dph_total": price,
            "dph_base": price - DISK_PER_HOUR,
            "inet_down": listed,
            "inet_down_cost": per_gb,
            "gpu_name": f"GPU {number % models}",
            "gpu_ram": 12288,
            "num_gpus": 1,
            "compute_cap": 860,
            "cuda_max_good": 13.0,
            "disk_space": 500,
            "reliability": rng.uniform(0.98, 1),
            "verified": True,
        }
        pull_s = IMAGE_GB * 8000 / (listed * rng.uniform(0.1, 1)) * (rng.random() >= 0.15)
        fault = rng.choices(["", "error", "silent"], [92, 4, 4])[0]
        hosts.append(Host(row, pull_s, fault))
    return sorted(hosts, key=lambda host: host.row["dph_total"])


def search(hosts: list[Host], query: dict[str, Any]) -> list[dict[str, Any]]:
    rows = [host.row for host in hosts]
    for field, tests in query.items():
        for name, value in tests.items() if isinstance(tests, dict) else ():
            rows = [row for row in rows if field not in row or _OPERATORS[name](row[field], value)]
    for field, direction in reversed(query["order"]):
        rows.sort(key=operator.itemgetter(field), reverse=direction == "desc")
    return rows[: min(64, query["limit"])]


class Bucket:
    """The server's rate limit for one call."""

    def __init__(self, call: str) -> None:
        self._gap, self._full_at = GAPS[call], -math.inf

    def first_free(self, now: float) -> float:
        return max(now, self._full_at - (BURST - 1) * self._gap)

    def take(self, now: float) -> float:
        """Returns when the request is let through."""
        now = self.first_free(now)
        self._full_at = max(self._full_at, now) + self._gap
        return now


@dataclass(frozen=True)
class File:
    size: int
    # The seconds of each test, or of each bundle of cases.
    tests: list[float]
    cases: int

    @property
    def collect_s(self) -> float:
        return PROCESS_S + COLLECT_PER_CASE_S * self.cases

    @property
    def alone_s(self) -> float:
        return self.collect_s + CUDA_START_S + sum(self.tests)


def make_suite(name: str, seed: int, bundle: int = 50) -> dict[str, File]:
    rng = random.Random(f"{name} {seed}")

    def file(tests: int, share: float, size: int, cases_each: int = 1) -> File:
        # The spread of a sum of so many log-normal lengths.
        sigma = math.sqrt(math.log(1 + (math.e - 1) / cases_each))
        lengths = [rng.lognormvariate(0, sigma) for _ in range(tests)]
        scale = share * SUITE_S / sum(lengths)
        return File(size, [each * scale for each in lengths], tests * cases_each)

    if name == "even":
        files = [file(20, 1 / 34, 6000) for _ in range(34)]
    elif name == "skewed":
        files = [file(320, 0.8, 96_000), *(file(9, 0.2 / 9, 2700) for _ in range(9))]
    else:
        # The shape of flash-attention's suite. A parametrized file is no larger for its cases.
        counts = [93_000, *[150, 150, 200] * 14]
        files = [file(cases // bundle, cases / 100_000, 20_000, bundle) for cases in counts]
    rng.shuffle(files)
    return {f"test_{number:02}.py": each for number, each in enumerate(files)}
