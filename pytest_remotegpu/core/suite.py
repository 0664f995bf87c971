"""The book of tests: what exists, and the one final result of each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import ProtocolError
from ..protocol.ids import function_of, match_ids
from .fleet.machine import Machine
from .records import Collected, Discovered, Extra, Item, Listing, Result


@dataclass(eq=False)
class File:
    name: str
    listing: Listing
    digest: str
    collect_seconds: float
    cases: tuple[Item, ...]
    # Every collection seen, by digest: ids may differ between processes.
    collections: dict[str, tuple[Item, ...]]
    stable: bool = True
    done: set[int] = field(default_factory=set)
    # Why some tests will have no result, where that is not the run's own end.
    causes: dict[int, str] = field(default_factory=dict)
    # The latest failure of each test that is to run again.
    held: dict[int, TestDone] = field(default_factory=dict)

    def unfinished(self) -> list[int]:
        return [position for position in range(len(self.cases)) if position not in self.done]


@dataclass(frozen=True)
class View:
    """One process's numbering of a file."""

    file: File
    cases: tuple[Item, ...]
    # From its positions to the book's; None where they are the same.
    to_book: dict[int, int] | None
    # What this collection reported, if it was not the first.
    trouble: str = ""

    def in_book(self, position: int) -> int | None:
        if position >= len(self.cases):
            raise ProtocolError("a test that it never collected")
        return position if self.to_book is None else self.to_book.get(position)

    def from_book(self, positions: Iterable[int]) -> list[int]:
        if self.to_book is None:
            return [position for position in positions if position < len(self.cases)]
        theirs = {ours: position for position, ours in self.to_book.items()}
        return [theirs[position] for position in positions if position in theirs]


@dataclass(frozen=True, slots=True)
class TestDone:
    file: File
    position: int
    case: Item
    result: Result
    machine: Machine
    # Failed attempts before this one.
    earlier: tuple[TestDone, ...] = ()


@dataclass(frozen=True)
class Delivered:
    machine: Machine
    record: Extra


Output = TestDone | Delivered


class Suite:
    def __init__(self, outputs: deque[Output], reruns: int = 0) -> None:
        self.discovered: Discovered | None = None
        # In pytest's order; None until a file is collected.
        self.files: dict[str, File | None] = {}
        self.uncollected_causes: dict[str, str] = {}
        self.is_collected = False
        self.failures = 0
        self.finished = 0
        self._outputs = outputs
        self._reruns = reruns

    def collected_files(self) -> list[File]:
        return [file for file in self.files.values() if file]

    def expect(self, names: Iterable[str]) -> None:
        for name in names:
            self.files.setdefault(name, None)

    def view(self, record: Collected, alone: bool) -> View:
        """Take in a collection. `alone` says that no other process holds tests of this file."""
        file, listing = self.files[record.file], record.listing
        if file is None:
            if listing is None:
                raise ProtocolError("a collection without its tests")
            cases = listing.cases
            file = File(record.file, listing, record.digest, record.seconds, cases, {})
            self.files[record.file] = file
        if listing is not None:
            file.collections.setdefault(record.digest, listing.cases)
        if record.digest not in file.collections:
            raise ProtocolError("a collection without its tests")
        cases = file.collections[record.digest]
        if record.digest == file.digest:
            return View(file, cases, None)
        reports = listing.reports if listing else ()
        trouble = "\n".join(r.traceback or r.message or (r.skip or "   ")[2] for r in reports)
        if alone and not (file.done or file.held):
            # A function that has disappeared stays in the book, and so ends as an error.
            functions = {function_of(case.nodeid) for case in cases}
            gone = tuple(c for c in file.cases if function_of(c.nodeid) not in functions)
            file.cases, file.digest, file.stable = cases + gone, record.digest, False
            return View(file, cases, None, trouble)
        matched = match_ids([case.nodeid for case in file.cases], [case.nodeid for case in cases])
        return View(file, cases, {theirs: ours for ours, theirs in matched.items()}, trouble)

    def has_collection_errors(self) -> bool:
        listings = [file.listing for file in self.collected_files()]
        return any(
            report.outcome == "failed"
            for source in (*listings, self.discovered)
            if source
            for report in source.reports
        )

    def finish(self, view: View, result: Result, machine: Machine, final: bool = False) -> bool:
        """Enter a result, unless its test has one already. Returns False if it is to run again."""
        position, file = view.in_book(result.position), view.file
        if position is None or position in file.done:
            return True
        machine.test_seconds += sum(r.seconds for r in result.reports if r.subtest is None)
        before = file.held.pop(position, None)
        earlier = (*before.earlier, before) if before else ()
        done = TestDone(file, position, view.cases[result.position], result, machine, earlier)
        if result.failures and not final and self._may_run_again(done):
            file.held[position] = done
            return False
        # Only a pass outweighs a failure.
        skipped = any(r.outcome == "skipped" and not r.subtest for r in result.reports)
        failures = [each for each in earlier if not each.result.crowded]
        self._enter(failures[-1] if failures and skipped and not result.failures else done)
        return True

    def _may_run_again(self, done: TestDone) -> bool:
        """Running out of memory on a shared card does not count as an attempt, once."""
        result = done.result
        # A fixture may have failed for what earlier tests did, which a rerun would leave out.
        in_teardown = any((r.when, r.outcome) == ("teardown", "failed") for r in result.reports)
        if in_teardown and not (result.cold or result.crowded):
            return False
        crowded = any(each.result.crowded for each in (*done.earlier, done))
        return len(done.earlier) - crowded < self._reruns

    def _enter(self, done: TestDone) -> None:
        done.file.done.add(done.position)
        self.finished += 1
        self.failures += done.result.failures
        done.machine.tests_done += 1
        self._outputs.append(done)

    def settle(self, files: Iterable[File]) -> None:
        """No further attempt will come, so the failures stand."""
        for file in files:
            for position in sorted(file.held):
                self._enter(file.held.pop(position))

    def without_result(self) -> Iterator[tuple[File, int]]:
        for file in self.collected_files():
            for position in file.unfinished():
                yield file, position
