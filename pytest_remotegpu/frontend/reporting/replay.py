"""Replays the machines' records through pytest's hooks, so that its own reporters show them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import pytest

from ...core import records
from ...core.model import Notice, Variant
from ...core.outputs import (
    Delivered,
    MoreCollected,
    Origin,
    Output,
    Rechecked,
    SuiteCollected,
    TestDone,
)
from ...core.records import Listing, Report, Warned
from ...engine.events import Ended
from ...job.job import Job
from ...protocol.items import Item
from ...results.model import Attempt
from ...text import one_line
from .. import compat
from ..console.terminal import Console
from ..outputs import junit
from ..outputs.coverage import Coverage
from ..outputs.output_files import OutputFiles
from ..run.record import Error, RunRecord, whole_file
from . import reports as rebuild
from .lastfailed import LastFailed
from .missing import Missing
from .nodes import make_item
from .summary import Summary

T = TypeVar("T", bound=Hashable)

# Past this many, the terminal only counts the tests that did not run. JUnit lists them all.
_MOST_SHOWN_NOT_RUN = 20
# After a signal, only so many tests that did not run go through pytest's hooks, or for so long.
_ALWAYS_THROUGH_HOOKS, _HOOKS_AFTER_SIGNAL_S = 1000, 0.5
_NO_DEBUGGER = (
    "A test has met a breakpoint, and this run cannot take what you type. To get a prompt, use a "
    "live link, without `detach`. To pass over it, add --remote-gpu-env=PYTHONBREAKPOINT=0."
)
_SAME_NAMES = (
    "Two test files have one module name, which plain pytest refuses too. To give each file a "
    "process of its own, set isolate=file."
)


def _on(variant: Variant, item: Item) -> Item:
    if not variant:
        return item
    return item._replace(nodeid=variant.name(item.nodeid), domain=variant.name(item.domain))


def _properties(variant: Variant) -> list[tuple[str, object]]:
    return [(name, value) for name, value in vars(variant).items() if value]


def _with_earlier_attempts(done: TestDone) -> list[Report]:
    """Each shows as a rerun; if the test fails after all, its failure carries their text."""
    reruns, sections = [], []
    for number, attempt in enumerate(done.earlier, 1):
        failure = next(each for each in attempt.result.reports if each.outcome == "failed")
        reruns.append(failure._replace(outcome="rerun", status=None, subtest=None))
        title = f"attempt {number}, on {attempt.origin.name}"
        sections.append((title, failure.traceback or failure.message or ""))
    return reruns + [
        each._replace(sections=(*each.sections, *sections)) if each.outcome == "failed" else each
        for each in done.result.reports
    ]


def _where_it_failed(attempts: Iterable[Attempt]) -> str:
    return "; ".join(
        f"failed on {each['machine']} ({each['gpu'] or 'no GPU'}): {one_line(each['message'], 150)}"
        for each in attempts
    )


class Replay:
    def __init__(self, session: pytest.Session, console: Console, record: RunRecord) -> None:
        self.session = session
        self.config = session.config
        self.hook = session.config.hook
        self.console = console
        self.record = record
        self.is_collected = self.is_concluded = False
        self.shows_reruns = True
        self.summary = Summary(session.config, console, record)
        self._last_failed = LastFailed(session.config)
        self._coverage: Coverage | None = None
        self._output_files = OutputFiles(session.config)
        self._seen: Counter[Hashable] = Counter()
        self._any_deselected = self._has_debugger = False
        self._notes: list[str] = []
        # What the JUnit file needs, once pytest has written it: errors by node id.
        self._has_split_cases = False
        self._not_in_junit: list[tuple[str, str]] = []

    def prepare(self, job: Job) -> None:
        self._output_files.expect(job.outputs.files, job.layout.root)
        self._coverage = Coverage(self.config, job.layout.root) if job.policy.coverage else None
        self._has_debugger = job.policy.debugger and job.source.commit is None
        self.summary.missing = None if job.source.in_place else Missing(job)

    def _new(self, values: Iterable[T]) -> list[T]:
        """Each process repeats what its conftests and imports cause; plain pytest has it once."""
        here: Counter[Hashable] = Counter()
        fresh = []
        for value in values:
            here[value] += 1
            if here[value] > self._seen[value]:
                self._seen[value] += 1
                fresh.append(value)
        return fresh

    def _warn(self, warnings: Iterable[Warned]) -> None:
        for warned in warnings:
            message = rebuild.warning_message(warned)
            self.hook.pytest_warning_recorded.call_historic(
                kwargs={
                    "warning_message": message,
                    "when": warned.when,
                    "nodeid": warned.nodeid,
                    "location": None,
                }
            )

    def show_header(self, found: SuiteCollected) -> None:
        whole = found.listings.get(None, Listing())
        local = self.console.local_header
        for line in (*found.opening.header, *whole.header):
            if not self.console.quiet_about_machines:
                if line not in local or line.startswith(("platform ", "plugins: ")):
                    self.console.show(Notice(f"{found.variant}: {line}" if found.variant else line))
            # The local header has said the rest.
            elif line not in local and not line.startswith(("platform ", "plugins: ")):
                self.console.header(line)

    def collection(self, entries: Sequence[SuiteCollected]) -> None:
        session = self.session
        self.is_collected = True
        self.summary.several_at_once = len(entries) > 1 or entries[0].is_parallel
        self.summary.has_one_session = None in entries[0].listings
        if self.summary.several_at_once:
            self.console.leave_out_file_names()
        try:
            for found in entries:
                self._warn(self._new(found.opening.warnings))
                self._collect_reports(found.opening.reports, found.variant)
                for listing in found.listings.values():
                    if session.shouldfail:
                        raise session.Failed(session.shouldfail)
                    self._collect(listing, found.variant)
            self._last_failed.collected(session.items, entries[0])
        finally:
            self.hook.pytest_collection_finish(session=session)
        session.testscollected = len(session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_collectionfinish(self) -> Generator[None, Any, Any]:
        said = yield
        # The machine's plugins have seen the real tests, and these only their stand-ins.
        return [self._notes] if self.summary.has_one_session else said

    def _collect_reports(self, reports: Iterable[Report], variant: Variant) -> None:
        for report, _ in self._new((report, variant) for report in reports):
            self.record.collect_report(report, variant)
            named = report._replace(nodeid=_on(variant, Item(report.nodeid)).nodeid)
            built = rebuild.collect_report(named)
            if "import file mismatch" in str(built.longrepr):
                self.summary.advice += self._new([_SAME_NAMES])
            self.summary.fold_if_module_is_missing(built)
            self.hook.pytest_collectreport(report=built)

    def _collect(self, listing: Listing, variant: Variant) -> None:
        session = self.session
        self._warn(self._new(listing.warnings))
        self._collect_reports(listing.reports, variant)
        self._notes += self._new(listing.notes)
        items: list[Any] = [make_item(session, _on(variant, each)) for each in listing.items]
        for item in items:
            self.summary.order.setdefault(item.nodeid, len(self.summary.order))
        session.items.extend(items)
        # Only the number of the others is known, and only that is shown.
        stand_in = make_item(session, Item("deselected"))
        counted = (items + [stand_in] * listing.count)[: listing.count]
        self.hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, counted))
        if listing.deselected:
            self._any_deselected = True
            self.hook.pytest_deselected(items=[stand_in] * listing.deselected)

    def take(self, output: Output) -> None:
        if isinstance(output, Delivered):
            self._extra(output.origin, output.record)
        elif isinstance(output, MoreCollected):
            self._more_collected(output)
        elif isinstance(output, Rechecked):
            self.record.rechecked(output)
        elif not self.session.shouldfail:
            self._test(output)

    def _more_collected(self, more: MoreCollected) -> None:
        self.session.testscollected += more.tests + len(more.errors)
        for error in more.errors:
            reports = (error._replace(when="setup"), Report("teardown", "passed"))
            self._test(
                TestDone(whole_file(error.nodeid), records.Result(0, 0, reports), more.origin)
            )

    def _test(self, done: TestDone) -> None:
        item, reports, machine = done.item, done.result.reports, done.origin
        if machine.slot and not self.summary.several_at_once:  # The fleet has grown.
            self.summary.several_at_once = True
            self.console.leave_out_file_names()
        properties: list[tuple[str, object]] = [
            ("machine", machine.name),
            ("gpu", machine.gpu or "none"),
        ]
        entry, variant = self.record.test(done), machine.variant
        item, outcome = _on(variant, item), entry["outcome"]
        properties += _properties(variant)
        if "flaky" in entry:
            properties.append(("flaky", _where_it_failed(entry["flaky"])))
            self.summary.remarks.append(f"FLAKY {item.nodeid} - {properties[-1][1]}")
        elif "ran_alone" in entry:
            self.summary.remarks.append(f"ALONE {item.nodeid} - ran out of memory on a shared GPU")
        self._log(item, _with_earlier_attempts(done) if done.earlier else reports, properties)
        self._warn(done.result.warnings)
        has_quit = any("BdbQuit" in each.crash[2] for each in reports if each.crash)
        if has_quit and not self._has_debugger:
            self.summary.advice += self._new([_NO_DEBUGGER])
        self._has_split_cases |= outcome == "failed" and reports[-1].outcome == "failed"

    def _log(
        self, item: Item, reports: Iterable[Report], properties: list[tuple[str, object]]
    ) -> list[pytest.TestReport]:
        location = (item.path, item.line, item.domain)
        reports = [each for each in reports if self.shows_reruns or each.outcome != "rerun"]
        built = [rebuild.phase_report(item, report, properties) for report in reports]
        self.hook.pytest_runtest_logstart(nodeid=item.nodeid, location=location)
        for report in built:
            self.summary.fold_if_module_is_missing(report)
            self.hook.pytest_runtest_logreport(report=report)
        self.hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=location)
        self._forget_silent_phases()
        return built

    def _forget_silent_phases(self) -> None:
        """pytest keeps each passed setup and teardown, which is a third of a large run's memory.

        It needs them only to show times, or if they have output.
        """
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or self.config.getini("console_output_style") == "times":
            return
        if self.config.option.durations is None:
            phases = reporter.stats.get("", [])
            phases[-2:] = [report for report in phases[-2:] if report.sections]

    def _extra(self, machine: Origin, record: records.Extra) -> None:
        match record:
            case records.Output(text):
                self.console.output(machine.name, text)
            case records.Note(text):
                for fresh in self._new([text]):
                    self._own_warning(f"{machine.name}: {fresh}")
            case records.Summary():
                self._warn(self._new(record.warnings))
                if record.text.strip():
                    text = self._output_files.with_local_paths(record.text)
                    self.summary.add_remote(text, machine.name)
                if xml := compat.junit_plugin(self.config):
                    for name, value in self._new(record.properties):
                        xml.add_global_property(name, value)
            case records.Began() | records.Written():
                self._output_files.take(machine, record)
            case records.Covered() if self._coverage:
                self._coverage.add(record)
            case _:
                self.record.extra(machine, record)

    def _own_warning(self, text: str) -> None:
        self._warn([Warned(text, "RemoteGpuWarning", "remote-gpu", 0, "", "runtest", "remote-gpu")])

    def conclude(self, ended: Ended) -> None:
        """Report what has no result as errors, and what went wrong outside any test."""
        self.is_concluded = True
        self.summary.conclude(ended)
        self.config.option.maxfail = 0  # The stop has a cause of its own.
        record, stop = self.record, ended.stop
        crashes, not_run = record.conclude(ended)
        for error in crashes:
            self._error(error)
        self._not_run(not_run, bool(stop and stop.exit_code == pytest.ExitCode.INTERRUPTED))
        # In Python 3.14, a debugger without input ends the session instead of failing its test.
        end = (stop and stop.by_pytest) or ended.exit_call
        if end and end.text == "Quitting debugger" and not self._has_debugger:
            self.summary.advice += self._new([_NO_DEBUGGER])
        # If `-k` has selected nothing, a module that skips as a whole is beside the point.
        selected = self.session.items or not self._any_deselected
        if selected and not stop and not self.config.option.collectonly:
            for problem in record.hints.problems():
                record.add_problem(problem)
            self.summary.advice += () if record.is_incomplete else record.hints.warnings()
        if self._coverage and record.is_incomplete:
            self._coverage.withhold()
            record.problems.append("Coverage is not reported for an incomplete run.")
        elif self._coverage:
            self._coverage.hand_over()
        self.summary.advice += self._output_files.deliver(self.summary.order)

    def _not_run(self, errors: Sequence[Error], is_interrupted: bool) -> None:
        # Whoever interrupts a run knows why the rest is missing.
        most_shown = 1 if is_interrupted else _MOST_SHOWN_NOT_RUN
        hurry_at = time.monotonic() + _HOOKS_AFTER_SIGNAL_S
        with self.console.batch():
            for index, error in enumerate(errors):
                report = self._error(error)
                if index >= most_shown:
                    self.summary.only_count(report)
                if (
                    is_interrupted
                    and index >= _ALWAYS_THROUGH_HOOKS
                    and time.monotonic() > hurry_at
                ):
                    self._count_without_hooks(errors[index + 1 :], report)
                    break

    def _count_without_hooks(self, errors: Sequence[Error], stand_in: pytest.TestReport) -> None:
        """A CI runner kills us 7 s after its signal, and the hooks take that long for 30,000."""
        self.session.testsfailed += len(errors)
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.stats.setdefault("error", []).extend([stand_in] * len(errors))
        self._not_in_junit = [(_on(each.variant, each.item).nodeid, each.text) for each in errors]
        self._last_failed.add(nodeid for nodeid, _ in self._not_in_junit)

    def _error(self, error: Error) -> pytest.TestReport:
        item, text = _on(error.variant, error.item), error.text
        if error.is_whole_file and item.nodeid not in self.summary.order:
            self.session.testscollected += 1
        failure = Report("setup", "failed", traceback=text + "\n", crash=(item.path, 0, text))
        return self._log(item, [failure, Report("teardown", "passed")], _properties(error.variant))[
            0
        ]

    def finish_junit(self) -> None:
        option = self.config.option
        if path := junit.written_file(getattr(option, "xmlpath", None)):
            if self._has_split_cases:
                junit.join_split_cases(path)
            if self._not_in_junit:
                junit.append_errors(path, option.junitprefix, self._not_in_junit)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._last_failed.merge_matrix(self.record.entries)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        """Reruns, subtests and custom words, whose plugins may exist only on the machines."""
        status = report.__dict__.get("remote_status")
        if report.outcome == "rerun":  # type: ignore[comparison-overlap]
            category, letter, word = status or ("rerun", "R", "RERUN")
            return category, letter, (word, {"yellow": True})
        return status
