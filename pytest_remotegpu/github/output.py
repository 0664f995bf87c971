"""The job summary, annotations and log groups of a run."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from pathlib import Path

from ..results.entries import Report
from ..text import make_safe
from .annotations import annotate
from .commands import add_summary, command, room_in_summary
from .event import read_event
from .summary import summary

_LONGEST_LOG = 200_000


class GitHubOutput:
    """From its making until `finish`, the runner obeys no commands but those given here."""

    def __init__(self, write_line: Callable[[str], None]) -> None:
        """`write_line` writes to the terminal as it is, with nothing defused."""
        self._write_line = write_line
        self._token = ""
        self._stop_commands()

    def _stop_commands(self) -> None:
        self._token = secrets.token_hex(16)
        self._write_line(command("stop-commands", self._token))

    def _resume_commands(self) -> None:
        if self._token:
            self._write_line(command(self._token))
            self._token = ""

    def _give(self, line: str) -> None:
        self._resume_commands()
        self._write_line(line)
        self._stop_commands()

    def setup_log(self, machine: str, step: str, text: str) -> None:
        """What a machine printed in one step of getting ready."""
        if not text.strip():
            return
        cut = "(Its beginning is left out.)\n" if len(text) > _LONGEST_LOG else ""
        self._give(command("group", f"{machine}: {step}"))
        self._write_line(cut + make_safe(text[-_LONGEST_LOG:]).rstrip())
        self._give(command("endgroup"))

    def finish(self, report: Report, rootdir: Path) -> None:
        """The run is over, or was refused."""
        self._resume_commands()
        for line in annotate(report, rootdir):
            self._write_line(line)
        try:
            add_summary(summary(report, read_event(), room_in_summary()))
        except OSError as error:
            self._write_line(command("warning", f"The job summary was not written: {error}"))
