"""One run as the user sees it, from its opening lines to its exit code and its last line."""

from __future__ import annotations

import dataclasses
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from ...core.matrix import Stop
from ...core.model import Notice
from ...core.outputs import NotRun, Output
from ...core.sessions import combined_code
from ...core.verdict import INTERRUPTED, NO_TESTS, Outcome, exit_code
from ...engine.engine import Engine
from ...engine.events import Collected, Ended, Settled
from ...engine.preflight import preflight
from ...engine.signals import Signals
from ...errors import INCOMPLETE, USAGE, RemoteGpuError
from ...job.dry_run import opening_lines
from ...job.job import Job
from ...job.request import Request
from ...job.saved import describe_job, seal
from ...job.spec import profile_specs, run_spec
from ...results.model import Report, SavedJob
from ...results.tables import tables_of
from ...results.terminal import as_text
from ...settings import Settings
from ...state.durations import save_history
from ..console.debugger import Debugger
from ..console.terminal import Console
from . import bill
from .meter import Meter
from .record import RunRecord
from .returned_files import file_notices
from .runreport import machine_entry, report_text, write_report
from .startup import make_job
from .watcher import Feed, Watcher

_WAIT_FOR_DESTROYS_S = 4.0


class RemoteRun:
    """It handles signals from its creation. However the run goes, the caller must `close` it."""

    def __init__(self, settings: Settings, console: Console, record: RunRecord) -> None:
        self.settings, self.console, self.record = settings, console, record
        self.job: Job | None = None
        self.ended: Ended | None = None
        # Each gets the run report before it is written, or its text afterwards.
        self.amend_report: Callable[[Report], None] = lambda report: None
        self.keep_report: Callable[[str], None] = lambda text: None
        # The id of a detached run, whose folder is made first.
        self.detached_as: str | None = None
        self._here = Path.cwd()
        self._engine: Engine | None = None
        self._watcher: Watcher | None = None
        self._debugger: Debugger | None = None
        self._meter: Meter | None = None
        self._described: dict[str, Any] = {"settings": settings.for_report()}
        self._began = time.monotonic()
        self.signals = Signals()
        self.signals.install()

    def start(self, request: Request, plugins: Iterable[object] = ()) -> Collected:
        """Returns once the suite is collected, or the run has failed. Raises a usage error."""
        try:
            watcher = self._start(request, plugins)
        except RemoteGpuError as error:
            if error.exit_code == USAGE:
                raise
            stop = Stop(self.console.mask(str(error)))
            not_run = (NotRun(name, stop.cause) for name in request.files or ["."])
            self.ended = Ended(stop, tuple(not_run))
            return Collected((), stop)
        collected = watcher.until_collected()
        self.console.hide_fleet()
        return collected

    def _start(self, request: Request, plugins: Iterable[object]) -> Watcher:
        console = self.console
        self.job = job = make_job(request, self.settings, plugins, console.mask)
        # Now, since the user may go on editing while the tests run.
        self._described.update(describe_job(job))
        specs = profile_specs(job)
        if not request.arguments.command:
            checked = (each for each in job.plans if job.profiles[each.profile].check != "")
            self.record.hints.expect_gpu = set(checked)
            self.record.hints.see_all_gpus = {
                each
                for each in job.plans
                if job.profiles[each.profile].settings.gpus_per_worker == "all"
            }
        console.quiet_about_machines = job.source.in_place
        for line in opening_lines(job):
            console.show(Notice(line))
        for line in job.notices:
            console.show(Notice(line, warning=True))
        if self.settings.debug:
            console.verbose = True
            job.provider.debug = lambda line: console.show(Notice(line))
        budget = preflight(job.provider, console.show)
        try:
            engine = Engine(run_spec(job, specs, budget, console.mask), self.detached_as)
        except OSError as error:
            raise RemoteGpuError(f"the run could not be started: {error}") from None
        self.signals.on_signal = engine.interrupt
        engine.start()
        self._meter = Meter(engine, job, detached=bool(self.detached_as))
        self._engine, self._watcher = engine, Watcher(self._feed(engine), console)
        return self._watcher

    def _feed(self, engine: Engine) -> Feed:
        assert self.job
        self._debugger = Debugger(engine, self.console, self.job.provider)
        return self._debugger

    def follow(self, take: Callable[[Output], None] | None) -> Ended:
        """Returns once no more results can come. Without `take`, they are dropped."""
        if self._watcher:
            self.ended = self._watcher.until_ended(take)
        self.console.hide_fleet()
        return self.ended or Ended(None)

    def stop(self) -> None:
        """For a run that the caller leaves early. It changes nothing in one that is over."""
        # From here on a signal has nothing left to interrupt.
        self.signals.on_signal = self.signals.on_signal or (lambda name: None)
        if self._engine:
            self._engine.stop(Stop("the run ended with an error before it"))
            # What follows may be slow, and a kill may cut it short.
            self._engine.destroys_answered.wait(_WAIT_FOR_DESTROYS_S)

    def close(self) -> Settled | None:
        """Wait until the machines are gone. It may be called again."""
        self.stop()
        self.follow(None)
        return self._watcher.until_settled() if self._watcher else None

    def outcome(self, implied: int, has_new_failures: bool) -> Outcome:
        """`implied` is the exit code that the results and errors make."""
        ended = self.follow(None)
        stop = ended.stop
        has_own_code = stop and stop.cause and stop.exit_code != INCOMPLETE
        return Outcome(
            implied,
            stop.exit_code if stop and has_own_code else None,
            combined_code(ended.session_codes, implied),
            self.record.crash_code,
            self.record.is_incomplete,
            has_new_failures,
        )

    def finish(self, outcome: Outcome) -> int:
        """Wait until the machines are gone, write the run report, and return the exit code."""
        with_loose_ends = exit_code(dataclasses.replace(outcome, has_loose_ends=True))
        if self._engine and any(each.is_present for each in self._engine.progress.machines):
            # In case we are killed while waiting.
            self._write_report(self._report(with_loose_ends, None))
        settled, job, console = self.close(), self.job, self.console
        if settled and job and settled.survivors:
            console.alert(bill.survivors_alert(settled, job.provider))
        code = with_loose_ends if settled and settled.survivors else exit_code(outcome)
        # Time at a prompt would pass for the tests' own, and the next run would rent for it.
        if job and job.request.cache and not (self._debugger and self._debugger.was_used):
            entries = self.record.entries
            save_history(job.request.cache, job.provider.name, entries, self.whole_files())
        report = self._report(code, settled)
        if not self._write_report(report):
            code = report["exit_code"] = with_loose_ends
        if self._meter and settled:
            outcomes = (entry["outcome"] for entry in report["tests"])
            self._meter.finish(self._result(code, outcome), code, outcomes, settled.transfer_costs)
        if tables := tables_of(report):
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
            console.plain(f"\n{as_text(tables, width)}\n")
        if job and self.ended:
            layout = job.layout
            for notice in file_notices(
                self.ended, layout.root, layout.here, job.settings.sync_back
            ):
                console.show(notice, always=True)
        if not code and any(entry.get("known") for entry in report["tests"]):
            console.last_line("Every failure is in the baseline too, so the run passes.")
        if console.github:
            console.github.finish(report, self.record.rootdir)
        if settled and job and self.ended:
            if self.ended.is_out_of_money and self.record.is_incomplete:
                console.alert(bill.budget_alert(self.ended))
            seconds = time.monotonic() - self._began
            console.last_line(bill.last_line(settled, job.provider, job.layout.root, seconds))
        return code

    def _result(self, code: int, outcome: Outcome) -> str:
        """The run in one word, for `remotegpu runs`."""
        stop = self.ended and self.ended.stop
        if stop and stop.exit_code == INTERRUPTED:
            return "interrupted"
        if not code:
            return "collected" if self.job and self.job.policy.collect_only else "passed"
        if code == NO_TESTS and not self.record.has_failures:
            return "no tests"
        return "incomplete" if code == INCOMPLETE and not outcome.has_new_failures else "failed"

    def whole_files(self) -> frozenset[str]:
        """The files of which every test was selected and has run."""
        job, ended = self.job, self.ended
        if not (job and ended) or job.request.options.only_failed:
            return frozenset()
        return frozenset() if any("::" in arg for arg in job.layout.args) else ended.whole_files

    def _report(self, code: int, settled: Settled | None) -> Report:
        job, masked = self.job, self.console.masked
        progress = settled.progress if settled else self._engine and self._engine.progress
        described = dict(self._described)
        machines, costs = [], []
        if job:
            # A live link may have fallen back to the logs link since the start.
            if job.source.commit:
                described.update(commit=job.source.commit.sha, repo=job.source.commit.repo)
            described["link"] = "logs" if progress and not progress.live else "live"
        if job and progress:
            costs = bill.costs(progress, settled.transfer_costs if settled else {})
            machines = [
                machine_entry(machine, cost, progress.started, progress.now)
                for machine, cost in zip(progress.machines, costs, strict=True)
            ]
        described = masked(described)
        report: Report = {
            "exit_code": code,
            "cost_usd": round(sum(costs), 6),
            "priced": not job or job.provider.traits.priced,
            "duration_s": round(time.monotonic() - self._began, 3),
            "job": cast(SavedJob, {**described, "seal": seal(described)} if job else described),
            "problems": masked(self.record.problems),
            "stopped_early": bool(self.ended and self.ended.stop),
            "failed_otherwise": False,
            "tests": self.record.entries,
            "machines": masked(machines),
        }
        if self.ended and self.ended.stop and self.ended.stop.failed_step:
            report["failed_step"] = self.ended.stop.failed_step
        self.amend_report(report)
        return report

    def _write_report(self, report: Report) -> bool:
        text = report_text(report)
        try:
            self.keep_report(text)
            if self.settings.report:
                write_report(text, self._here, self.settings.report)
        except OSError as error:
            self.console.alert(f"The run report could not be written: {error}")
            return False
        return True
