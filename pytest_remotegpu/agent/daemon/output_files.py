"""Sends back what each process has written to the files that the user named for a plugin."""

from __future__ import annotations

import base64
import contextlib
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocol.events import MOST_WRITTEN_BYTES, Written
from ...protocol.journal import dump
from ...protocol.runner import OUTPUT_FILE

if TYPE_CHECKING:
    from .session import Session
    from .supervisor import Supervisor

_CHUNK = 1 << 18


class OutputSender:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        job = supervisor.job
        self.folder = Path(job["root"], job["cwd"])
        self.packed_room, self.room = job["output_limit"], MOST_WRITTEN_BYTES
        # When each file was last changed. It may have come with the project.
        self.stamps: dict[Path, int] = {}
        for name in job["output_files"]:
            if not name.startswith("--"):
                self.new_files(self.folder / name)
                with contextlib.suppress(OSError):
                    os.makedirs((self.folder / name).parent)

    def new_files(self, top: Path) -> list[Path]:
        now = {path: path.stat().st_mtime_ns for path in [top, *top.rglob("*")] if path.is_file()}
        new = [path for path in now if self.stamps.get(path) != now[path]]
        self.stamps.update(now)
        return new

    def send(self, session: Session) -> None:
        supervisor = self.supervisor
        for index, name in enumerate(supervisor.job["output_files"]):
            own = f"{session.order['scratch']}{OUTPUT_FILE}{index}"
            top = self.folder / (own if name.startswith("--") else name)
            paths, packed, size = self.new_files(top), "", 0
            if sum(path.stat().st_size for path in paths) < self.room:
                files = {str(path.relative_to(top)): path.read_bytes() for path in paths}
                header = dump({name: len(content) for name, content in files.items()})
                whole = b"".join([header, b"\n", *files.values()])
                packed, size = base64.b64encode(zlib.compress(whole)).decode(), len(whole)
            with supervisor.journal.changed:
                if len(packed) <= self.packed_room and size <= self.room:
                    self.packed_room -= len(packed)
                    self.room -= size
                    chunks = [packed[at : at + _CHUNK] for at in range(0, len(packed), _CHUNK)]
                    supervisor.send_ahead(session.worker, "chunks", chunks)
            supervisor.journal.append(
                Written(
                    t="written",
                    w=session.worker,
                    n=index,
                    idle=session.assigned is None,
                    crashed=not session.finished,
                )
            )
