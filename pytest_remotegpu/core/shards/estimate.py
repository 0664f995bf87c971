"""How much testing is left, by the recorded durations and by what the run has shown so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...protocol.requirements import NO_REQUIREMENTS
from ...scheduling.suite import Test
from ..records import Result
from .plan import Plan

# No more is inferred than this many times what has been measured.
_FURTHEST_GUESS = 200
# How many seconds of measurements, and how many tests of a file, it takes to outweigh a guess.
_WEIGHT_OF_RECORDS_S = 60.0
_WEIGHT_OF_OTHER_FILES = 3


class _Sample:
    """Durations, without the longest: one test that compiles says nothing of the next thousand."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = self.longest = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += min(seconds, self.longest)
        self.longest = max(seconds, self.longest)

    @property
    def mean(self) -> float:
        return self.seconds / max(1, self.count - 1)


@dataclass
class _Left:
    weight: float
    # How many workers the file can keep busy.
    parts: int
    recorded_s: float = 0.0
    tests: int = 0
    unknown: int = 0
    measured: int = 0
    measured_s: float = 0.0
    begun: bool = False


class Estimator:
    """Counts the tests that ordinary machines run."""

    def __init__(self, tests: Iterable[Test], plan: Plan, process_per_file: bool) -> None:
        self._process_per_file = process_per_file
        self._durations = plan.durations
        self._files: dict[str, _Left] = {}
        # The first test of a process also pays for CUDA and for the fixtures.
        self._cold, self._warm = _Sample(), _Sample()
        self._longest_in: _Left | None = None
        self._expected_s = self._taken_s = _WEIGHT_OF_RECORDS_S
        self.measured_s = 0.0
        files = defaultdict(list)
        for test in tests:
            if test.item.needs.hardware == NO_REQUIREMENTS:
                files[test.file].append(test)
        for file, cases in files.items():
            ids = (test.item.nodeid for test in cases)
            known = [plan.durations[nodeid] for nodeid in ids if nodeid in plan.durations]
            parts = sum(not test.group or test is test.group[0] for test in cases)
            self._files[file] = _Left(
                plan.weights.get(file, 0.0),
                parts,
                sum(known),
                len(cases),
                len(cases) - len(known),
            )

    def note(self, test: Test, result: Result) -> None:
        left = self._files.get(test.file)
        if not left or test.item.needs.hardware != NO_REQUIREMENTS:
            return
        seconds = sum(report.seconds for report in result.reports if report.subtest is None)
        self.measured_s += seconds
        left.tests, left.begun = max(0, left.tests - 1), True
        if (recorded := self._durations.get(test.item.nodeid)) is not None:
            left.recorded_s -= recorded
            if not result.cold:
                self._expected_s += recorded
                self._taken_s += seconds
            return
        left.unknown = max(0, left.unknown - 1)
        if result.cold:
            self._cold.add(seconds)
            return
        if seconds > self._warm.longest:
            self._longest_in = left
        self._warm.add(seconds)
        left.measured += 1
        left.measured_s += seconds

    @property
    def has_guesses(self) -> bool:
        return any(left.unknown for left in self._files.values())

    def parts_left(self) -> int:
        """The most workers that could be busy at once."""
        return sum(min(left.tests, left.parts) for left in self._files.values())

    def seconds_left(self, first_tests: Sequence[float]) -> float:
        """`first_tests` says how long each process has run that has no result yet."""
        files = self._files.values()
        recorded = sum(left.recorded_s for left in files) * self._taken_s / self._expected_s
        seen = [left for left in files if left.measured]
        weight = sum(left.weight for left in seen)
        whole = sum(self._mean(left) * (left.measured + left.unknown) for left in seen)
        guessed = sum(self._mean(left) * left.unknown for left in seen)
        waiting = 0
        for left in files:
            if left.unknown and not left.measured:
                # A file may hold thousands of quick cases, or much text and few tests.
                by_size = whole * left.weight / weight if weight and left.weight else float("inf")
                is_cold = self._process_per_file and not left.begun
                guessed += min(self._warm.mean * (left.unknown - is_cold), by_size)
                waiting += not left.begun
        # A test that has not ended may hang, so little is inferred from it.
        running = min(2 * sum(first_tests), waiting * max(first_tests, default=0.0))
        # Until a process has run a second test, its first is all there is to go by.
        cold = waiting if self._process_per_file or not self._warm.count else 0
        guessed = min(guessed + cold * self._cold.mean, _FURTHEST_GUESS * self.measured_s)
        return max(0.0, recorded) + max(guessed, running)

    def _mean(self, left: _Left) -> float:
        seconds, tests = left.measured_s, left.measured
        if left is self._longest_in:
            seconds, tests = seconds - self._warm.longest, tests - 1
        others = _WEIGHT_OF_OTHER_FILES
        return (seconds + others * self._warm.mean) / (tests + others)
