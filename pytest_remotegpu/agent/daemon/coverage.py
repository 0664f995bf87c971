"""Journals the lines or arcs that each process has covered, and no earlier one on this machine."""

from __future__ import annotations

import contextlib
import filecmp
import os
from typing import TYPE_CHECKING

from ...protocol.events import Coverage

if TYPE_CHECKING:
    from .session import Session
    from .supervisor import Supervisor


class CoverageSender:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.covered: dict[str, set[tuple[int, ...]]] = {}

    def add(self, session: Session) -> None:
        last = session.finished
        if not (last or self.supervisor.stopped):
            self.supervisor.warn("Coverage is too low: a process died before it saved its data.")
        for path, points in last.get("coverage", {}).items() if last else ():
            if name := self._source_name(path):
                is_first = name not in self.covered
                known = self.covered.setdefault(name, set())
                new = {
                    tuple(each) if isinstance(each, list) else (each,) for each in points
                } - known
                known |= new
                if new or is_first:
                    self.supervisor.journal.append(
                        Coverage(t="coverage", path=name, points=sorted(new))
                    )

    def _source_name(self, path: str) -> str | None:
        """The project's name for a measured file, which may be an installed copy."""
        job, project = self.supervisor.job, self.supervisor.machine.project
        root = job["root"]
        path = os.path.realpath(os.path.join(root, job["cwd"], path))
        package_path = path.rpartition("-packages/")[2]
        if package_path == path:
            return os.path.relpath(path, root) if path.startswith(root + "/") else None
        for folder in (project, project + "/src"):
            with contextlib.suppress(OSError):
                if filecmp.cmp(path, os.path.join(folder, package_path), False):
                    return os.path.relpath(os.path.join(folder, package_path), root)
        return None
