"""A worker on a live link: it hands tests back, and saves on starting processes."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import signal
import threading
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.ids import digest, is_many_files, to_ranges
from ...protocol.journal import Record
from ..setup.resources import usable_memory
from .process import ALL_TAKEN, TestProcess
from .worker import EXIT_GRACE_S, Worker

if TYPE_CHECKING:
    from .dispatch import Dispatcher

# The processes that wait to run the file that they have collected, on one machine.
_MOST_WAITING = 180
_MEMORY_FOR_WAITING = 0.15


def _own_bytes(pid: int) -> int | None:
    """None if there is no telling, or if it holds a socket or a lock, which another might want."""
    folder = Path(f"/proc/{pid}")
    with contextlib.suppress(OSError, TypeError):
        targets = map(os.readlink, folder.glob("fd/*"))
        sockets = {target for target in targets if target.startswith("socket:")}
        has_lock = any("\nlock:" in path.read_text() for path in folder.glob("fdinfo/*"))
        # A child may hold either for it.
        has_child = any(path.read_text() for path in folder.glob("task/*/children"))
        if len(sockets) == 1 and not (has_lock or has_child):
            text = (folder / "smaps_rollup").read_text()
            return int(re.search(r"Private_Dirty: *(\d+)", text)[1]) << 10  # type: ignore[index]
    return None


@functools.cache
def _conftest_cleans_up(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return b"atexit" in (folder / "conftest.py").read_bytes()
    return False


class LiveWorker(Worker):
    boss: Dispatcher

    def __init__(self, boss: Dispatcher, index: int) -> None:
        super().__init__(boss, index)
        # They change the environment before their imports, or leave some to their tests.
        self.not_preloaded: set[str] = set()
        self.only_collecting = False
        self.found: Record | None = None
        self.waiting: dict[str, tuple[TestProcess, Record]] = {}
        workers = len(boss.machine.seats)
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_waiting = min(_MOST_WAITING, abs(most_files) // 5) // workers
        self.memory_for_waiting = _MEMORY_FOR_WAITING * usable_memory() / workers

    def start(self, file: str, files: list[str], lf: str) -> Record | None:
        self.close()
        if file in self.waiting and self.resume(file):
            return self.found
        self.found = None
        if self.boss.preloads and file not in self.not_preloaded:
            self.found = self.start_preloaded(file, files, lf)
        if not (self.found or self.boss.stopped):
            self.server = self.boss.plain_server()
            self.found = super().start(file, files, lf)
        return self.found

    def start_preloaded(self, file: str, files: list[str], lf: str) -> Record | None:
        self.server, found = self.boss.server, None
        # The server ends if it finds that it cannot be forked.
        with contextlib.suppress(RuntimeError):
            found = super().start(file, files, lf)
        process = self.process
        if found and process and os.path.exists(os.path.join(process.scratch, ALL_TAKEN)):
            return found
        if file:
            self.not_preloaded.add(file)
        if self.boss.stopped or (found and (self.only_collecting or not file)):
            return found
        if process:
            with contextlib.suppress(RuntimeError):
                process.release()
            self.process = None
        # What goes wrong without a file is the conftests' doing, and so would in every file.
        if not (process and file):
            self.boss.preloads = False
        return None

    def collect(self, file: str) -> None:
        self.only_collecting = True
        if not (self.open(file, None) and self.may_wait()):
            self.rest()
        elif self.process and self.found:
            self.waiting[file], self.process = (self.process, self.found), None
        self.only_collecting = False

    def may_wait(self) -> bool:
        """Whether this process can stay, to spare a second collection, without being in the way."""
        process, found = self.process, self.found
        if not (process and found and found.get("quiet")) or is_many_files(self.file):
            return False
        # A conftest that sets things up may count on being the only one, as it is with one worker.
        folders = Path(self.boss.path_of(self.file)).parents
        sets_up = found["sets_up"] or any(map(_conftest_cleans_up, folders))
        if sets_up and len(self.boss.workers) == 1:
            return False
        if self.server is self.boss.server and self.file in self.not_preloaded:
            return False
        size = _own_bytes(process.pid)
        if size is None or size > self.memory_for_waiting or len(self.waiting) >= self.most_waiting:
            return False
        self.memory_for_waiting -= size
        return True

    def resume(self, file: str) -> bool:
        self.process, self.found = self.waiting.pop(file)
        self.file, self.has_run, self.gpu_is_there = file, False, False
        self.process.receive(0.001)
        if self.process.code is None:
            return True
        self.close()
        return False

    def close_all(self) -> None:
        self.close()
        while self.waiting:
            self.file, (self.process, _) = self.waiting.popitem()
            self.has_run = False
            self.close()

    def confirm(self) -> None:
        """Tell again what the process that is still open has collected."""
        ids = self.ids[self.file]
        self.journal.append("collected", w=self.index, file=self.file, digest=digest(ids))

    def give_up(self, asked: list[int]) -> None:
        """Hand back those of `asked` that have not begun; a group goes whole or not at all."""

        def group(position: int) -> object:
            row = self.rows[position]
            return row[2].get("group", position) if len(row) > 2 else position

        with self.lock:
            waiting = set(self.queue if self.splittable else ())
            given = waiting.intersection(asked)
            if given:
                begun = {group(each) for each in asked if each not in waiting}
                given = {each for each in given if group(each) not in begun}
            self.queue = deque(each for each in self.queue if each not in given)
            self.journal.append("yielded", w=self.index, positions=to_ranges(sorted(given)))

    def interrupt(self) -> None:
        """End the running test as Ctrl-C would, so that its fixtures are torn down."""
        process = self.process
        if process and self.testing:
            process.signal(signal.SIGINT)
            timer = threading.Timer(EXIT_GRACE_S, process.signal, [signal.SIGKILL])
            timer.daemon = True
            timer.start()
