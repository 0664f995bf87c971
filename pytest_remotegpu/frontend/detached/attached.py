"""`remotegpu attach`: a pytest session that shows a detached run from its journal."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import pytest

from ...core.matrix import Stop
from ...core.model import Variant
from ...core.outputs import NotRun, Output, TestDone
from ...core.verdict import INTERRUPTED, Outcome, exit_code
from ...engine.events import Collected, Ended, EngineEvent, Progress, Settled
from ...errors import INCOMPLETE, USAGE, RemoteGpuError
from ...job.arguments import Arguments
from ...results.model import SavedJob
from ...settings import Settings, load_settings
from ...state.detached import VERSION, RunFolder, Submission
from ...state.jsondata import read_versioned
from ...state.spending import find_run
from .. import compat
from ..config.arguments import Launched
from ..console.terminal import Console
from ..run.record import RunRecord
from ..run.remote_run import RemoteRun
from ..run.runreport import write_report
from ..run.watcher import Watcher
from ..session import RemoteSession
from . import journal

_KILLED = Stop("the run's background process was killed, or could not record any more")
_NOTHING_TO_DRAW = Progress(0, 0, 0, 0, (), 0, 0, is_collected=True, is_over=True, live=True)
_POLL_S = 0.05


class Playback:
    """A `Feed` that reads a journal. Where that stops short, it ends the run as an engine would."""

    def __init__(self, folder: RunFolder, files: Sequence[str]) -> None:
        self._folder, self._files = folder, files
        self._entries = journal.read(folder)
        self.progress = _NOTHING_TO_DRAW
        self.has_left, self._leave_for = False, ""
        self._collected: Collected | None = None
        self._done: Counter[tuple[Variant, str]] = Counter()

    def interrupt(self, cause: str) -> None:
        self._leave_for = cause

    def _leave_if_asked(self) -> None:
        if self._leave_for:
            self.has_left = True
            raise pytest.Session.Interrupted(f"no longer attached, after {self._leave_for}")

    def next_event(self, timeout: float) -> EngineEvent | None:
        self._leave_if_asked()
        event = next(self._entries, _KILLED)
        if event is None:
            latest = read_versioned(self._folder.progress, Progress, VERSION)
            self.progress = latest or _NOTHING_TO_DRAW
            time.sleep(timeout)
            return None
        if not isinstance(event, journal.Event):
            event = (
                Ended(_KILLED, tuple(self._not_run()))
                if self._collected
                else Collected((), _KILLED)
            )
        if isinstance(event, Collected):
            self._collected = event
        elif isinstance(event, TestDone):
            self._done[event.origin.variant, event.item.nodeid] += 1
        return event

    def _not_run(self) -> Iterator[NotRun]:
        suites = self._collected.suites if self._collected else ()
        if not suites:
            yield from (NotRun(name, _KILLED.cause) for name in self._files or ["."])
        for suite in suites:
            for item in (item for listing in suite.listings.values() for item in listing.items):
                self._done[suite.variant, item.nodeid] -= 1
                if self._done[suite.variant, item.nodeid] < 0:
                    yield NotRun(item, _KILLED.cause, suite.variant)

    def rest(self) -> Iterator[journal.Entry]:
        for entry in self._entries:
            if entry:
                yield entry
            else:
                self._leave_if_asked()
                time.sleep(_POLL_S)


class AttachedRun(RemoteRun):
    """A signal ends this process, and nothing else."""

    def __init__(
        self, settings: Settings, console: Console, record: RunRecord, plugin: Attach
    ) -> None:
        super().__init__(settings, console, record)
        self._folder, self._submission = plugin.folder, plugin.submission
        self._playback = Playback(plugin.folder, plugin.submission.files)
        self._watcher = Watcher(self._playback, console)
        self.signals.on_signal = self._playback.interrupt
        console.quiet_about_machines = plugin.submission.in_place
        self.reported: journal.Reported | None = None
        self._is_reading = True

    @property
    def has_left(self) -> bool:
        return self._playback.has_left

    def until_collected(self) -> Collected:
        assert self._watcher
        collected = self._watcher.until_collected()
        self.console.hide_fleet()
        return collected

    def follow(self, take: Callable[[Output], None] | None) -> Ended:
        if self._is_reading and not self.ended:
            super().follow(take)
            # Until then the run may write the JUnit file that this session writes too.
            reports = (e for e in self._playback.rest() if isinstance(e, journal.Reported))
            self.reported = next(reports, None)
        return self.ended or Ended(None)

    def stop(self) -> None:
        self._is_reading = False
        self.console.hide_fleet()

    def close(self) -> Settled | None:
        return None

    def finish(self, outcome: Outcome) -> int:
        """Only the background process can say that the run has passed."""
        if not self.has_left:
            with contextlib.suppress(KeyboardInterrupt):
                return self._verdict(outcome)
        if self._folder.is_alive():
            name = self._folder.id
            self.console.last_line(
                f"Run {name} goes on. `remotegpu attach {name}` shows it again, and "
                f"`remotegpu cancel {name}` ends it."
            )
        return INTERRUPTED

    def _verdict(self, outcome: Outcome) -> int:
        for entry in self._playback.rest():
            if isinstance(entry, journal.Line):
                self.console.line(entry.text, **entry.markup)
            elif isinstance(entry, journal.Finished):
                return entry.exit_code if self._copy_report() else entry.exit_code or INCOMPLETE
        if outcome.implied == USAGE:
            return USAGE
        code = exit_code(dataclasses.replace(outcome, has_loose_ends=True))
        report = self._report(code, None)
        report["job"] = cast(SavedJob, self._submission.job)
        if spending := find_run(self._folder.id):
            cost = spending.cost(time.time())
            report["cost_usd"], report["priced"] = round(cost or 0, 6), cost is not None
            report["duration_s"] = spending.duration_s
        self._write_report(report)
        self.console.alert(killed_alert(self._folder, self._submission))
        return code

    def _copy_report(self) -> bool:
        try:
            if self.settings.report:
                text = self._folder.report.read_text("utf-8")
                write_report(text, Path.cwd(), self.settings.report)
        except OSError as error:
            self.console.alert(f"The run report could not be written: {error}")
            return False
        return True


def killed_alert(folder: RunFolder, submission: Submission) -> str:
    text = f"Run {folder.id} did not finish. What it has printed is in {folder.output}"
    spending = find_run(folder.id)
    if submission.account is None or (spending and not spending.is_billing(time.time())):
        return text
    cancel = f"remotegpu cancel {folder.id}"
    return (
        f"{text}\nIts machines end themselves when their lease is over; `{cancel}` ends them now."
    )


class AttachedSession(RemoteSession):
    run: AttachedRun

    def _start_run(self) -> Collected:
        return self.run.until_collected()

    def _keep_report(self, text: str) -> None:
        """pytest's cache has that of the project's latest run, which this need not be."""

    @pytest.hookimpl(wrapper=True, specname="pytest_runtestloop")
    def pytest_refuse_a_damaged_journal(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except RemoteGpuError as error:
            self._refuse(str(error))

    def _refuse(self, text: str) -> NoReturn:
        compat.drop_junit(self.config)
        super()._refuse(text)

    def pytest_keyboard_interrupt(self) -> None:
        # The results so far would pass for a whole run's.
        if self.run.has_left:
            compat.drop_junit(self.config)
            self.config.option.no_summary = True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if reported := self.run.reported:
            terminalreporter.write(reported.coverage)
            self.replay.summary.advice[:], self.record.problems[:] = (
                reported.advice,
                reported.problems,
            )


class Attach:
    """A pytest plugin that makes the session an `AttachedSession`."""

    def __init__(self, folder: RunFolder, submission: Submission, report: str | None) -> None:
        self.folder, self.submission, self._report = folder, submission, report

    def pytest_configure(self, config: pytest.Config) -> None:
        session = AttachedSession(config, Arguments([], [], []))
        session.settings = load_settings(Namespace(remote_gpu_report=self._report), {}, None)
        session.make_run = functools.partial(AttachedRun, plugin=self)
        config.pluginmanager.register(session, "remotegpu-session")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        yield
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.submission.started))
        return [[*self.submission.header, f"detached run: {self.folder.id}, started {started}"]]


def attach(
    folder: RunFolder, submission: Submission, args: Sequence[str], report: str | None
) -> int:
    """`args` are pytest's, and outrank the run's own. The project may have changed, or be gone."""
    rootdir = submission.rootdir if submission.rootdir.is_dir() else folder.path
    junit, own_report = (
        str(path) if path and path.parent.is_dir() else None
        for path in (submission.junit, submission.report)
    )
    shown = [*submission.display_args, *([f"--junitxml={junit}"] if junit else []), *args]
    bare = ["-c", os.devnull, f"--rootdir={rootdir}", "--noconftest", "-p", "no:cacheprovider"]
    Launched.hide_variables()
    return int(pytest.main([*bare, *shown], [Attach(folder, submission, report or own_report)]))
