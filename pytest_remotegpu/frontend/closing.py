"""The end of every run: machines confirmed gone, the exit code, the report and the last line."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import sys
import threading
import time
from collections import Counter
from typing import Any, cast

import pytest

from ..core.fleet.budget import likely_cost, worst_cost_of
from ..core.fleet.machine import State
from ..core.matrix import Stop
from ..core.model import Notice
from ..core.sessions import combined_code
from ..core.verdict import Outcome, exit_code
from ..engine.loop import Controller
from ..engine.reap import reap_command
from ..errors import INCOMPLETE, ProviderError
from ..job.job import Job
from ..job.saved import describe_job, seal
from ..protocol.ids import file_of
from ..results.model import Report, SavedJob
from ..results.tables import tables_of
from ..results.terminal import as_text
from ..settings import Settings
from ..state.durations import save_history
from ..state.hosts import remember_hosts
from ..text import count, dollars, format_duration
from .baseline import Regressions
from .junit import join_split_cases
from .replay import Replay
from .runreport import machine_entry, write_report
from .terminal import Console

_WAIT_FOR_DESTROYS_S = 4.0
_WAIT_FOR_CHARGES_S = 2.0
_STOPPED_BY_KNOWN = (
    "Known failures stopped the run before it could find new ones. "
    "With a baseline, leave out -x and --maxfail, or add --maxfail=0."
)


class Closing:
    def __init__(
        self, config: pytest.Config, settings: Settings, console: Console, replay: Replay
    ) -> None:
        self.config = config
        self.settings = settings
        self.console = console
        self.replay = replay
        self._job: Job | None = None
        self._described: dict[str, Any] = {"settings": settings.for_report()}
        self.controller: Controller | None = None
        # A code that pytest on a machine has ended with.
        self.exit_code: int | None = None
        self._began = time.monotonic()
        self._transfer: dict[str, float] = {}
        self._core_works = True
        self._finished = False
        self._stopped_early = self._failed_otherwise = False
        self._report = Report(tests=[])
        self._regressions = Regressions(config, replay)
        config.pluginmanager.register(self._regressions, "remotegpu-regressions")

    @property
    def job(self) -> Job | None:
        return self._job

    @job.setter
    def job(self, job: Job) -> None:
        self._job = job
        # Now, since the user may go on editing while the tests run.
        self._described.update(describe_job(job))
        if job.baseline:
            self._regressions.use(job.baseline)

    def send_destroys(self) -> None:
        """Before JUnit and the summary, which may be slow, and which a kill may cut short."""
        controller = self.controller
        assert controller
        deadline = time.monotonic() + _WAIT_FOR_DESTROYS_S
        try:
            controller.stop(Stop("the run ended with an error before it"))
            while not controller.run.fleet.inventory.teardown.all_answered:
                if time.monotonic() > deadline:
                    break
                controller.step()
        except Exception:
            self._core_works = False

    def _confirm_destroyed(self, controller: Controller) -> list[str]:
        """Returns the machines that may still be billing."""
        run, provider = controller.run, controller.provider
        told_at = time.monotonic()
        with contextlib.suppress(Exception):
            while self._core_works and not run.settled(provider.now()):
                controller.step()
                if time.monotonic() > told_at + 5 and run.survivors():
                    told_at += 20
                    names = ", ".join(machine.name for machine in run.survivors())
                    self.console.show(Notice(f"Making sure that these are gone: {names}", True))
            if self._core_works:
                return [m.id or f"(no id; label {m.label})" for m in run.survivors()]
        return controller.destroy_without_the_core()

    def finish(self, session: pytest.Session, stop: Stop | None) -> None:
        if self._finished:
            return
        self._finished = True
        controller, survivors = self.controller, []
        try:
            self.console.hide_fleet()
            self._stopped_early = bool(stop or session.shouldfail)
            self._failed_otherwise = self._regressions.failed_otherwise(session)
            outcome = self._outcome(int(session.exitstatus), stop)
            session.exitstatus = exit_code(outcome)
            with_loose_ends = exit_code(dataclasses.replace(outcome, has_loose_ends=True))
            if controller:
                self.send_destroys()
                if controller.run.survivors():
                    # In case we are killed while waiting.
                    self._write_report(with_loose_ends)
        finally:
            if controller:
                survivors = self._confirm_destroyed(controller)
                controller.close(all_gone=not survivors)
        if controller and controller.provider.rents:
            self._fetch_transfer_costs(controller)
        if survivors:
            self._name_survivors(survivors)
            session.exitstatus = with_loose_ends
        if self.replay.split_cases and getattr(self.config.option, "xmlpath", None):
            join_split_cases(self.config.option.xmlpath)
        self._save_history()
        if not self._write_report(int(session.exitstatus)):
            session.exitstatus = with_loose_ends
        self._show_tables(int(session.exitstatus))
        if self.console.github:
            self.console.github.finish(self._report, self.config.rootpath)
        self._last_line(bool(survivors))

    def _outcome(self, implied: int, stop: Stop | None) -> Outcome:
        replay, known = self.replay, self._regressions.all_failures_are_known()
        stop_code = stop.exit_code if stop and stop.cause and stop.exit_code != INCOMPLETE else None
        is_cut_short = self._stopped_early and not (
            stop and stop.by_pytest and stop.by_pytest.reason != "fail"
        )
        if known and is_cut_short and implied in (0, 1) and not replay.incomplete:
            replay.problems.append(_STOPPED_BY_KNOWN)
            self.console.alert(_STOPPED_BY_KNOWN)
            replay.incomplete = True
        entries = self.controller.run.entries.values() if self.controller else ()
        session_code = combined_code([entry.tally.sessions for entry in entries], implied)
        if session_code is not None and session_code != implied and not stop:
            self._failed_otherwise |= bool(session_code)
            self.console.alert(f"The project's pytest ended with exit code {session_code}.")
        return Outcome(
            implied,
            stop_code if self.exit_code is None else self.exit_code,
            session_code,
            replay.bad_exit_code,
            replay.incomplete,
            replay.has_failures and not known,
        )

    def _fetch_transfer_costs(self, controller: Controller) -> None:
        def fetch() -> None:
            with contextlib.suppress(ProviderError):
                self._transfer = controller.provider.transfer_costs(controller.started)

        if any(machine.id for machine in controller.run.fleet.machines):
            thread = threading.Thread(target=fetch, daemon=True)
            thread.start()
            thread.join(_WAIT_FOR_CHARGES_S)

    def _name_survivors(self, survivors: list[str]) -> None:
        assert self.controller
        inventory = self.controller.run.fleet.inventory
        reason = inventory.teardown.last_error or inventory.listing_error or "they are still listed"
        command = reap_command(self.controller.provider)
        text = (
            f"NOT CONFIRMED DESTROYED, and maybe still billing: {', '.join(survivors)} ({reason})."
        )
        self.console.alert(f"{text} Run: {command}")

    def _costs(self) -> list[float]:
        if not self.controller:
            return []
        now = self.controller.provider.now()
        machines = self.controller.run.fleet.machines
        # The provider's figure is for a machine's whole life, and so its first run's.
        transfer = (None if m.was_warm else self._transfer.get(m.id or "") for m in machines)
        return [likely_cost(m, now, usd) for m, usd in zip(machines, transfer, strict=True)]

    def _whole_files(self) -> set[str]:
        """The files of which every test was selected and has run."""
        if not (self.job and self.controller):
            return set()
        picked = getattr(self.config.option, "lf", False) or any(
            "::" in arg for arg in self.job.layout.args
        )
        whole, partial = set[str](), set[str]()
        for entry in self.controller.run.entries.values():
            for test in entry.tally.suite.tests:
                is_whole = test.done and not entry.tally.listings[test.scope].deselected
                (whole if is_whole and not picked else partial).add(file_of(test.item.nodeid))
        return whole - partial

    def _save_history(self) -> None:
        if self.controller:
            remember_hosts(self.controller.run.fleet.machines, self.controller.provider)
        if self.job and (cache := getattr(self.config, "cache", None)):
            save_history(cache, self.job.provider.name, self.replay.entries, self._whole_files())

    def _write_report(self, exit_code: int) -> bool:
        job, controller, costs = self.job, self.controller, self._costs()
        described = dict(self._described)
        if job:
            # A live link may have fallen back to the logs link since the start.
            if job.source.commit:
                described.update(commit=job.source.commit.sha, repo=job.source.commit.repo)
            described["link"] = "logs" if controller and not controller.run.live else "live"
        described = self.console.masked(described)
        machines = []
        if controller:
            name, now = controller.provider.name, controller.provider.now()
            pairs = zip(controller.run.fleet.machines, costs, strict=True)
            machines = [machine_entry(m, name, cost, controller.started, now) for m, cost in pairs]
        report: Report = {
            "exit_code": exit_code,
            "cost_usd": round(sum(costs), 6),
            "priced": not job or job.provider.priced,
            "duration_s": round(time.monotonic() - self._began, 3),
            "job": cast(SavedJob, {**described, "seal": seal(described)} if job else described),
            "problems": self.console.masked(self.replay.problems),
            "stopped_early": self._stopped_early,
            "failed_otherwise": self._failed_otherwise,
            "tests": self.replay.entries,
            "machines": self.console.masked(machines),
        }
        self._report = report
        if job:
            self._regressions.add_to(report, job, self._whole_files)
        try:
            write_report(report, self.config, self.settings.report)
        except OSError as error:
            self.console.alert(f"The run report could not be written: {error}")
            return False
        return True

    def _show_tables(self, exit_code: int) -> None:
        if tables := tables_of(self._report):
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
            self.console.plain(f"\n{as_text(tables, width)}\n")
        if exit_code == pytest.ExitCode.OK and self._regressions.all_failures_are_known():
            self.console.last_line("Every failure is in the baseline too, so the run passes.")

    def _last_line(self, any_survivor: bool) -> None:
        if not self.controller:
            return
        run, provider = self.controller.run, self.controller.provider
        if run.fleet.out_of_money and self.replay.incomplete:
            needed = run.cost_to_finish(provider.now())
            estimate = f"At this pace the whole run costs about {dollars(needed)}" if needed else ""
            text = estimate or "No test had finished, so the cost of the whole run is unknown"
            self.console.alert(f"The budget ran out. {text}; raise it with --remote-gpu-budget.")
        used = [machine for machine in run.fleet.machines if machine.id]
        gpus = Counter(machine.gpu for machine in used if machine.gpu)
        models = ", ".join(f"{number} x {gpu}" for gpu, number in gpus.items())
        parts = [
            f"{count(len(used), 'machine')} on {provider.name}"
            + (f" ({models})" if models else ""),
            format_duration(time.monotonic() - self._began),
            dollars(sum(self._costs())) if provider.priced else "cost unknown (set `rate`)",
        ]
        kept = [machine for machine in used if machine.state is State.KEPT]
        if any_survivor and provider.rents:
            parts.append("SOME NOT DESTROYED")
        if kept:
            seconds = max(machine.paid_until for machine in kept) - provider.now()
            most = sum(worst_cost_of(m.offer, seconds) - m.offer.transfer_usd for m in kept)
            parts.append(
                f"{len(kept)} kept for {format_duration(seconds)}, at most {dollars(most)} more "
                f"(`{reap_command(provider)} --kept` ends that)"
            )
        elif provider.rents and used and not any_survivor:
            parts.append(provider.when_released)
        self.console.last_line(", ".join(parts))
