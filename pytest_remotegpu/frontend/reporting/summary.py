"""A pytest plugin that orders and shortens the terminal's summary, and adds our own sections."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from ...core.model import Notice
from ...engine.events import Ended
from ...text import abbreviate, count
from ..console.terminal import Console
from ..run.record import RunRecord
from .missing import Missing


class Summary:
    """`Replay` fills it in as the results arrive."""

    def __init__(self, config: pytest.Config, console: Console, record: RunRecord) -> None:
        self.config = config
        self.console = console
        self.record = record
        # Only where the environment is of our making.
        self.missing: Missing | None = None
        # By node id: its place in the collection.
        self.order: dict[str, int] = {}
        self.several_at_once = self.has_one_session = False
        # A line for each test that ran again.
        self.remarks: list[str] = []
        self.advice: list[str] = []
        # By its text: the machine of each process that has printed it.
        self._summaries: dict[str, list[str]] = {}
        # The reports that the terminal only counts.
        self._unlisted: set[int] = set()
        self._artifacts_line = ""
        self._is_concluded = False

    def add_remote(self, text: str, machine: str) -> None:
        self._summaries.setdefault(text, []).append(machine)

    def only_count(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        self._unlisted.add(id(report))

    def fold_if_module_is_missing(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self.missing and report.failed and self.missing.is_repeat(str(report.longrepr)):
            self.only_count(report)
        elif self.missing and report.skipped and isinstance(report.longrepr, tuple):
            self.missing.note(report.longrepr[2])

    def conclude(self, ended: Ended) -> None:
        self._is_concluded = True
        if ended.artifacts:
            files = count(ended.artifacts, "artifact")
            self._artifacts_line = f"{files} in {ended.artifacts_folder}"

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        # PyCharm sets it, and it must not hide why a run is incomplete.
        if getattr(self.config.option, "no_summary", False) and self._is_concluded:
            for text in (*(self.missing.advice() if self.missing else ()), *self.record.problems):
                self.console.alert(text)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        stats = terminalreporter.stats
        if self.several_at_once:
            for category, entries in stats.items():
                if category and category != "deselected":
                    entries.sort(key=lambda entry: self.order.get(entry.nodeid, -1))
        errors = stats.get("error", [])
        if self._unlisted:
            stats["error"] = [report for report in errors if id(report) not in self._unlisted]
        try:
            return (yield)
        finally:
            if self._unlisted:
                stats["error"] = errors
            if advice := list(self.missing.advice() if self.missing else ()):
                terminalreporter.write_sep("=", "missing on the machines", yellow=True, bold=True)
                terminalreporter.write_line("\n".join(advice))
            if self.remarks:
                terminalreporter.write_sep("=", "tests that ran again", yellow=True, bold=True)
                terminalreporter.write_line("\n".join(self.remarks))
            for text in self.advice:
                self.console.show(Notice(text, warning=True))
            if self.record.problems and self._is_concluded:
                terminalreporter.write_sep("=", "the remote run is incomplete", red=True, bold=True)
                for text in self.record.problems:
                    terminalreporter.write_line(self.console.safe(text))

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_show_remote_summaries(self, terminalreporter: Any) -> None:
        processes = sum(map(len, self._summaries.values()))
        for text, machines in self._summaries.items():
            # Each process has counted only its own tests.
            if processes > 1 or self.several_at_once or not self.has_one_session:
                who = "one process" if len(machines) == 1 else f"each of {len(machines)} processes"
                where = abbreviate(list(dict.fromkeys(machines)))
                terminalreporter.write_sep("-", f"from {who} on {where}")
            terminalreporter.write_line(text.strip("\n"))
        if self._artifacts_line:
            terminalreporter.write_sep("-", self._artifacts_line)
