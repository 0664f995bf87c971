"""Runs on the machine, around the agent: passes its output on through the task's progress file.

It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from typing import IO, Any

from ...agent.boot.watchdog import Watchdog, read, write
from .chunks import Chunks

_MOST_STARTS = 6
_LONGEST_PAUSE_S = 60
# The pause between chunks grows after this many, since each poll fetches all of them again.
_SLOWER_AFTER = 50


class Relay(Watchdog):
    def __init__(self, orders: dict[str, Any]) -> None:
        super().__init__(orders)
        self.path = self.environment.pop("NVCT_PROGRESS_FILE_PATH")
        self.results = self.environment.pop("NVCT_RESULTS_DIR")
        # With the default `poll`, a little more than the 5 s at which NVIDIA may read the file.
        self.pace = min(1.25 * orders["poll"], _LONGEST_PAUSE_S)
        self.chunks = Chunks()
        self.lock = threading.Lock()
        self.lines: list[str] = []
        self.number = self.starts = 0
        self.written_at = self.taken_at = float("-inf")

    def deadline(self, offset: float) -> float:
        """Postpones the agent's final countdown for as long as lines remain to be sent."""
        if self.chunks.waiting or self.chunks.repeats_left:
            return float(self.orders["paid_until"])
        return super().deadline(offset)

    def end(self) -> str:
        """Only 100 percent completes a task, whatever became of the tests."""
        self.leave(100, 0)
        return ""

    def leave(self, percent: int, code: int) -> None:
        with contextlib.suppress(OSError):
            if not self.take(True):
                self.number += 1  # NVIDIA fails a task whose percentage changes under one name.
            self.report(percent)
        os._exit(code)

    def tend(self) -> None:
        now = time.monotonic()
        if now >= self.written_at + self.pace:
            complete = read(self.home + "/lease").startswith("+")
            pause = min(self.pace * (self.number // _SLOWER_AFTER), _LONGEST_PAUSE_S)
            if complete or self.chunks.is_backed_up() or now >= self.taken_at + pause:
                self.take(complete)
            self.report(1)
        if not self.agent or self.agent.poll() is not None:
            self.start_agent()

    def take(self, complete: bool) -> bool:
        """Moves on to the next chunk, if there is one."""
        with self.lock:
            lines = self.chunks.take(complete)
        if lines:
            self.lines, self.taken_at = lines, time.monotonic()
            self.number += 1
        return bool(lines)

    def report(self, percent: int) -> None:
        """NVIDIA stores a result row for each new name. A repeated one is only a heartbeat."""
        name = f"j{self.number:06}"
        # It also uploads the folder of that name to the registry, which need not hold our output.
        folder = os.path.join(self.results, name)
        if not os.path.exists(folder):
            os.mkdir(folder)
            write(folder + "/chunk", name, 0o644)
        progress = {
            "percentComplete": percent,
            "name": name,
            "metadata": {"lines": "\n".join(self.lines)},
            "lastUpdatedAt": time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime()),
        }
        write(self.path, json.dumps(progress), 0o644)
        self.written_at = time.monotonic()

    def start_agent(self) -> None:
        self.starts += 1
        if self.starts > _MOST_STARTS:
            self.leave(1, 1)
        self.agent = subprocess.Popen(
            [sys.executable, "-I", "-c", self.orders["loader"]],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=self.follow, args=[self.agent.stdout], daemon=True).start()

    def follow(self, output: IO[bytes]) -> None:
        for line in output:
            with self.lock:
                self.chunks.add(line.decode(errors="replace"))
