"""One run of the engine with the probes as its suite, and all that was seen in it."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import cast

from ..core.fleet import budget
from ..core.fleet.machine import EndReason, Machine, Phase
from ..core.matrix import Stop
from ..core.model import Notice, Offer
from ..core.outputs import TestDone
from ..engine.engine import Engine
from ..engine.events import Ended, Settled
from ..errors import RemoteGpuError
from ..frontend.run.meter import Meter
from ..job.job import Job
from ..job.spec import Specs, profile_specs, run_spec
from ..providers import Provider
from ..settings import Settings
from ..text import format_duration
from .checks import Check, Result
from .inspection import Inspection, Scope
from .witness import Witness

# For reading the log and trying the routes, where we do not wait for the machine's end.
_INSPECTION_S = 60.0


def short_lease(settings: Settings) -> float:
    """We pay for waiting until it runs out, but it must outlast the other checks."""
    return min(max(15.0, 8 * settings.poll), 60.0)


def _grace(settings: Settings) -> float:
    """How long a machine may take to end itself. On RunPod it tries for three rounds."""
    return min(max(10.0, 12 * settings.poll), 90.0)


class Trial:
    def __init__(self, job: Job, probes: Sequence[str], say: Callable[[str], None]) -> None:
        """Without probes, the machine is destroyed as soon as it is listed."""
        self.job, self.probes, self._say = job, probes, say
        (self.profile,) = job.profiles.values()
        self.link = job.settings.link
        # It checks all that does not depend on the link too.
        self.is_thorough = "contents" in probes
        self.witness = Witness(job.provider, self._inspect_before_destroy)
        # By probe.
        self.results: dict[str, TestDone] = {}
        self.ended = Ended(None)
        self.settled: Settled | None = None
        # None unless a machine has finished its probes, and was inspected.
        self.inspected: list[Check] | None = None
        # The error of a second request to destroy its machines.
        self.repeated_destroy = ""
        self._engine: Engine | None = None
        self._interrupted_by: str | None = None
        self._inspecting = threading.Lock()
        self._news: list[str] = []

    @property
    def machines(self) -> Sequence[Machine]:
        return self._engine.progress.machines if self._engine else ()

    @property
    def reserved(self) -> float:
        """The most that its machines can have cost."""
        return budget.reserved(self.machines, self.job.provider.now())

    @property
    def ended_itself(self) -> bool:
        """Then our request to destroy it proves nothing."""
        results = (each.result for each in self.inspected or () if each.name == "self-destruct")
        return Result.PASS in results

    def interrupt(self, cause: str) -> None:
        """For a signal handler, so it takes no lock."""
        self._interrupted_by = cause
        if self._engine:
            self._engine.interrupt(cause)

    def run(
        self, specs: Specs, offers: list[Offer], dollars: float, mask: Callable[[str], str]
    ) -> None:
        """Returns once its machines are gone, or are known to have survived."""
        profile = dataclasses.replace(
            profile_specs(self.job)[self.profile.name],
            job_specs=specs,
            offers=lambda _: offers,
            launch=self.witness.launch,
        )
        spec = run_spec(self.job, {self.profile.name: profile}, dollars, mask)
        limits = dataclasses.replace(spec.limits, hedges=False, destroy_delay=self._longest_hold())
        if self.job.provider.traits.billed:
            # The `lease` setting itself stays, as it is also the time for the first login.
            limits = dataclasses.replace(limits, lease=short_lease(self.job.settings))
        spec = dataclasses.replace(spec, provider=cast(Provider, self.witness), limits=limits)
        self._engine = engine = Engine(spec)
        if self._interrupted_by:
            engine.interrupt(self._interrupted_by)
        engine.start()
        meter = Meter(engine, self.job, detached=False)
        try:
            self._follow(engine, self._say)
        finally:
            # After an error here, such as a closed terminal, the machine must still be destroyed.
            self._interrupted_by = self._interrupted_by or (None if self.settled else "an error")
            engine.stop(Stop("the selftest ended with an error"))
            self._follow(engine, lambda line: None)
            meter.finish("selftest", None, (), {})
        with self._inspecting:
            # The lock is for the case that the engine saw the machine go before the inspection did.
            self._repeat_destroy()

    def _repeat_destroy(self) -> None:
        try:
            self.job.provider.destroy([machine.id for machine in self.machines if machine.id])
        except RemoteGpuError as error:
            self.repeated_destroy = str(error)

    def _follow(self, engine: Engine, say: Callable[[str], None]) -> None:
        phases: dict[int, Phase] = {}
        while not self.settled:
            match event := engine.next_event(0.1):
                case TestDone(item):
                    self.results[item.nodeid.rpartition("::test_")[2]] = event
                case Ended():
                    self.ended = event
                case Settled():
                    self.settled = event
                # The warning that the budget does not last for `timeout` is expected.
                case Notice(text) if not text.startswith("The budget of"):
                    say(text)
            for machine in engine.progress.machines:
                if machine.is_wanted and phases.get(machine.number) is not machine.phase:
                    phases[machine.number] = machine.phase
                    say(f"{machine.name} on {self.link}: {machine.phase.value}")
            if self.witness.statuses and not self.probes:
                engine.stop(Stop("the machine is listed"))
            while self._news:
                say(self._news.pop(0))

    # The rest runs on the thread that is about to destroy a machine.

    def _ends_in(self) -> float | None:
        """The seconds from the link's end until the machine's, if we are to wait for that."""
        settings, traits = self.job.settings, self.job.provider.traits
        if not (self.is_thorough and traits.billed):
            return None
        # On the logs link the lease starts once every frame has been shown twice more.
        turns = 3 * traits.log_interval(1, settings.poll) if self.link == "logs" else 0
        return short_lease(settings) + turns

    def _longest_hold(self) -> float:
        if not self.probes:
            return 0.0
        return (self._ends_in() or 0) + _grace(self.job.settings) + _INSPECTION_S

    def _finished_machine(self, ids: Sequence[str]) -> Machine | None:
        # The engine publishes a machine's end a moment after it has sent the request.
        for _ in range(40):
            named = [machine for machine in self.machines if machine.id in ids]
            if self._interrupted_by or (named and all(machine.end for machine in named)):
                break
            time.sleep(0.05)
        return next((each for each in named if each.end_reason is EndReason.FINISHED), None)

    def _affordable_until(self, machine: Machine) -> float:
        """A machine that fails to end itself bills past its lease, which the budget must cover."""
        assert self._engine
        others = [each for each in self.machines if each.number != machine.number]
        dollars = self._engine.progress.budget - budget.reserved(others, self.job.provider.now())
        return machine.created_at + budget.seconds_for([machine.offer], dollars)

    def _inspect_before_destroy(self, ids: Sequence[str]) -> None:
        provider, machine = self.job.provider, self._finished_machine(ids)
        if not (machine and provider.traits.outlives_controller):
            return
        with self._inspecting:
            if self.inspected is not None or self._interrupted_by:
                return
            ends_in = self._ends_in()
            if ends_in:
                wait = format_duration(ends_in)
                self._news.append(f"{machine.name} is left alone, and should end itself in {wait}")
            scope = Scope(
                self.witness.key,
                self.link != "logs",
                "log" in self.probes,
                ends_in,
                _grace(provider.settings),
            )
            until = min(provider.now() + self._longest_hold(), self._affordable_until(machine))
            inspection = Inspection(provider, machine, scope)
            while (
                inspection.thread.is_alive() and provider.now() < until and not self._interrupted_by
            ):
                inspection.thread.join(0.05)
            self.inspected = inspection.stop()
