"""A pytest plugin that gathers reports and warnings, and keeps pytest's terminal quiet.

The controller's pytest prints the results. The terminal reporter stays loaded here all the same,
because subtests and plugins depend on it.
"""

from __future__ import annotations

import io
from collections.abc import Generator
from typing import IO, Any

import pytest

from ...protocol.events import Listing, Report, Warned
from ...protocol.spec import Job
from . import compat
from .serialize import MOST_PARTS, UNREADABLE, final_reports, report_data, text_of, warning_data

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True
_LOCAL_HEADER = ("=", "rootdir:", "configfile:", "testpaths:", "cachedir:")


class Recorder:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.listing = Listing(count=0, deselected=0, header=[], notes=[])
        # Each with its test's id.
        self.reports: list[tuple[str, Report]] = []
        self.warnings: list[Warned] = []
        # As far as pytest knows. If it exits with 0 all the same, a hook has decided so.
        self.has_failed = False
        # What plugins and conftests have written to the terminal at the end of the session.
        self.summary = ""
        self.status: Any = None
        self.muted = io.StringIO()
        self.screen: IO[str] | None = None

    def take_reports(self, nodeid: str | None = None) -> list[Report]:
        """One test's, or all."""
        taken = [report for name, report in self.reports if nodeid in (None, name)]
        self.reports = [each for each in self.reports if nodeid not in (None, each[0])]
        return self.hand_over(final_reports(taken, self.job["passed_output"]))

    def take_collect_reports(self) -> list[Report]:
        """pytest takes any failure before the first test for an error of the collection."""
        taken = []
        for nodeid, report in self.reports:
            report["when"], report["nodeid"] = "collect", text_of(nodeid)
            if report["outcome"] in ("failed", "skipped"):
                taken.append(report)
        self.reports = []
        return self.hand_over(taken)

    def hand_over(self, reports: list[Report]) -> list[Report]:
        self.has_failed |= any(
            each["outcome"] == "failed" and not each.get("message", "").startswith(UNREADABLE)
            for each in reports
        )
        self.take_muted()
        return reports

    def take_warnings(self) -> list[Warned]:
        taken, self.warnings = self.warnings, []
        return taken

    def take_muted(self) -> str:
        text = self.muted.getvalue()
        self.muted.seek(0)
        self.muted.truncate()
        return text

    def write_to(self, file: IO[str] | None) -> Generator[None, Any, Any]:
        """The body of a hook wrapper during which pytest's terminal writes to `file`."""
        before = compat.swap_terminal_file(self.config, file)
        try:
            return (yield)
        finally:
            compat.swap_terminal_file(self.config, before)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.config = session.config
        self.screen = compat.swap_terminal_file(self.config, self.muted)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        lines = self.take_muted().splitlines()[:MOST_PARTS]
        self.listing["header"] = [line for line in lines if not line.startswith(_LOCAL_HEADER)]
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.listing["count"] += sum(isinstance(node, pytest.Item) for node in report.result)
        if not report.passed:
            self.reports.append((report.nodeid, report_data(report, self.job, None)))

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.listing["deselected"] += len(items)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_collectionfinish(self) -> Generator[None, Any, Any]:
        said = yield
        for lines in said[::-1]:
            self.listing["notes"] += map(text_of, [lines] if isinstance(lines, str) else lines)
        del self.listing["notes"][MOST_PARTS:]
        return said

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        self.warnings.append(warning_data(warning_message, when, nodeid))

    # What is written during a test's phases (live logs, `--setup-show`) is for the user to see.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        return (yield from self.write_to(self.screen))

    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        self.status = yield
        return self.status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        # Only after the reporter has seen it does a test with a failed subtest count as failed.
        result = yield from self.write_to(self.muted)
        self.reports.append((report.nodeid, report_data(report, self.job, self.status)))
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        return (yield from self.keep_as_summary())

    # This one is inside the reporter's own wrapper, which prints the failures.
    pytest_terminal_summary = pytest_sessionfinish

    def keep_as_summary(self) -> Generator[None, Any, Any]:
        self.take_muted()
        result = yield
        self.summary += self.take_muted()
        return result
