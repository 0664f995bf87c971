"""A worker whose processes start with heavy modules loaded, for the files that this suits."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, ClassVar

from .journal import Record
from .preload import ALL_TAKEN
from .process import ForkServer
from .worker import Worker

if TYPE_CHECKING:
    from .supervisor import Supervisor


class PreloadedWorker(Worker):
    # They change the environment before their imports, or leave some for their tests to make.
    plain_files: ClassVar[set[str]] = set()

    def __init__(self, boss: Supervisor, index: int, environment: dict[str, str]) -> None:
        super().__init__(boss, index, environment)
        self.environment = environment
        self.preloaded: ForkServer | None = self.server
        self.plain: ForkServer | None = None
        self.only_collecting = False

    def start(self, file: str, files: list[str], lf: str) -> Record | None:
        self.close()
        if self.preloaded and file not in self.plain_files:
            self.server, found = self.preloaded, None
            # The server ends if it finds that it cannot be forked.
            with contextlib.suppress(RuntimeError):
                found = super().start(file, files, lf)
            process = self.process
            if found and process and os.path.exists(os.path.join(process.scratch, ALL_TAKEN)):
                return found
            if file:
                self.plain_files.add(file)
            if self.boss.stopped or (found and (self.only_collecting or not file)):
                return found
            if process:
                with contextlib.suppress(RuntimeError):
                    process.release()
                self.process = None
            # What goes wrong without a file is the conftests' doing, and so would in every file.
            if not (process and file):
                self.preloaded.close()
                self.preloaded = None
        job = {**self.boss.job, "preload": None}
        self.server = self.plain = self.plain or ForkServer(
            job, self.boss.machine.python, self.environment
        )
        return super().start(file, files, lf)

    def collect(self, file: str) -> None:
        self.only_collecting = True
        super().collect(file)
        self.only_collecting = False

    def end_servers(self) -> None:
        for server in filter(None, (self.preloaded, self.plain)):
            server.close()
