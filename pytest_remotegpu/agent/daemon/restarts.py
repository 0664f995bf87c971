"""With `isolate=none` on a live link: makes the processes that follow a crash cheap.

A suite that kills one process tends to kill many, and each replacement would import torch again. So
after the first such death, processes are forked from a server that has preloaded the heavy modules.
Until then nothing is preloaded, and every import happens as in plain pytest.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

from ...protocol.commands import Collect
from .process import ForkServer
from .session import Session

if TYPE_CHECKING:
    from .supervisor import Supervisor
    from .worker import Worker


class Restarts:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._server: ForkServer | None = None
        self._is_usable = True
        self._lock = threading.Lock()
        supervisor.after_process.append(self._note_end)

    def _note_end(self, session: Session) -> None:
        supervisor = self.supervisor
        has_died = session.assigned is not None and not session.finished
        with self._lock:
            if (has_died or session.is_corrupted) and not (self._server or supervisor.stopped):
                self._server = supervisor.new_server(supervisor.job["preload_after_crash"])

    def open(self, worker: Worker, command: Collect) -> Session | None:
        """None if the process must start without preloading."""
        if not (self._server and self._is_usable):
            return None
        # The server ends if it finds that it cannot be forked.
        with contextlib.suppress(RuntimeError):
            order = worker.order(command, None)
            session = Session(worker, self._server, order, command["alone"], "")
            if session.has_taken_preloaded() or self.supervisor.stopped:
                return session
            session.process.release()
        self._is_usable = False
        return None
