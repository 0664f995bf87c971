"""What `test-timeout` needs: telling a hung import from a slow one, and where a process hangs."""

from __future__ import annotations

import os
import re
import signal
import time

from .process import TestProcess, process_table, tail_of

# An import that keeps the CPU busy, as one that compiles does, gets so many times the limit.
_BUSY_ROUNDS = 20
# Clock ticks are hundredths of a second, so this is 2% of a core.
_BUSY_TICKS_PER_S = 2


def describe_hang(process: TestProcess, limit: float) -> tuple[str, str]:
    """What happened, and the stack. faulthandler writes that from a signal handler."""
    process.signal(signal.SIGXCPU)
    text = ""
    for _ in range(50):
        time.sleep(0.1)
        before, text = text, tail_of(os.path.join(process.scratch, "stack"))
        if text and text == before:
            break
    ours = r'  File ".*(/(_pytest|pluggy|remotegpu_agent)/|<string>|<frozen importlib).*\n'
    return f"hit the test-timeout of {limit:g} s", re.sub(ours, "", text)


class ImportWatch:
    """Times the collection of one file after another."""

    def __init__(self, process: TestProcess, limit: float) -> None:
        self.process = process
        self.limit = limit
        self.reset()

    def reset(self) -> None:
        self.rounds, self.since = 0, time.monotonic()
        # Read only once the file has proved slow, which few do.
        self.ticks: int | None = None

    def check(self) -> tuple[str, str] | None:
        """`describe_hang`, if the present file has had its time."""
        if self.ticks is None:
            self.ticks = self._ticks()
        if time.monotonic() < self.since + self.limit:
            return None
        before, self.ticks = self.ticks, self._ticks()
        self.rounds, self.since = self.rounds + 1, time.monotonic()
        is_busy = abs(self.ticks - before) > 1 + _BUSY_TICKS_PER_S * self.limit
        if is_busy and self.rounds < _BUSY_ROUNDS:
            return None
        return describe_hang(self.process, self.limit)

    def _ticks(self) -> int:
        """The CPU time of the process and of all that it has started."""
        own = (fields for _, fields in process_table() if int(fields[3]) == self.process.pid)
        return sum(int(ticks) for fields in own for ticks in fields[11:15])
