"""With `isolate=file` on a live link: two ways to save on starting processes.

A process gets heavy modules from a fork server that has imported them already. And one that has
collected its file waits until the file's turn comes, which saves collecting it again.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import resource
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.commands import Collect
from ..setup.resources import usable_memory
from .process import ForkServer
from .session import Session

if TYPE_CHECKING:
    from .isolation import FileIsolation
    from .worker import Worker

# Limits on the processes that wait, on one machine.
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


class Shortcuts:
    def __init__(self, isolation: FileIsolation) -> None:
        self.isolation = isolation
        self.supervisor = supervisor = isolation.supervisor
        self.preloads = bool(supervisor.job["preload"])
        # Files that change the environment before their imports, or leave some to their tests.
        self.not_preloaded: set[str] = set()
        # By worker and file.
        self.waiting: dict[tuple[int, str | None], Session] = {}
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most_waiting = min(_MOST_WAITING, abs(most_files) // 5)
        self.memory_left = _MEMORY_FOR_WAITING * usable_memory()
        self._plain: ForkServer | None = None
        self._lock = threading.Lock()
        supervisor.before_end.insert(0, self.close_all)

    def open(self, worker: Worker, command: Collect) -> Session:
        file = command["file"]
        if command["alone"]:
            self.close_all()
        if session := self.waiting.pop((worker.index, file), None):
            session.process.receive(0)
            if session.process.code is None:
                return session
            session.close()
        if self.preloads and file not in self.not_preloaded:
            session = self._start_preloaded(worker, command)
        else:
            session = None
        return session or self.isolation.start(worker, command, self._plain_server())

    def _plain_server(self) -> ForkServer:
        """One without preloaded modules, started when the first file needs it."""
        if not self.supervisor.job["preload"]:
            return self.supervisor.server
        with self._lock:
            self._plain = self._plain or self.supervisor.new_server([])
            return self._plain

    def _start_preloaded(self, worker: Worker, command: Collect) -> Session | None:
        file = command["file"]
        try:
            session = self.isolation.start(worker, command, self.supervisor.server)
        except RuntimeError:
            # The server ends if it finds that it cannot be forked.
            self.preloads = False
            return None
        if session.has_taken_preloaded():
            return session
        if file:
            self.not_preloaded.add(file)
        if self.supervisor.stopped or (session.collected["waits"] and command["only"]):
            return session
        with contextlib.suppress(RuntimeError):
            session.process.release()
        # What goes wrong without a file is the conftests' doing, and so would in every file.
        self.preloads &= bool(file)
        return None

    def keep_waiting(self, worker: Worker, session: Session) -> bool:
        """Whether this process stays, which it may if it is in no other's way."""
        found, file = session.collected, session.name
        facts = found.get("file")
        has_tests = found["listing"]["count"] > found["listing"]["deselected"]
        if not (facts and facts["quiet"] and found["waits"] and has_tests):
            return False
        # A conftest that sets things up may count on being the only one, as it is with one worker.
        folders = Path(self.isolation.path_of(file)).parents
        sets_up = facts["sets_up"] or any(map(_conftest_cleans_up, folders))
        if sets_up and len(self.supervisor.workers) == 1:
            return False
        if session.process.server is self.supervisor.server and file in self.not_preloaded:
            return False
        size = _own_bytes(session.process.pid)
        with self._lock:
            if size is None or size > self.memory_left or len(self.waiting) >= self.most_waiting:
                return False
            self.memory_left -= size
            self.waiting[worker.index, file] = session
        return True

    def close_all(self) -> None:
        while self.waiting:
            self.waiting.popitem()[1].close()
