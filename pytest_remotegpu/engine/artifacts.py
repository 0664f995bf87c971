"""Writes the files that a machine sends back, inside its own folder and nowhere else."""

from __future__ import annotations

import contextlib
import posixpath
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ..core.records import Artifact
from ..errors import UsageError
from ..project.worktree import patterns

ARTIFACTS_FOLDER = "remote-gpu-artifacts"
# Characters that some file system reads as a separator or a drive, and control characters.
_UNSAFE = re.compile(r"[\\:\x00-\x1f\x7f]")


class Artifacts:
    def __init__(self, here: Path) -> None:
        self.folder = here / ARTIFACTS_FOLDER
        self.written: dict[Path, int] = {}
        # Where the files that came were in the project.
        self.sources: set[Path] = set()
        self._here = here
        self._cleared = False

    def place(self, machine: str, name: str) -> Path:
        """Where to write a machine's file. Raises OSError or ValueError if there is no place."""
        if not self._cleared:
            self._cleared = True
            # An earlier run's machines had the same names.
            for old in self.folder.glob("m*"):
                if re.fullmatch(r"m\d+", old.name):
                    shutil.rmtree(old, ignore_errors=True)
        path = self.folder / machine / _UNSAFE.sub("_", name)
        if not path.resolve().is_relative_to(self.folder.resolve() / machine):
            raise ValueError("it would land outside its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, machine: str, artifact: Artifact) -> None:
        """Raises OSError or ValueError for what cannot be written."""
        self.sources.add(self._here / artifact.path)
        path = self.place(machine, artifact.path)
        if artifact.offset not in (0, self.written.get(path)):
            raise ValueError("its parts are out of order")
        with path.open("ab" if artifact.offset else "wb") as file:
            self.written[path] = artifact.offset + file.write(artifact.data)

    def unmatched(self, globs: Iterable[str]) -> tuple[str, ...]:
        """The globs for which no file has come."""
        names = [path.relative_to(self._here).as_posix() for path in self.sources]

        def has_match(glob: str) -> bool:
            # From the top, git's patterns mean what globs do.
            pattern = "*" if (plain := posixpath.normpath(glob)) == "." else f"/{plain}"
            with contextlib.suppress(UsageError):
                return any(map(patterns([pattern], "`artifacts`").match_file, names))
            return bool(names)

        return tuple(glob for glob in globs if not has_match(glob))
