"""The checks that are made from this side, on a machine whose link has just been closed."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..agent.boot.packets import MAX_PAYLOAD_BYTES, decode_packet, encode_packet
from ..core.fleet.machine import Machine
from ..errors import ProviderError, RemoteGpuError
from ..links.connection import Connection
from ..links.decoding import without_frames
from ..protocol.frames import LINES_PER_INTERVAL
from ..providers import Instance, Status
from ..providers.base import Provider, Route, Tunnel, retrying
from ..text import format_duration
from . import probes
from .checks import Check, Result

_LOGIN_S = 30.0
_GREETING = "remotegpu-selftest-is-in"
_LOG_READINGS = 4


@dataclass(frozen=True)
class Scope:
    """What to inspect."""

    # The run's private SSH key, and whether its link was a live one.
    key: Path | None
    is_live: bool
    # Whether the machine has written the ruler to its log.
    has_ruler: bool
    # In seconds from now: when it should end itself, and how much longer it may take. If the first
    # is None, we do not wait for that.
    ends_in: float | None
    grace: float


class Inspection:
    """It runs on threads of its own. A check that has not ended by `stop` leaves no result."""

    def __init__(self, provider: Provider, machine: Machine, scope: Scope) -> None:
        self._provider, self._machine, self._scope = provider, machine, scope
        self._began = time.monotonic()
        self._stopped = threading.Event()
        self._checks: list[Check] = []
        self.thread = _started(self._inspect)

    def stop(self) -> list[Check]:
        """Call this before the machine is destroyed, or it would seem to have ended itself."""
        self._stopped.set()
        return list(self._checks)

    def _inspect(self) -> None:
        try:
            instance = retrying(self._provider.settings.poll)(self._find)
        except RemoteGpuError as error:
            self._checks.append(Check.judged("listing", False, f"listing all machines: {error}"))
            return
        if instance is None or instance.label != self._machine.label:
            found = f"has it as {instance.label!r}" if instance else "lacks it"
            evidence = f"the list of all machines {found}, so `reap` could not find it"
            self._checks.append(Check.judged("listing", False, evidence))
        if instance is None:
            return
        work: list[Callable[[], Check]] = []
        if self._scope.is_live and self._provider.traits.billed:
            with contextlib.suppress(RemoteGpuError):
                ways = self._provider.connect(instance, f"print({_GREETING!r})", self._scope.key)
                work += (partial(_try_way, way, number) for number, way in enumerate(ways, 1))
        if self._scope.has_ruler:
            work.append(self._measure_log)
        if self._scope.ends_in is not None:
            work.append(partial(self._wait_for_its_end, self._scope.ends_in))
        for thread in [_started(partial(self._record, each)) for each in work]:
            thread.join()

    def _record(self, check: Callable[[], Check]) -> None:
        self._checks.append(check())

    def _find(self) -> Instance | None:
        """In the listing of all machines, as `reap` would."""
        listed = self._provider.instances()
        return next((each for each in listed if each.id == self._machine.id), None)

    def _read_log(self) -> str:
        assert self._machine.id
        return self._provider.read_log(self._machine.id)

    def _measure_log(self) -> Check:
        last = probes.ruler_line(probes.RULER_LINES + len(probes.LONG_LINES), 40)
        log, trouble = "", "the last line that the machine wrote is not in it"
        for _ in range(_LOG_READINGS):
            try:
                log = self._read_log()
            except RemoteGpuError as error:
                trouble = str(error)
            if last in log or self._stopped.wait(self._provider.settings.poll):
                break
        if last not in log:
            return Check.judged("log", False, f"the log cannot be read: {trouble}")
        ruler = (probes.ruler_line(n, probes.RULER_WIDTH) for n in range(probes.RULER_LINES))
        # A provider may put a timestamp before each line.
        lines = {line[line.find(probes.RULER_TAG) :] for line in log.splitlines()}
        whole = len(lines.intersection(ruler))
        long_lines = enumerate(probes.LONG_LINES, probes.RULER_LINES)
        widths = [width for n, width in long_lines if probes.ruler_line(n, width) in lines]
        evidence = (
            f"it kept {whole} of {probes.RULER_LINES} lines of {probes.RULER_WIDTH} characters, "
            f"and we need {LINES_PER_INTERVAL}"
        )
        if widths:
            evidence += f"; the longest line that stayed whole had {max(widths)}"
        return Check.judged("log", whole >= LINES_PER_INTERVAL, evidence)

    def _wait_for_its_end(self, ends_in: float) -> Check:
        name, trouble = "self-destruct", ""
        while (late := time.monotonic() - self._began - ends_in) < self._scope.grace:
            if self._stopped.wait(self._provider.settings.poll):
                break
            try:
                instance, trouble = self._find(), ""
            except ProviderError as error:
                trouble = str(error)
                continue
            if instance is None or instance.status is Status.REVOKED:
                waited = time.monotonic() - self._began
                what = "was stopped, and stays listed" if instance else "was gone"
                evidence = f"it {what} {format_duration(waited)} after we had stopped answering"
                # On the logs link we do not know when it began to count.
                if self._scope.is_live and waited < ends_in / 4:
                    return Check(name, Result.NOT_CHECKED, f"{evidence}, before its lease ran out")
                return Check.judged(name, True, evidence)
        if trouble:
            return Check(name, Result.NOT_CHECKED, f"it could not be watched: {trouble}")
        evidence = f"it was still there {format_duration(late)} after its lease had run out"
        with contextlib.suppress(RemoteGpuError):
            lines = without_frames(self._read_log())
            if said := [line for line in lines if "remotegpu: " in line]:
                evidence += f". Its log says: {said[-1]}"
        return Check.judged(name, False, evidence)


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _try_way(way: Route | Tunnel, number: int) -> Check:
    return _try_proxy(way) if isinstance(way, Tunnel) else _try_route(way, number)


def _try_route(route: Route, number: int) -> Check:
    began, output = time.monotonic(), b""
    connection = Connection(route)
    timer = threading.Timer(_LOGIN_S, connection.kill)
    timer.daemon = True
    timer.start()
    while _GREETING.encode() not in output and (data := connection.read()):
        output = output[-100:] + data
    timer.cancel()
    trouble, is_in = connection.finish(), _GREETING.encode() in output
    evidence = f"ran Python after {time.monotonic() - began:.1f}s" if is_in else trouble
    return Check.judged(f"route:{route.name or number}", is_in, evidence)


def _try_proxy(tunnel: Tunnel) -> Check:
    """Sends the largest request twice, then ever smaller ones. They name no real connection."""
    fields = {"do": "write", "token": tunnel.token, "connection": -1}
    size, trouble = MAX_PAYLOAD_BYTES, ""
    for size in (MAX_PAYLOAD_BYTES, *(MAX_PAYLOAD_BYTES >> n for n in range(7))):
        try:
            reply, _ = decode_packet(tunnel.transport(encode_packet(fields, os.urandom(size))))
        except (RemoteGpuError, ValueError) as error:
            trouble = str(error)
            continue
        if not reply.get("damaged"):
            break
        trouble = "it arrives damaged"
    else:
        return Check.judged("proxy", False, f"not even {size >> 10} kB get through: {trouble}")
    evidence = f"a request of {size >> 10} kB arrived whole"
    if size < MAX_PAYLOAD_BYTES:
        evidence += f", and no larger one ({trouble}). Runs work, with slower uploads"
    return Check.judged("proxy", size == MAX_PAYLOAD_BYTES, evidence)
