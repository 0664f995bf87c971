"""The pytest plugin of a remote run: it stands in for collection and for running the tests."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

from ..core.matrix import Stop
from ..core.model import Notice
from ..core.verdict import Outcome
from ..engine.events import Collected, Ended
from ..errors import USAGE, RemoteGpuError
from ..job.arguments import Arguments, with_workers
from ..results.model import Report
from ..settings import Settings, load_settings
from ..text import Masker, count
from . import compat
from .config.arguments import in_editor, refuse_what_cannot_work
from .config.request import make_request
from .console.terminal import Console
from .detached.submit import submit
from .editors.discovery import Discovery
from .editors.local_plugins import LocalHooks, LocalPlugins
from .outputs.coverage import silence_local_coverage
from .reporting.baseline import Regressions
from .reporting.replay import Replay
from .run.record import RunRecord
from .run.remote_run import RemoteRun
from .run.startup import dry_run, make_job, report_refusal

# Where pytest's cache has the latest run report.
_REPORT_KEY = "remotegpu/report"
_NO_NEW_FIRST = "--nf has no effect: the machines do not know which files are new."
_STOPPED_BY_KNOWN = (
    "Known failures stopped the run before it could find new ones. "
    "With a baseline, leave out -x and --maxfail, or add --maxfail=0."
)


class RemoteSession:
    def __init__(self, config: pytest.Config, arguments: Arguments) -> None:
        self.config = config
        self.arguments = arguments
        self.mask = Masker()
        self.make_run: Callable[[Settings, Console, RunRecord], RemoteRun] = RemoteRun
        self._collected = Collected((), None)
        self._local: LocalPlugins | None = None
        # Set while a machine collects for an editor.
        self._discovery: Discovery | None = None
        self._is_closed = self._stopped_early = self._failed_otherwise = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        config.option.pythonwarnings = []
        silence_local_coverage(config)
        report = config.option.remote_gpu_report or os.environ.get("REMOTE_GPU_REPORT")
        try:
            settings = load_settings(config.option, os.environ, config.rootpath)
            self.settings = settings = with_workers(settings, self.arguments)
            report = None if settings.dry_run else settings.report
            refuse_what_cannot_work(config, self.arguments)
            local = LocalPlugins(config, settings)
            self.arguments = local.kept_here(self.arguments)
            self._local = local if local.are_loaded else None
            if not settings.dry_run:
                detaches = settings.detach and not (config.option.collectonly or in_editor())
                return submit(config, settings) if detaches else None
            compat.configure(config)
            request, plugins = make_request(config, self.arguments), self._plugins()
            dry_run(make_job(request, settings, plugins, self.mask), self.mask)
            return 0
        except RemoteGpuError as error:
            reason = self.mask(str(error))
            report_refusal(error.exit_code, reason, report, config.rootpath)
            if error.exit_code == USAGE:
                raise pytest.UsageError(reason) from None
            print(f"ERROR: {reason}", file=sys.stderr)
            return error.exit_code

    def _plugins(self) -> set[object]:
        return self.config.pluginmanager.get_plugins()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = self.config
        self.console = Console(self.mask, config.pluginmanager.get_plugin("terminalreporter"))
        self.record = RunRecord(config.rootpath, self.console.safe)
        self.replay = Replay(session, self.console, self.record)
        self.regressions = Regressions(config, self.record)
        # It would debug an internal error on this side, while the machines go on billing.
        config.pluginmanager.set_blocked("pdbinvoke")
        config.pluginmanager.register(self.replay, "remotegpu-replay")
        config.pluginmanager.register(self.replay.summary, "remotegpu-summary")
        config.pluginmanager.register(self.regressions, "remotegpu-regressions")
        if self._local:
            config.pluginmanager.register(LocalHooks(session, self._local), "remotegpu-local")
            self.replay.shows_reruns = self._local.take_reruns
        # Reports pile up here and are never garbage, so looking for it so often is wasted.
        config.add_cleanup(functools.partial(gc.set_threshold, *gc.get_threshold()))
        gc.set_threshold(50_000, 20, 100)
        self.run = self.make_run(self.settings, self.console, self.record)
        self.run.amend_report, self.run.keep_report = self._amend_report, self._keep_report
        config.add_cleanup(self.run.signals.restore)
        # Whatever else goes wrong in pytest or a plugin, this still runs.
        config.add_cleanup(lambda: self._close(session))

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, Any, Any]:
        said = yield
        for lines in said:
            self.console.local_header.update([lines] if isinstance(lines, str) else lines)
        return said

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection")
    def pytest_wait_for_collection(self) -> Generator[None, Any, Any]:
        if getattr(self.config.option, "newfirst", False):
            self.console.show(Notice(_NO_NEW_FIRST, warning=True))
        try:
            self._collected = collected = self._start_run()
        except RemoteGpuError as error:
            self._refuse(str(error))
        if job := self.run.job:
            self.replay.prepare(job)
            self.regressions.use(job.baseline)
        if collected.stop and collected.stop.exit_code == USAGE:
            self._refuse(collected.stop.cause)
        for suite in collected.suites:
            self.replay.show_header(suite)
        return (yield)

    def _start_run(self) -> Collected:
        request = make_request(self.config, self.arguments, self.console.has_colour)
        if self._is_discovery() and (cache := getattr(self.config, "cache", None)):
            discovery = Discovery(cache, request, self.settings)
            if last := discovery.last():
                self.console.show(last.notice(), always=True)
                self.run.ended = last.ended
                return last.collected
            self._discovery = discovery
        return self.run.start(request, self._plugins())

    def _is_discovery(self) -> bool:
        return bool(self._local and self._local.may_discover and self.config.option.collectonly)

    def pytest_collection(self) -> bool:
        suites, stop = self._collected.suites, self._collected.stop
        # "Not found" may be the consequence of an error in that file, which is then shown first.
        if not any(listing.reports for suite in suites for listing in suite.listings.values()):
            self._raise_usage_error(stop)
        if suites:
            self.replay.collection(suites)
        self._raise_usage_error(stop)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        errors = session.testsfailed
        ended = self.run.follow(self.replay.take)
        stop = ended.stop
        self._raise_usage_error(stop)
        self.replay.conclude(ended)
        if self._discovery and not (self.record.is_incomplete or self.record.crash_code):
            self._discovery.remember(self._collected, ended)
        end = (stop and stop.by_pytest) or (None if stop and stop.cause else ended.exit_call)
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

    def _raise_usage_error(self, stop: Stop | None) -> None:
        """If pytest on a machine has refused its arguments or its config."""
        if not (stop and (end := stop.by_pytest) and end.reason == "usage"):
            return
        lines = [end.text.removeprefix("ERROR: ")]
        if missing := self.replay.summary.missing:
            missing.is_repeat(end.text)
            lines += missing.advice()
            if "unrecognized arguments" in lines[0] or "required plugins" in lines[0]:
                lines.append("If a pytest plugin is missing on the machines, add it to `with`.")
        if end.code != USAGE:
            self.console.plain("\n".join(lines))
            pytest.exit("pytest could not start on the machine", end.code)
        self._refuse("\n".join(lines))

    def _refuse(self, text: str) -> NoReturn:
        self.record.problems.append(self.console.safe(text))
        raise pytest.UsageError(self.mask(text)) from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        self.run.stop()
        if session.exitstatus == pytest.ExitCode.INTERNAL_ERROR and not self.replay.is_concluded:
            # The plugin that has failed may well fail again.
            with contextlib.suppress(Exception):
                self.run.follow(self.replay.take if self.replay.is_collected else None)
            with contextlib.suppress(Exception):
                self.replay.conclude(self.run.follow(None))
        try:
            return (yield)
        finally:
            self._close(session)

    def _close(self, session: pytest.Session) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self.run.stop()
            self.replay.finish_junit()
            session.exitstatus = self.run.finish(self._outcome(session, self.run.follow(None)))
        finally:
            self.run.close()
        # pytest ends by collecting garbage ten times, to catch the leaks of tests. None ran here.
        gc.freeze()

    def _outcome(self, session: pytest.Session, ended: Ended) -> Outcome:
        implied, stop, record = int(session.exitstatus), ended.stop, self.record
        all_are_known = self.regressions.all_failures_are_known()
        self._stopped_early = bool(stop or session.shouldfail)
        self._failed_otherwise = self.regressions.failed_otherwise(session)
        by_own_choice = stop and stop.by_pytest and stop.by_pytest.reason != "fail"
        is_cut_short = self._stopped_early and not by_own_choice
        if all_are_known and is_cut_short and implied in (0, 1) and not record.is_incomplete:
            record.add_problem(_STOPPED_BY_KNOWN)
            self.console.alert(_STOPPED_BY_KNOWN)
        outcome = self.run.outcome(implied, record.has_failures and not all_are_known)
        if outcome.session_code not in (None, implied) and not stop:
            self._failed_otherwise |= bool(outcome.session_code)
            self.console.alert(f"The project's pytest ended with exit code {outcome.session_code}.")
        return outcome

    def _amend_report(self, report: Report) -> None:
        report["stopped_early"] = self._stopped_early
        report["failed_otherwise"] = self._failed_otherwise
        if self.run.job:
            self.regressions.add_to(report, self.run.job, self.run.whole_files())

    def _keep_report(self, text: str) -> None:
        # An editor discovers unasked, and must not displace the latest run's.
        if (cache := getattr(self.config, "cache", None)) and not self._is_discovery():
            compat.store_json(cache, _REPORT_KEY, text)
