"""Estimates how long a machine compiles. No tool reports that, so it is watched from outside."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import threading
import time
from collections.abc import Mapping

from ..daemon.process import descendants

_COMPILER = re.compile(r"(cc1|cc1plus|f951|lto1|clang.*|nvcc|cicc|ptxas.*|rustc)\n")
# Triton and others compile inside the test process, and write a file after each stage. A longer
# pause between two files is taken for other work.
_LONGEST_STAGE_S = 1.0


def _is_compiler(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return bool(_COMPILER.fullmatch(file.read()))
    return False


class CompileClock:
    def __init__(self, interval: float) -> None:
        self.began = time.time()
        # The times at which a compiler was seen running.
        self.busy: list[float] = []
        # When any tool wrote a file, in order. The compiling before it was for that file alone.
        self.writes: list[float] = []
        self.stopped = threading.Event()
        self._interval = interval
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.stopped.wait(self._interval):
            if any(map(_is_compiler, descendants({os.getpid()}))):
                self.busy.append(time.time())

    def _busy_between(self, start: float, end: float) -> float:
        return self._interval * (bisect.bisect(self.busy, end) - bisect.bisect(self.busy, start))

    def costs(self, written: Mapping[str, float]) -> dict[str, float]:
        """Given when each file was written, the seconds of compiling that led up to it."""
        costs, last = {}, self.began
        for name in sorted(written, key=written.__getitem__):
            now = max(last, written[name])
            if earlier := bisect.bisect_left(self.writes, now):
                last = max(last, self.writes[earlier - 1])
            costs[name] = max(min(now - last, _LONGEST_STAGE_S), self._busy_between(last, now))
            last = now
        return costs

    def total(self, written: Mapping[str, float]) -> float:
        last = max([self.began, *written.values()])
        return sum(self.costs(written).values()) + self._busy_between(last, time.time())
