"""The pytest plugin of a remote run: it stands in for collection and for running the tests."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

from ..core.matrix import Stop
from ..core.model import Notice
from ..core.outputs import NotRun, SuiteCollected
from ..core.sessions import EarlyEnd
from ..engine.loop import Controller
from ..engine.preflight import preflight
from ..engine.signals import Signals
from ..errors import USAGE, RemoteGpuError
from ..github.output import GitHubOutput
from ..job.arguments import Arguments, refuse_what_cannot_work, with_workers
from ..job.dry_run import dry_run_lines, opening_lines
from ..job.files import list_test_files
from ..job.job import Job, named_variables
from ..job.spec import Specs
from ..providers import load_provider
from ..settings import load_settings
from ..text import Masker, count, make_safe
from .closing import Closing
from .command import CommandReplay
from .coverage import silence_local_coverage
from .missing import Missing
from .replay import Replay
from .runreport import refusal_report, write_report
from .terminal import Console

_SHORT_BACKLOG = 300


class RemoteSession:
    def __init__(self, config: pytest.Config, arguments: Arguments) -> None:
        self.config = config
        self.arguments = arguments
        self.signals = Signals()
        self.controller: Controller | None = None
        self.mask = Masker(())
        self._refusal: Stop | None = None
        self._not_run: list[NotRun] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        config.option.pythonwarnings = []
        silence_local_coverage(config)
        report = config.option.remote_gpu_report or os.environ.get("REMOTE_GPU_REPORT")
        try:
            settings = load_settings(config.option, os.environ, config.rootpath)
            self.settings = with_workers(settings, self.arguments)
            report = None if self.settings.dry_run else self.settings.report
            refuse_what_cannot_work(config, self.arguments)
            return self._dry_run() if self.settings.dry_run else None
        except RemoteGpuError as error:
            refusal = refusal_report(error.exit_code, make_safe(self.mask(str(error))))
            # Or an earlier run's report would pass for this one's.
            with contextlib.suppress(OSError):
                if report:
                    write_report(refusal, config, report)
            if os.environ.get("GITHUB_ACTIONS"):
                GitHubOutput(print).finish(refusal, config.rootpath)
            if error.exit_code == USAGE:
                raise pytest.UsageError(self.mask(str(error))) from None
            print(f"ERROR: {self.mask(str(error))}", file=sys.stderr)
            return error.exit_code

    def _make_job(self) -> Job:
        config, settings = self.config, self.settings
        provider = load_provider(settings, config.pluginmanager.get_plugins())
        secrets = named_variables(settings.secret, "secret", provider.secrets)
        self.mask = Masker([*secrets.values(), *provider.masked])
        return Job(config, provider, self.arguments, secrets)

    def _dry_run(self) -> int:
        def say(line: str) -> None:
            print(make_safe(self.mask(line)), flush=True)

        self.config._do_configure()
        job = self._make_job()
        Specs(job, colour=False)  # It refuses what a real run would.
        if self.settings.debug:
            job.provider.debug = say
        for line in dry_run_lines(job):
            say(line)
        return 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.console = Console(self.config, lambda text: self.mask(text))
        self.replay = (CommandReplay if self.arguments.command else Replay)(session, self.console)
        self.config.pluginmanager.register(self.replay, "remotegpu-replay")
        self.closing = Closing(self.config, self.settings, self.console, self.replay)
        # Reports pile up here and are never garbage, so looking for it so often is wasted.
        self.config.add_cleanup(functools.partial(gc.set_threshold, *gc.get_threshold()))
        gc.set_threshold(50_000, 20, 100)
        self.signals.install()
        self.config.add_cleanup(self.signals.restore)
        # Whatever else goes wrong in pytest or a plugin, this still runs.
        self.config.add_cleanup(lambda: self._close(session))

    def _start(self) -> None:
        console = self.console
        job = self.closing.job = self._make_job()
        specs = Specs(job, console.has_colour)
        self.replay.prepare(job.layout.root, job.layout.here, job.policy.coverage)
        self.replay.health.expects_gpu = job.checks_gpu and not self.arguments.command
        console.quiet_about_machines = job.provider.in_place
        if not job.provider.in_place:
            self.replay.missing = Missing(job)
        for line in opening_lines(job):
            console.show(Notice(line))
        for line in job.notices:
            console.show(Notice(line, warning=True))
        if getattr(self.config.option, "newfirst", False):
            console.show(
                Notice(
                    "--nf has no effect: the machines do not know which files are new.",
                    warning=True,
                )
            )
        if self.settings.debug:
            console.verbose = True
            job.provider.debug = lambda line: console.show(Notice(line))
        budget = preflight(job.provider, console.show)
        controller = Controller(job, specs, budget, self.mask, console)
        self.signals.wake = controller.wake
        self.controller = self.closing.controller = controller

    def _pump(self, until: Callable[[], bool]) -> None:
        """Run the controller, and replay what it brings, for as long as needed."""
        assert self.controller
        controller = self.controller
        while not until():
            self._heed_signals()
            controller.step()
            self.console.update(controller.run, controller.provider.now())
            if self.replay.is_collected:
                self._replay_outputs()

    def _heed_signals(self) -> None:
        assert self.controller
        if self.signals.received:
            self.controller.interrupt(self.signals.received)
        elif self.console.broken:
            self.controller.interrupt("the loss of its terminal")

    def _replay_outputs(self) -> None:
        assert self.controller
        outputs = self.controller.run.outputs
        while outputs:
            # A worker may be waiting for orders. But taking in more must not outrun the replay.
            until = time.monotonic() + (0.005 if len(outputs) < _SHORT_BACKLOG else 0.2)
            with self.console.batch():
                while outputs and time.monotonic() < until:
                    self.replay.take(outputs.popleft())
            # A long backlog must neither delay a destroy nor let a lease run out.
            if outputs:
                self._heed_signals()
                self.controller.step(wait=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection")
    def pytest_wait_for_collection(self) -> Generator[None, Any, Any]:
        try:
            self._start()
        except RemoteGpuError as error:
            if error.exit_code == USAGE:
                self._refuse(str(error))
            self._refusal = Stop(self.mask(str(error)))
            return (yield)
        assert self.controller
        run = self.controller.run
        self._pump(lambda: run.is_collected)
        self.console.hide_fleet()
        self._raise_usage_error()
        for found in self._collected():
            self.replay.show_header(found)
        return (yield)

    def pytest_collection(self, session: pytest.Session) -> bool:
        if self.controller:
            self.replay.collection(self._collected())
        return True

    def _collected(self) -> list[SuiteCollected]:
        assert self.controller
        return [e.collected for e in self.controller.run.entries.values() if e.collected]

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        said = yield
        for lines in said:
            self.console.local_header.update([lines] if isinstance(lines, str) else lines)
        return said

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        errors = session.testsfailed
        if self.controller:
            run = self.controller.run
            self._pump(lambda: run.over)
            self._replay_outputs()
            self._raise_usage_error()
        stop = self._conclude()
        if isinstance(self.replay, CommandReplay) and not stop:
            self.closing.exit_code = self.replay.exit_code
        end = (stop and stop.by_pytest) or (None if stop and stop.cause else self._exit_call())
        if stop and stop.exit_code == pytest.ExitCode.INTERRUPTED:
            raise session.Interrupted(stop.cause.removeprefix("the run was interrupted "))
        if end and end.reason == "exit":
            pytest.exit(end.text, end.code)
        if end and end.reason == "interrupt":
            raise session.Interrupted(end.text)
        if end and end.reason == "fail":
            session.shouldfail = session.shouldfail or end.text
        elif errors and not self.config.option.continue_on_collection_errors:
            raise session.Interrupted(f"{count(errors, 'error')} during collection")
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        return True

    def _exit_call(self) -> EarlyEnd | None:
        """In a matrix, one model's `pytest.exit` must not decide for the others."""
        entries = list(self.controller.run.entries.values()) if self.controller else []
        ends = [entry.tally.sessions.exit(bool(entry.tally.suite.size)) for entry in entries]
        return ends[0] if ends and all(ends) else None

    def _stop_reason(self) -> Stop | None:
        return self.controller.run.stop_reason if self.controller else self._refusal

    def _raise_usage_error(self) -> None:
        stop = self._stop_reason()
        if stop and (end := stop.by_pytest) and end.reason == "usage":
            lines = [end.text.removeprefix("ERROR: ")]
            if missing := self.replay.missing:
                missing.is_repeat(end.text)
                lines += missing.advice()
                if "unrecognized arguments" in lines[0] or "required plugins" in lines[0]:
                    lines.append("If a pytest plugin is missing on the machines, add it to `with`.")
            if end.code != USAGE:
                self.console.plain("\n".join(lines))
                pytest.exit("pytest could not start on the machine", end.code)
            self._refuse("\n".join(lines))
        if stop and stop.exit_code == USAGE and not self.replay.is_collected:
            self._refuse(stop.cause)

    def _refuse(self, text: str) -> NoReturn:
        self.replay.problems.append(self.console.safe(text))
        raise pytest.UsageError(self.mask(text)) from None

    def _conclude(self) -> Stop | None:
        """Report, once, every test that should have a result and has none."""
        stop = self._stop_reason()
        if self._not_run is None:
            self._not_run = []
            details = stop.details if stop else ""
            if self.controller:
                self._not_run = self.controller.run.not_run()
                for entry in self.controller.run.entries.values():
                    self.replay.problems += entry.tally.problems
                details = details or self.controller.run.details
            elif stop:
                files = list_test_files(self.config, self.arguments) or ["."]
                self._not_run = [NotRun(name, stop.cause) for name in files]
            self.console.hide_fleet()
            self.replay.conclude(self._not_run, details, stop)
        return stop

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        # From here on a signal has nothing left to interrupt.
        self.signals.wake = self.signals.wake or (lambda: None)
        if self.controller:
            self.closing.send_destroys()
            if session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
                with contextlib.suppress(Exception):
                    self._conclude()
        try:
            return (yield)
        finally:
            self._close(session)

    def _close(self, session: pytest.Session) -> None:
        self.closing.finish(session, self._stop_reason())
        # pytest ends by collecting garbage ten times, to catch the leaks of tests. None ran here.
        gc.freeze()
