"""Writes the files that a machine sends back, inside its own folder and nowhere else."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from ..core.records import Artifact

ARTIFACTS_FOLDER = "remote-gpu-artifacts"
# Characters that some file system reads as a separator or a drive, and control characters.
_UNSAFE = re.compile(r"[\\:\x00-\x1f\x7f]")


class Artifacts:
    def __init__(self, here: Path) -> None:
        self.folder = here / ARTIFACTS_FOLDER
        self.written: dict[Path, int] = {}
        self._cleared = False

    def write(self, machine: str, artifact: Artifact) -> None:
        """Raises OSError or ValueError for what cannot be written."""
        if not self._cleared:
            self._cleared = True
            # An earlier run's machines had the same names.
            for old in self.folder.glob("m*"):
                if re.fullmatch(r"m\d+", old.name):
                    shutil.rmtree(old, ignore_errors=True)
        path = self.folder / machine / _UNSAFE.sub("_", artifact.path)
        if not path.resolve().is_relative_to(self.folder.resolve() / machine):
            raise ValueError("it would land outside its folder")
        if artifact.offset not in (0, self.written.get(path)):
            raise ValueError("its parts are out of order")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if artifact.offset else "wb") as file:
            self.written[path] = artifact.offset + file.write(artifact.data)
