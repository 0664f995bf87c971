"""The job summary, annotations and log groups of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


class GitHubOutput:
    def __init__(self, write_line: Callable[[str], None]) -> None:
        """`write_line` writes to the terminal as it is, with nothing defused."""
        self._write_line = write_line

    def setup_log(self, machine: str, step: str, text: str) -> None:
        """What a machine printed in one step of getting ready."""

    def finish(self, report: Mapping[str, Any], rootdir: Path) -> None:
        """The run is over, or was refused."""
