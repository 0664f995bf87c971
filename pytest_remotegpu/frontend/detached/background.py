"""The background process of a detached run: an ordinary run, which also writes a journal."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from ...accounts import account_options
from ...core.model import Notice
from ...core.verdict import Outcome
from ...engine.engine import Engine
from ...engine.events import Collected, Ended, EngineEvent, Progress
from ...errors import INCOMPLETE
from ...job.job import Job
from ...job.request import Request
from ...paths import write_whole
from ...settings import Settings
from ...state.detached import VERSION, RunFolder, Submission
from ...state.jsondata import versioned_text
from ..config.arguments import Launched
from ..console.terminal import PREFIX, Console
from ..outputs.coverage import coverage_summary
from ..outputs.junit import path_of
from ..run.record import RunRecord
from ..run.remote_run import RemoteRun
from ..run.watcher import Feed
from ..session import RemoteSession
from . import journal

_LOOK_EVERY_S = 0.2
# What `attach` repeats: options by their destination, flags likewise, and config keys.
_OPTIONS = {
    "verbose": "--verbosity=",
    "reportchars": "-r",
    "tbstyle": "--tb=",
    "showcapture": "--show-capture=",
    "durations": "--durations=",
    "durations_min": "--durations-min=",
    "maxfail": "--maxfail=",
    "junitprefix": "--junit-prefix=",
}
_FLAGS = {
    "continue_on_collection_errors": "--continue-on-collection-errors",
    "disable_warnings": "--disable-warnings",
}
_KEYS = (
    *("console_output_style", "junit_family", "junit_suite_name", "junit_logging"),
    *("junit_log_passing_tests", "junit_duration_report"),
)


def _display_args(config: pytest.Config) -> Iterator[str]:
    for name, option in _OPTIONS.items():
        if (value := config.getoption(name, None)) not in (None, ""):
            yield f"{option}{value}"
    yield from (flag for name, flag in _FLAGS.items() if config.getoption(name, False))
    for key in _KEYS:
        # Its plugin may be switched off.
        with contextlib.suppress(ValueError):
            yield f"--override-ini={key}={config.getini(key)}"


class BackgroundRun(RemoteRun):
    """It is its own watcher's `Feed`, and so sees each event on its way from the engine."""

    def __init__(
        self, settings: Settings, console: Console, record: RunRecord, plugin: Background
    ) -> None:
        super().__init__(settings, console, record)
        self._plugin, self._folder = plugin, plugin.folder
        self.detached_as = plugin.folder.id
        self._journal = journal.Writer(plugin.folder, console.masked)
        self._is_submitted = self._has_ended = False
        self._look_at = 0.0
        console.copy_line = lambda text, markup: self._journal.write(
            Notice(text.removeprefix(PREFIX), warning=any(markup.values()))
        )

    def start(self, request: Request, plugins: Iterable[object] = ()) -> Collected:
        # Whoever attaches may have a terminal.
        options = dataclasses.replace(request.options, colour=True, is_detached=True)
        return super().start(dataclasses.replace(request, options=options), plugins)

    def _feed(self, engine: Engine) -> Feed:
        self.console.copy_line = None
        self._source = engine
        return self

    @property
    def progress(self) -> Progress:
        return self._source.progress

    def interrupt(self, cause: str) -> None:
        self._source.interrupt(cause)

    def next_event(self, timeout: float) -> EngineEvent | None:
        if time.monotonic() > self._look_at and not self._has_ended:
            self._look_at = time.monotonic() + _LOOK_EVERY_S
            self._look_around()
        event = self._source.next_event(timeout)
        if isinstance(event, journal.Event) and not self._has_ended:
            self._journal.write(event)
            self._has_ended = isinstance(event, Ended)
        return event

    def _look_around(self) -> None:
        if self._folder.is_cancelled():
            self.interrupt("`remotegpu cancel`" if self._is_submitted else "a signal")
        if not self._is_submitted:
            self._source.check_packing()
        progress = self.progress
        # If this fails before the run is submitted, it stays in the foreground.
        with contextlib.suppress(OSError):
            text = self.console.mask(versioned_text(progress, VERSION))
            write_whole(self._folder.progress, text.encode())
            has_machine = any(each.id for each in progress.machines) and not progress.is_over
            # The user may edit the working tree as soon as the prompt is back.
            if self.job and has_machine and self._source.has_packed and not self._is_submitted:
                self._folder.submit(self._submission(self.job))
                self._is_submitted = True

    def _submission(self, job: Job) -> Submission:
        config, settings, provider = self._plugin.config, self.settings, job.provider
        junit = path_of(job.request.options.junit_path)
        report = Path(settings.report).expanduser().absolute() if settings.report else None
        for path in filter(None, (junit, report)):
            # An earlier run's would pass for this one's, and for good if this one is killed.
            if path.is_file() and not (settings.baseline and path.samefile(settings.baseline)):
                path.write_bytes(b"") if path.is_symlink() else path.unlink()
        account = account_options({**settings.for_report(), "provider": provider.name})
        return Submission(
            time.time(),
            job.layout.root,
            config.rootpath,
            tuple(job.request.files),
            tuple(map(self.console.mask, self._plugin.header)),
            tuple(_display_args(config)),
            junit,
            report,
            job.source.in_place,
            dict(self._report(INCOMPLETE, None)["job"]),
            tuple(account) if provider.traits.outlives_controller else None,
        )

    def finish(self, outcome: Outcome) -> int:
        summary, write = self._plugin.session.replay.summary, self._journal.write
        advice = (*(summary.missing.advice() if summary.missing else ()), *summary.advice)
        coverage = coverage_summary(self._plugin.config)
        write(journal.Reported(tuple(self.record.problems), advice, coverage))
        self.console.copy_line = lambda text, markup: write(journal.Line(text, markup))
        keep_in_cache = self.keep_report

        def keep_report(text: str) -> None:
            keep_in_cache(text)
            write_whole(self._folder.report, text.encode())

        self.keep_report = keep_report
        return super().finish(outcome)

    def close_journal(self, exit_code: int) -> None:
        self._journal.write(journal.Finished(exit_code))
        self._journal.close()


class Background:
    """A pytest plugin that makes the session's run a `BackgroundRun`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.header: list[str] = []
        self.run: BackgroundRun | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.option.remote_gpu_detach = False
        session = config.pluginmanager.get_plugin("remotegpu-session")
        assert isinstance(session, RemoteSession)
        self.config, self.session, session.make_run = config, session, self._make_run
        return (yield)

    def _make_run(self, settings: Settings, console: Console, record: RunRecord) -> RemoteRun:
        self.run = BackgroundRun(settings, console, record, self)
        return self.run

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        said = yield
        for lines in reversed(said):
            self.header += [lines] if isinstance(lines, str) else lines
        return said


def main() -> int:
    """Reads what `submit.py` has sent, and starts pytest as that process was started."""
    orders = json.load(sys.stdin)
    if orders["as_module"]:
        sys.path.insert(0, os.getcwd())
        sys.modules["__main__"].__spec__ = importlib.util.find_spec("pytest.__main__")
    launched = [Launched(**each) for each in orders["launched"]]
    if launched:
        Launched.hide_variables()
    plugin = Background(RunFolder(orders["run"]))
    with plugin.folder.lock():
        code = int(pytest.main(orders["args"], [*orders["plugins"], *launched, plugin]))
        # Only now, since a plugin may still fail the session after the run's last line.
        if plugin.run:
            plugin.run.close_journal(code)
    return code
