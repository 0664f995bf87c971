"""Replays the machines' records through pytest's hooks, so that its own reporters show them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest
from _pytest.junitxml import xml_key

from ..core import records
from ..core.matrix import Stop
from ..core.model import Notice
from ..core.outputs import (
    Delivered,
    MoreCollected,
    NotRun,
    Origin,
    Output,
    SuiteCollected,
    TestDone,
)
from ..core.records import Listing, Report, Warned
from ..engine.artifacts import Artifacts
from ..protocol.ids import file_of
from ..protocol.items import Item
from ..results.model import Attempt, Entry
from ..text import abbreviate, count, make_safe, one_line
from . import reports as rebuild
from .coverage import Coverage
from .gpu_hints import Health
from .lastfailed import LastFailed
from .missing import Missing
from .runreport import entry_for_result, entry_for_test, explanation, outcome_of
from .terminal import Console

T = TypeVar("T", bound=Hashable)

# Past this many, the terminal only counts the tests that did not run. JUnit lists them all.
_MOST_SHOWN_NOT_RUN = 20
_SAME_NAMES = (
    "Two test files have one module name, which plain pytest refuses too. To give each file a "
    "process of its own, set isolate=file."
)


def _whole_file(name: str) -> Item:
    """Stands for a file in an error that belongs to none of its tests."""
    name = one_line(name, 4096)
    return Item(name, name, None, f"{name} (the whole file)")


def _on(model: str, case: Item) -> Item:
    """In a matrix each test has several results, which their names must tell apart."""
    if not model:
        return case
    return case._replace(nodeid=f"{case.nodeid} [{model}]", domain=f"{case.domain} [{model}]")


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
    def __init__(self, session: pytest.Session, console: Console) -> None:
        self.session = session
        self.config = session.config
        self.hook = session.config.hook
        self.console = console
        self.is_collected = self.is_concluded = False
        self.several_at_once = False
        self.has_failures = False
        self.incomplete = False
        self.split_cases = False
        self.bad_exit_code = 0
        self.entries: list[Entry] = []
        self._last_failed = LastFailed(session.config)
        self._coverage: Coverage | None = None
        # Only where the environment is of our making.
        self.missing: Missing | None = None
        self._artifacts: Artifacts | None = None
        self._seen: Counter[Hashable] = Counter()
        self._order: dict[str, int] = {}
        self._any_deselected = self._has_one_session = False
        self._notes: list[str] = []
        # By its text: the machine of each process that has printed it.
        self._summaries: dict[str, list[str]] = {}
        self._last_files: dict[str, str] = {}
        self._bad_exits: list[tuple[records.BadExit, str]] = []
        self._unlisted: set[int] = set()
        self.problems: list[str] = []
        self.health = Health()
        self._remarks: list[str] = []
        self._advice: list[str] = []

    def prepare(self, root: Path, here: Path, measures_coverage: bool) -> None:
        self._artifacts = Artifacts(here)
        self._coverage = Coverage(self.config, root) if measures_coverage else None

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
                    self.console.show(Notice(f"{found.model}: {line}" if found.model else line))
            # The local header has said the rest.
            elif line not in local and not line.startswith(("platform ", "plugins: ")):
                self.console.header(line)

    def collection(self, entries: Sequence[SuiteCollected]) -> None:
        session = self.session
        self.is_collected = True
        self.several_at_once = len(entries) > 1 or entries[0].is_parallel
        self._has_one_session = None in entries[0].listings
        if self.several_at_once:
            self.console.leave_out_file_names()
        try:
            for found in entries:
                self._warn(self._new(found.opening.warnings))
                self._collect_reports(found.opening.reports, found.model)
                for listing in found.listings.values():
                    if session.shouldfail:
                        raise session.Failed(session.shouldfail)
                    self._collect(listing, found.model)
            self._last_failed.collected(session.items, entries[0])
        finally:
            self.hook.pytest_collection_finish(session=session)
        session.testscollected = len(session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_collectionfinish(self) -> Generator[None, Any, Any]:
        said = yield
        # The machine's plugins have seen the real tests, and these only their stand-ins.
        return [self._notes] if self._has_one_session else said

    def _collect_reports(self, reports: Iterable[Report], model: str) -> None:
        for report, _ in self._new((report, model) for report in reports):
            outcome = outcome_of([report])
            self.has_failures |= report.outcome == "failed"
            self.health.note(model, outcome, [report])
            why = explanation([report], None, self.config.rootpath)
            entry = entry_for_test(report.nodeid, outcome, model=model, whole_file=True, **why)
            self.entries.append(entry)
            named = report._replace(nodeid=_on(model, Item(report.nodeid)).nodeid)
            built = rebuild.collect_report(named)
            if "import file mismatch" in str(built.longrepr):
                self._advice += self._new([_SAME_NAMES])
            self._fold_if_module_is_missing(built)
            self.hook.pytest_collectreport(report=built)

    def _fold_if_module_is_missing(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self.missing and report.failed and self.missing.is_repeat(str(report.longrepr)):
            self._unlisted.add(id(report))
        elif self.missing and report.skipped and isinstance(report.longrepr, tuple):
            self.missing.note(report.longrepr[2])

    def _collect(self, listing: Listing, model: str) -> None:
        session = self.session
        self._warn(self._new(listing.warnings))
        self._collect_reports(listing.reports, model)
        self._notes += self._new(listing.notes)
        items: list[Any] = [rebuild.make_item(session, _on(model, each)) for each in listing.items]
        for item in items:
            self._order.setdefault(item.nodeid, len(self._order))
        session.items.extend(items)
        # Only the number of the others is known, and only that is shown.
        stand_in = rebuild.make_item(session, Item("deselected"))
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
        elif not self.session.shouldfail:
            self._test(output)

    def _more_collected(self, more: MoreCollected) -> None:
        self.session.testscollected += more.tests + len(more.errors)
        for error in more.errors:
            reports = (error._replace(when="setup"), Report("teardown", "passed"))
            self._test(
                TestDone(_whole_file(error.nodeid), records.Result(0, 0, reports), more.origin)
            )

    def _test(self, done: TestDone) -> None:
        case, reports, machine = done.item, done.result.reports, done.origin
        if machine.slot and not self.several_at_once:  # The fleet has grown.
            self.several_at_once = True
            self.console.leave_out_file_names()
        self._last_files[machine.name] = case.nodeid
        properties: list[tuple[str, object]] = [
            ("machine", machine.name),
            ("gpu", machine.gpu or "none"),
        ]
        entry, model = entry_for_result(done, self.config.rootpath), machine.model
        case, outcome = _on(model, case), entry["outcome"]
        if model:
            properties.append(("model", model))
        if "flaky" in entry:
            properties.append(("flaky", _where_it_failed(entry["flaky"])))
            self._remarks.append(f"FLAKY {case.nodeid} - {properties[-1][1]}")
        elif "ran_alone" in entry:
            self._remarks.append(f"ALONE {case.nodeid} - ran out of memory on a shared GPU")
        self._log(case, _with_earlier_attempts(done) if done.earlier else reports, properties)
        self._warn(done.result.warnings)
        self.health.note(model, outcome, reports)
        self.has_failures |= outcome in ("failed", "error")
        self.split_cases |= outcome == "failed" and reports[-1].outcome == "failed"
        self.entries.append(entry)

    def _log(
        self, case: Item, reports: Iterable[Report], properties: list[tuple[str, object]]
    ) -> list[pytest.TestReport]:
        location = (case.path, case.line, case.domain)
        built = [rebuild.phase_report(case, report, properties) for report in reports]
        self.hook.pytest_runtest_logstart(nodeid=case.nodeid, location=location)
        for report in built:
            self._fold_if_module_is_missing(report)
            self.hook.pytest_runtest_logreport(report=report)
        self.hook.pytest_runtest_logfinish(nodeid=case.nodeid, location=location)
        return built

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
                    self._summaries.setdefault(record.text, []).append(machine.name)
                junit = self.config.stash.get(xml_key, None)
                for name, value in self._new(record.properties) if junit else ():
                    assert junit
                    junit.add_global_property(name, value)
            case records.BadExit():
                file = record.file or file_of(self._last_files.get(machine.name, "."))
                self._bad_exits.append((dataclasses.replace(record, file=file), machine.model))
            case records.GpuUsed():
                self.health.used_gpu.add(machine.model)
            case records.Covered() if self._coverage:
                self._coverage.add(record)
            case records.Artifact() if self._artifacts:
                try:
                    self._artifacts.write(machine.name, record)
                except (OSError, ValueError) as error:
                    for text in self._new([f"The artifact {record.path} was not saved: {error}"]):
                        self._own_warning(make_safe(text))

    def _own_warning(self, text: str) -> None:
        self._warn([Warned(text, "RemoteGpuWarning", "remote-gpu", 0, "", "runtest", "remote-gpu")])

    def conclude(self, not_run: Sequence[NotRun], details: str, stop: Stop | None) -> None:
        """Report what has no result as errors, and what went wrong outside any test."""
        self.is_concluded = True
        self.config.option.maxfail = 0  # The stop has a cause of its own.
        for bad_exit, model in self._bad_exits:
            self.bad_exit_code = self.bad_exit_code or bad_exit.code
            self._error(bad_exit.file, model, bad_exit.text)
        cause = stop.cause if stop else ""
        # Whoever interrupts a run knows why the rest is missing.
        interrupted = stop and stop.exit_code == pytest.ExitCode.INTERRUPTED
        self.incomplete = bool(not_run or cause or self.problems)
        for index, missing in enumerate(not_run):
            text = f"not run: {self.console.safe(missing.cause)}"
            report = self._error(missing.what, missing.model, text)
            if index >= (1 if interrupted else _MOST_SHOWN_NOT_RUN):
                self._unlisted.add(id(report))
        if self.incomplete:
            causes = Counter((one_line(n.cause, 1000), type(n.what), n.model) for n in not_run)
            for (text, kind, model), number in causes.most_common(10):
                what = count(number, "file" if kind is str else "test")
                self.problems.append(f"{what} did not run{model and f' on {model}'}: {text}")
            self.problems += filter(None, ["" if not_run else cause, details])
        # If `-k` has selected nothing, a module that skips as a whole is beside the point.
        selected = self.session.items or not self._any_deselected
        if selected and not stop and not self.config.option.collectonly:
            self.problems += self.health.problems()
            self.incomplete = bool(self.problems)
            self._advice += () if self.incomplete else self.health.warnings()
        if self._coverage and self.incomplete:
            self._coverage.withhold()
            self.problems.append("Coverage is not reported for an incomplete run.")
        elif self._coverage:
            self._coverage.hand_over()

    def _error(self, what: Item | str, model: str, text: str) -> pytest.TestReport:
        case = _whole_file(what) if isinstance(what, str) else what
        more: dict[str, Any] = {"cause": text, "message": text.partition("\n")[0], "model": model}
        self.entries.append(
            entry_for_test(case.nodeid, "error", whole_file=case is not what, **more)
        )
        case = _on(model, case)
        if case.nodeid not in self._order and isinstance(what, str):
            self.session.testscollected += 1
        failure = Report("setup", "failed", traceback=text + "\n", crash=(case.path, 0, text))
        return self._log(case, [failure, Report("teardown", "passed")], [])[0]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._last_failed.merge_models(self.entries)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        """Reruns, subtests and custom words, whose plugins may exist only on the machines."""
        status = report.__dict__.get("remote_status")
        if report.outcome == "rerun":  # type: ignore[comparison-overlap]
            category, letter, word = status or ("rerun", "R", "RERUN")
            return category, letter, (word, {"yellow": True})
        return status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        stats = terminalreporter.stats
        if self.several_at_once:
            for category, entries in stats.items():
                if category and category != "deselected":
                    entries.sort(key=lambda entry: self._order.get(entry.nodeid, -1))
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
            if self._remarks:
                terminalreporter.write_sep("=", "tests that ran again", yellow=True, bold=True)
                terminalreporter.write_line("\n".join(self._remarks))
            for text in self._advice:
                self.console.show(Notice(text, warning=True))
            if self.problems and self.is_concluded:
                terminalreporter.write_sep("=", "the remote run is incomplete", red=True, bold=True)
                for text in self.problems:
                    terminalreporter.write_line(self.console.safe(text))

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_show_remote_summaries(self, terminalreporter: Any) -> None:
        processes = sum(map(len, self._summaries.values()))
        for text, machines in self._summaries.items():
            # Each process has counted only its own tests.
            if processes > 1 or self.several_at_once or not self._has_one_session:
                who = "one process" if len(machines) == 1 else f"each of {len(machines)} processes"
                where = abbreviate(list(dict.fromkeys(machines)))
                terminalreporter.write_sep("-", f"from {who} on {where}")
            terminalreporter.write_line(text.strip("\n"))
        if self._artifacts and self._artifacts.written:
            files = count(len(self._artifacts.written), "artifact")
            terminalreporter.write_sep("-", f"{files} in {self._artifacts.folder}")
