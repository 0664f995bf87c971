"""Passes each record from a machine on to the part of the run that it concerns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ..protocol.events import Status, stops_the_run
from ..scheduling.suite import Unexpected
from ..text import one_line
from . import records
from .fleet import failures
from .fleet.fleet import Fleet
from .fleet.machine import Machine, Phase
from .matrix import MatrixEntry, Stop
from .model import Action, Debugging, MachineSpec, ShowLog, ShowProgress
from .outputs import Delivered, Output
from .sessions import EarlyEnd
from .shards.live import LiveShards, has
from .tally import origin_of


def _describe_gpus(machine: Machine) -> str:
    if not machine.gpus:
        return "no GPU"
    gpu = min(machine.gpus, key=lambda gpu: gpu.memory_mib)
    memory = f"{gpu.memory_mib / 1024:.0f} GB"
    return f"{len(machine.gpus)} x {gpu.name} ({memory}, capability {gpu.capability:g})"


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        actions: list[Action],
        outputs: deque[Output],
        wind_down: Callable[[Stop, float], None],
        give_up: Callable[[MatrixEntry, Stop, float], None],
    ) -> None:
        """`wind_down` stops the whole run, and `give_up` one entry of a matrix."""
        self._fleet, self._actions, self._outputs = fleet, actions, outputs
        self._wind_down, self._give_up = wind_down, give_up
        # The output of the latest set-up step that has failed.
        self.details = ""

    def take(
        self, entry: MatrixEntry, machine: Machine, record: records.Record, now: float
    ) -> None:
        """Raises `Unexpected` for a record that the machine should not have sent."""
        shards = entry.shards
        match record:
            case records.Result():
                shards.result(machine, record, now)
            case records.Hello():
                machine.enter(Phase.STARTING, now)
            case records.Phase(name):
                machine.enter(Phase(name), now)
                machine.last_line = ""
            case records.SetupProgress(text):
                machine.last_line = one_line(text.rpartition("\n")[2], 200)
                self._actions.append(ShowProgress(machine.name, text))
            case records.MachineInfo(gpus):
                machine.gpus = gpus
                machine.gpu = machine.gpu or (gpus[0].name if gpus else "")
                if not has(machine, machine.kind.needs):
                    self._fleet.lose(machine, f"it has only {_describe_gpus(machine)}", now, False)
            case records.SetupLog(step, text):
                self._actions.append(ShowLog(machine.name, step, text))
            case records.Failed():
                self._setup_failed(entry, machine, record, now)
            case records.Ready():
                machine.workers = record.workers
                entry.tally.note_files(machine, record)
                self._session_ended(entry, machine, 0, record.status, now)
                shards.ready(machine, record, now)
            case records.Collected():
                shards.collected(machine, record, now)
            case records.Released():
                shards.released(machine, record, now)
            case records.Ended():
                if record.collected:
                    shards.collected(machine, record.collected, now)
                shards.ended(machine, record, now)
                self._session_ended(entry, machine, record.worker, record.status, now)
            case records.Debugger(number, state, text):
                if not (shards.policy.debugger and isinstance(shards, LiveShards)):
                    raise Unexpected("a debugger, which this run does not have")
                # The time that a person takes says nothing of how long the suite is.
                shards.stop_growing()
                self._actions.append(Debugging(machine.number, number, state, text))
            case records.End():
                shards.end(machine, record, now)
            case _ if isinstance(record, records.Extra):
                self._outputs.append(Delivered(origin_of(machine), record))

    def _session_ended(
        self, entry: MatrixEntry, machine: Machine, worker: int, status: Status | None, now: float
    ) -> None:
        entry.tally.sessions.ended((machine, worker), status)
        if status and (stop := status["stop"]) and stops_the_run(status):
            end = EarlyEnd(stop["reason"], stop["text"], status["code"])
            if end.reason == "internal":
                cause = f"pytest had an internal error on {machine.name}"
                self._wind_down(Stop(cause, end.text, by_pytest=end, failed_step="pytest"), now)
            else:
                self._wind_down(Stop(by_pytest=end), now)

    def _setup_failed(
        self, entry: MatrixEntry, machine: Machine, record: records.Failed, now: float
    ) -> None:
        self.details = failures.details_of(record)
        if failures.lacks_kernels(machine, record):
            self._fleet.offers.lacks_kernels(machine.offer, entry.variant.profile)
        peers = (each for each in self._fleet.machines if each.kind.variant == entry.variant)
        cause = entry.failures.cause_to_stop(machine, record, peers)
        # A machine for some tests' markers may be unable to do what the others can.
        # And one that is only there for rechecks must not make the run incomplete.
        suite = entry.tally.suite
        has_all_results = bool(suite.size) and suite.finished == suite.size
        if cause and machine.kind == MachineSpec(entry.variant) and not has_all_results:
            self._give_up(entry, Stop(cause, self.details, failed_step=record.step), now)
        else:
            cause = f"{failures.what_failed(record)}: {failures.summary_of(record)}"
            self._fleet.lose(machine, cause, now)
