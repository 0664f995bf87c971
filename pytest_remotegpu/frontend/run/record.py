"""What has come of a run: an entry for each result, and the reasons why the run is incomplete."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...core import records
from ...core.model import Variant
from ...core.outputs import Origin, Rechecked, TestDone
from ...engine.events import Ended
from ...protocol.ids import file_of
from ...protocol.items import Item
from ...results.model import FAILING, Entry, Recheck, label
from ...text import count, one_line
from .gpu_hints import GpuHints
from .runreport import entry_for_error, entry_for_result, entry_for_test, explanation, outcome_of

_MOST_CAUSES = 10


class Error(NamedTuple):
    """A result that no machine has reported."""

    item: Item
    is_whole_file: bool
    variant: Variant
    text: str


def whole_file(name: str) -> Item:
    """Stands for a file in an error that belongs to none of its tests."""
    name = one_line(name, 4096)
    return Item(name, name, None, f"{name} (the whole file)")


class RunRecord:
    def __init__(self, rootdir: Path, safe: Callable[[str], str]) -> None:
        self.rootdir, self._safe = rootdir, safe
        self.entries: list[Entry] = []
        self.problems: list[str] = []
        self.hints = GpuHints()
        self.has_failures = self.is_incomplete = False
        # The exit code of the first process that died after its last test.
        self.crash_code = 0
        self._crashes: list[Error] = []
        self._failures: dict[str, Entry] = {}
        self._last_tests: dict[str, str] = {}

    def collect_report(self, report: records.Report, variant: Variant) -> None:
        outcome = outcome_of([report])
        self.has_failures |= report.outcome == "failed"
        self.hints.note(variant, outcome, [report])
        why = explanation([report], None, self.rootdir)
        self.entries.append(entry_for_test(report.nodeid, outcome, variant, whole_file=True, **why))

    def test(self, done: TestDone) -> Entry:
        entry = entry_for_result(done, self.rootdir)
        self._last_tests[done.origin.name] = done.item.nodeid
        self.hints.note(done.origin.variant, entry["outcome"], done.result.reports)
        if entry["outcome"] in FAILING:
            self.has_failures, self._failures[label(entry)] = True, entry
        self.entries.append(entry)
        return entry

    def rechecked(self, output: Rechecked) -> None:
        if entry := self._failures.get(output.origin.variant.name(output.failure.item.nodeid)):
            recheck = Recheck(same_host=output.is_same_host, passed=output.has_passed)
            recheck["machine"], recheck["gpu"] = output.origin.name, output.origin.gpu or None
            entry.setdefault("rechecks", []).append(recheck)

    def extra(self, origin: Origin, record: records.Extra) -> None:
        if isinstance(record, records.GpuUsed):
            self.hints.used_gpu.add(origin.variant)
        elif isinstance(record, records.BadExit):
            file = record.file or file_of(self._last_tests.get(origin.name, "."))
            self.crash_code = self.crash_code or record.code
            self._crashes.append(Error(whole_file(file), True, origin.variant, record.text))

    def conclude(self, ended: Ended) -> tuple[list[Error], list[Error]]:
        """Enter and return the crashes outside any test, and what did not run."""
        text_of = functools.cache(lambda cause: f"not run: {self._safe(cause)}")
        not_run = [
            Error(whole_file(each.what), True, each.variant, text_of(each.cause))
            if isinstance(each.what, str)
            else Error(each.what, False, each.variant, text_of(each.cause))
            for each in ended.not_run
        ]
        self.entries += (
            entry_for_error(item.nodeid, is_whole_file, variant, text)
            for item, is_whole_file, variant, text in (*self._crashes, *not_run)
        )
        self.problems += ended.problems
        cause = ended.stop.cause if ended.stop else ""
        if not_run or cause or self.problems:
            self.is_incomplete = True
            causes = Counter((each.cause, type(each.what), each.variant) for each in ended.not_run)
            for (text, kind, variant), number in causes.most_common(_MOST_CAUSES):
                what = count(number, "file" if kind is str else "test")
                self.problems.append(f"{what} did not run{variant.where}: {one_line(text, 1000)}")
            self.problems += filter(None, ["" if not_run else cause, ended.details])
        return self._crashes, not_run

    def add_problem(self, text: str) -> None:
        self.problems.append(text)
        self.is_incomplete = True
