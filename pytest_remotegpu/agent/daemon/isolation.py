"""`isolate=file`: finds the test files without importing them, and gives each its own process."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal

from ...protocol.commands import Collect
from ...protocol.events import EarlyStop, Ready, Status
from ...protocol.ids import NO_FILE, file_of
from ...protocol.runner import FileOrder
from .process import ForkServer
from .session import Session

if TYPE_CHECKING:
    from .shortcuts import Shortcuts
    from .supervisor import Supervisor
    from .worker import Worker

_INTERRUPTED, _INTERNAL_ERROR = 2, 3


class FileIsolation:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        # The absolute path of each file, by its name.
        self.paths: dict[str, str] = {}
        self.hooked: list[str] = []
        self.lf: Literal["", "only", "prune"] = ""
        # What the project's hooks make of a session in which no test runs.
        self.empty_code = 5
        self.shortcuts: Shortcuts | None = None
        if supervisor.job["shortcuts"]:
            from .shortcuts import Shortcuts

            self.shortcuts = Shortcuts(self)

    def open(self, worker: Worker, command: Collect) -> Session:
        if self.shortcuts:
            return self.shortcuts.open(worker, command)
        return self.start(worker, command, self.supervisor.server)

    def start(self, worker: Worker, command: Collect, server: ForkServer) -> Session:
        file = command["file"]
        path = self.path_of(file) if file and file != NO_FILE else None
        order = FileOrder(path=path, hooked=self.hooked, lf=self.lf)
        return Session(worker, server, worker.order(command, order), command["alone"], file or "")

    def keep_waiting(self, worker: Worker, session: Session) -> bool:
        return bool(self.shortcuts and self.shortcuts.keep_waiting(worker, session))

    def path_of(self, file: str) -> str:
        job = self.supervisor.job
        return self.paths.get(
            file, os.path.normpath(os.path.join(job["root"], job["rootdir"], file))
        )

    def _look_at(self, file: str | None) -> Session:
        command = Collect(do="collect", w=0, file=file, known=None, alone=0, only=True)
        session = self.open(self.supervisor.workers[0], command)
        session.close()
        return session

    def discover(self, ready: Ready) -> None:
        """Find the test files as pytest would, conftests and all, and add them to `ready`."""
        supervisor, session = self.supervisor, self._look_at(None)
        found = session.collected
        ready["status"] = session.status
        if "file" not in found or not found["waits"]:
            if not session.status:
                text = found["reports"][0]["traceback"] if found["reports"] else ""
                stop = EarlyStop(reason="internal", text=text, at_end=False)
                ready["status"] = Status(code=_INTERNAL_ERROR, implied=0, idle=False, stop=stop)
            return
        self.empty_code = session.status["code"] if session.status else 5
        self.paths, self.hooked = found["file"]["found"], found["file"]["hooked"]
        files = self._last_failed() if supervisor.job["lf"] else list(self.paths)
        supervisor.send_ahead(0, "files", files)
        supervisor.send_ahead(0, "reports", found["reports"])
        supervisor.send_ahead(0, "warnings", found["warnings"])
        ready["header"] += found["listing"]["header"]
        ready["skipped_files"] = len(self.paths) - len(files)

    def _last_failed(self) -> list[str]:
        """The files to collect. `--lf` runs everything unless a known failure is selected."""
        failed = set(map(file_of, self.supervisor.job["lastfailed"]))
        suspects = [
            file
            for file in self.paths
            if any(file == each or file.startswith(each + "/") for each in failed)
        ]
        has_failed = not failed
        for file in suspects:
            facts = self._look_at(file).collected.get("file")
            if facts and facts["has_failed"]:
                has_failed = True
                if facts["failed_at_top_level"]:
                    self.lf = "prune"
                    return suspects
        self.lf = "only" if has_failed else ""
        return list(self.paths)

    def status_of(self, session: Session) -> Status | None:
        """What one file's session says of the whole run."""
        status, found = session.status, session.collected
        if not status or session.has_run:
            return status
        if not found["waits"]:
            # One file's collection cannot speak for a suite that has not run.
            status["code"] = status["code"] or _INTERRUPTED
        elif status["idle"]:
            # No other process sees a module that skips itself, and a hook may object to that.
            is_usual = status["code"] in (0, status["implied"], self.empty_code)
            if is_usual or not found["reports"] or found["listing"]["count"]:
                return None
            status["idle"], status["stop"] = False, None
        return status
