"""What `remotegpu exec` shows: the command's output on stdout, and our own lines on stderr."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import pytest

from ..core import records
from ..core.matrix import Stop
from ..core.model import Notice
from ..core.outputs import Delivered, NotRun, Output
from ..protocol.spec import EXIT_CODE
from .replay import Replay
from .terminal import Console


class CommandReplay(Replay):
    def __init__(self, session: pytest.Session, console: Console) -> None:
        super().__init__(session, console)
        console.verbose = True

    def take(self, output: Output) -> None:
        record = output.record if isinstance(output, Delivered) else None
        if isinstance(record, records.Output):
            model = output.origin.model
            lines = record.text.splitlines(True)
            try:
                sys.stdout.writelines(f"[{model}] {line}" if model else line for line in lines)
                sys.stdout.flush()
            except OSError:
                self.console.lose_terminal()
        elif isinstance(record, records.Note):
            self.console.show(Notice(record.text, warning=True))
        else:
            super().take(output)

    def conclude(self, not_run: Sequence[NotRun], details: str, stop: Stop | None) -> None:
        super().conclude(not_run, details, stop)
        for entry in self.entries:
            if entry["outcome"] != "passed":
                self.console.alert(f"{entry.get('model', '')} {entry['message']}".strip())
        if self.incomplete and details:
            self.console.plain(details)
        if self._artifacts and self._artifacts.written:
            self.console.show(Notice(f"artifacts are in {self._artifacts.folder}"))

    @property
    def exit_code(self) -> int | None:
        """The command's, or its highest on the models of a matrix. None if it never failed."""
        codes = (int(entry.get("numbers", {}).get(EXIT_CODE, 0)) for entry in self.entries)
        return min(max(codes, default=0), 255) or None
