"""A machine's side of the live link, with one worker whose tests only take time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from pytest_remotegpu.core import records
from pytest_remotegpu.core.records import Gpu, Listing, Record, Report
from pytest_remotegpu.protocol.ids import from_ranges
from pytest_remotegpu.protocol.items import Item

from .fleet_market import COLLECT_PER_CASE_S, CUDA_START_S, INSTALL_S, PROCESS_S, File

# The upload and the GPU check.
_PREPARE_S = 5.0
_FINISH_S = 0.5
# To spare the benchmark's CPU, results come later than they really do.
_BATCH_S = 5.0
_DIGEST = "0" * 16


class Agent:
    """Each of its processes collects the whole suite, as with the default `isolate`."""

    def __init__(
        self,
        suite: dict[str, File],
        clock: Callable[[], float],
        later: Callable[[float, Callable[[], None]], None],
        say: Callable[[list[Record]], None],
    ) -> None:
        self._suite, self._clock, self._later, self._say = suite, clock, later, say
        self._seconds = [seconds for file in suite.values() for seconds in file.tests]
        self._queue: deque[int] = deque()
        self._is_ready = self._is_last = self._is_cold = False
        # When the first test of the queue began; None while it waits to be told the next.
        self._since: float | None = None
        self._turn = 0
        say([records.Hello(), records.MachineInfo((Gpu("", 12288, 8.6),))])
        later(_PREPARE_S + INSTALL_S, lambda: say([records.Ready(), records.Phase("collecting")]))

    def obey(self, command: dict[str, Any]) -> None:
        said = self._results()
        if command["do"] == "finish":
            self._later(_FINISH_S, lambda: self._say([records.End()]))
        elif command["do"] == "collect":
            self._is_last, self._is_cold = False, True
            cases = sum(file.cases for file in self._suite.values())
            seconds = PROCESS_S + COLLECT_PER_CASE_S * cases
            self._later(seconds, lambda: self._collected(command["known"]))
        elif command["do"] == "run":
            self._queue += from_ranges(command["tests"])
            self._is_last = command["last"]
        elif self._is_ready:
            given = [self._queue.pop() for _ in range(len(self._queue) - 2)][::-1]
            self._is_last &= not given
            said.append(records.Released(0, tuple(given)))
        self._report(said)

    def _collected(self, known: str | None) -> None:
        listing, self._is_ready = None, True
        if known != _DIGEST:
            sizes = ((name, len(file.tests)) for name, file in self._suite.items())
            items = tuple(Item(f"{name}::test_{n}") for name, size in sizes for n in range(size))
            listing = Listing(items, len(items))
        self._report([records.Collected(0, None, _DIGEST, listing)])

    def _can_run(self) -> bool:
        return self._is_ready and len(self._queue) > (not self._is_last)

    def _length(self) -> float:
        return self._seconds[self._queue[0]] + CUDA_START_S * self._is_cold

    def _results(self) -> list[Record]:
        said: list[Record] = []
        while self._since is not None and self._since + self._length() <= self._clock() + 1e-6:
            seconds = self._length()
            reports = (Report("call", "passed", seconds),)
            said.append(records.Result(0, self._queue.popleft(), reports, cold=self._is_cold))
            self._is_cold = False
            self._since = self._since + seconds if self._can_run() else None
        return said

    def _report(self, said: list[Record]) -> None:
        self._turn += 1
        turn, now = self._turn, self._clock()

        def again() -> None:
            if turn == self._turn:
                self._report(self._results())

        if self._can_run():
            self._since = now if self._since is None else self._since
            # A batch ends early where the worker would run out of tests.
            end = self._since + self._length()
            for place in range(1, len(self._queue) - (not self._is_last)):
                if end >= now + _BATCH_S:
                    break
                end += self._seconds[self._queue[place]]
            self._later(end - now, again)
        elif self._is_ready and self._is_last:
            self._is_ready = False
            said.append(records.Ended(0))
        if said:
            self._say(said)
