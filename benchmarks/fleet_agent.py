"""A machine's side of the live link, with one worker whose tests only take time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from pytest_remotegpu.core import records
from pytest_remotegpu.core.records import Gpu, Item, Listing, Record, Report
from pytest_remotegpu.protocol.ids import from_ranges

from .fleet_market import CUDA_START_S, INSTALL_S, File

# The upload, the GPU check and the search for test files.
_PREPARE_S = 5.0
_FINISH_S = 0.5
# To spare the benchmark's CPU, results come later than they really do.
_BATCH_S = 5.0


class Agent:
    def __init__(
        self,
        suite: dict[str, File],
        clock: Callable[[], float],
        later: Callable[[float, Callable[[], None]], None],
        say: Callable[[list[Record]], None],
    ) -> None:
        self._suite, self._clock, self._later, self._say = suite, clock, later, say
        self._open = ""
        # The position, the end and the result of each test that is still to be reported.
        self._queue: deque[tuple[int, float, records.Result]] = deque()
        self._turn = 0
        say([records.Hello(), records.MachineInfo((Gpu("", 12288, 8.6),))])
        later(_PREPARE_S + INSTALL_S, lambda: say([records.Discovered(tuple(suite))]))

    def obey(self, message: dict[str, Any]) -> None:
        if message["do"] == "finish":
            self._later(_FINISH_S, lambda: self._say([records.End()]))
        elif message["do"] == "yield":
            said = self._results()
            given = set(from_ranges(message["positions"]))
            given &= {position for position, _, _ in list(self._queue)[2:]}
            self._queue = deque(each for each in self._queue if each[0] not in given)
            self._report([*said, records.Yielded(0, tuple(given))], bool(said or self._queue))
        else:
            is_open = message["do"] == "run" and self._open == message["file"]
            seconds = 0.0 if is_open else self._suite[message["file"]].collect_s
            self._later(seconds, lambda: self._collected(message))

    def _collected(self, message: dict[str, Any]) -> None:
        name, listing = message["file"], None
        file, positions = self._suite[name], range(len(self._suite[name].tests))
        if message["do"] == "collect":
            listing = Listing(tuple(Item(f"{name}::test_{n}") for n in positions), len(positions))
        collected = records.Collected(0, name, name, listing, file.collect_s)
        self._open = name if message["do"] == "open" else ""
        if message["do"] != "run":
            self._say([collected, records.Idle(0)])
            return
        end = self._clock()
        for position in from_ranges(message.get("positions", [[0, len(positions)]])):
            cold = not self._queue
            seconds = file.tests[position] + CUDA_START_S * cold
            end += seconds
            result = records.Result(0, position, (Report("call", "passed", seconds),), cold=cold)
            self._queue.append((position, end, result))
        self._report([collected, records.Started(0)])

    def _results(self) -> list[Record]:
        said: list[Record] = []
        while self._queue and self._queue[0][1] <= self._clock() + 1e-6:
            said.append(self._queue.popleft()[2])
        return said

    def _report(self, said: list[Record], was_running: bool = True) -> None:
        self._turn += 1
        turn, now = self._turn, self._clock()

        def again() -> None:
            if turn == self._turn:
                self._report(self._results())

        if self._queue:
            due = min(max(self._queue[0][1], now + _BATCH_S), self._queue[-1][1])
            self._later(due - now, again)
        elif was_running:
            said.append(records.Idle(0))
        self._say(said)
