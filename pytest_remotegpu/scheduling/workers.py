"""What the scheduler knows of each machine and of each of its workers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any

from ..protocol.requirements import NO_REQUIREMENTS, Requirements, fits
from .suite import Collection, Test
from .units import LONG_S


class Host:
    """A machine that is ready to test."""

    def __init__(
        self, workers: int, gpus: Sequence[Sequence[Any]], files: Container[str] | None
    ) -> None:
        self.workers = [Worker(self, index) for index in range(workers)]
        self.gpus = gpus
        # With `isolate=file`, the test files that it has found.
        self.files = files
        # False for a machine that was rented for some tests' markers: cheap tests stay off it.
        self.takes_ordinary = True
        # Its last collection of each scope.
        self.latest: dict[str | None, Collection] = {}

    def suits(self, needs: Requirements) -> bool:
        return self.takes_ordinary if needs.hardware == NO_REQUIREMENTS else fits(needs, self.gpus)

    def has(self, scope: str | None) -> bool:
        return self.files is None or scope in self.files

    def gpus_alone(self, needs: Requirements) -> int:
        """`Collect.alone` for such tests. A machine's only worker is alone in any case."""
        return needs.gpus if needs.gpus > 1 or (needs.alone and len(self.workers) > 1) else 0


class Pace:
    """How quickly results have come since some moment."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.results = 0

    def seconds_each(self, now: float) -> float:
        """The running test counts too. Until a second has passed it is too early to tell: 0."""
        elapsed = now - self.since
        return elapsed / (self.results + 1) if elapsed >= LONG_S else 0.0


class Process:
    """A worker's test process, from the command that starts it until it has ended."""

    def __init__(self, scope: str | None, alone: int, now: float) -> None:
        self.started_at = now
        self.scope = scope
        self.alone = alone
        # None while it collects.
        self.collection: Collection | None = None
        # The collection by which its tests were named.
        self.digest = ""
        # The tests that it was given and has not reported, in order. The first may be running, and
        # then pytest has been told that the second is next.
        self.pending: OrderedDict[Test, None] = OrderedDict()
        self.recorded = 0.0
        # The latest test that it was given. It takes only tests that pytest runs after that one.
        self.last: Test | None = None
        # It has been told that no more tests will come.
        self.is_closing = False
        # Since its first test began, and since the running test's file did.
        self.pace: Pace | None = None
        self.file_pace = Pace(0)
        self.files_begun: set[str] = set()
        self.has_piece = False
        # When it began to keep its final test waiting, in the hope of stolen ones to follow.
        self.holds_since: float | None = None
        # A `Steal` is under way; and when it is next worth looking at what could be stolen.
        self.is_releasing = False
        self.look_again = 0.0

    @property
    def running(self) -> Test | None:
        is_under_way = self.pace and len(self.pending) > (not self.is_closing)
        return next(iter(self.pending)) if is_under_way else None

    @property
    def spare(self) -> int:
        """How many of its tests another worker might take, now or later."""
        return max(0, len(self.pending) - 2) if self.look_again < float("inf") else 0

    def drop(self, test: Test) -> None:
        del self.pending[test]
        self.recorded -= test.recorded

    def seconds_left(self, now: float) -> float:
        pace = (
            max(self.pace.seconds_each(now), self.file_pace.seconds_each(now)) if self.pace else 0
        )
        return max(self.recorded, pace * len(self.pending))

    def ends_soon(self, now: float) -> bool:
        """Whether its pending tests are known to be short."""
        if self.recorded > 1e-4:
            return self.recorded < LONG_S
        return bool(self.pace and self.pace.results) and self.seconds_left(now) < LONG_S


class Worker:
    def __init__(self, host: Host, index: int) -> None:
        self.host = host
        self.index = index
        self.process: Process | None = None
        # With `isolate=file`: the rest of a unit that spans files.
        self.later: list[Test] = []
        # What its latest process of each scope has collected.
        self.collections: dict[str | None, Collection] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.later or (self.process and self.process.pending))

    @property
    def is_alone(self) -> bool:
        """Whether the other workers of its machine must wait for it."""
        if self.later:
            return bool(self.host.gpus_alone(self.later[0].item.needs))
        return bool(self.process and self.process.alone)

    def next_collection(self, scope: str | None) -> Collection | None:
        """What its process has collected, or probably will."""
        return self.collections.get(scope) or self.host.latest.get(scope)

    def knows(self, test: Test) -> bool:
        collection = self.next_collection(test.scope)
        return (
            test in collection.index
            if collection
            else self.host.has(test.scope) and test.in_reference
        )
