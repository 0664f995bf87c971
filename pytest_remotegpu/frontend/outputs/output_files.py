"""A pytest plugin that gathers the processes' parts of each output file, and writes the whole."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from ...confinement import is_outside
from ...core.outputs import Origin
from ...core.records import Began, Written
from ...engine.artifacts import ARTIFACTS_FOLDER
from ...job.output_files import WRITTEN_KEY, OutputFile, is_tracked, modified_at
from ...paths import write_whole
from ...protocol.runner import OUTPUT_FILE
from ...text import abbreviate, count, one_line
from .merging import WHOLE, CannotMerge, Files, Part, merge

# Of all machines together, since the parts are held in memory.
_MOST_BYTES = 1 << 30
_PATH_OF_PART = re.compile(rf"/\S*{OUTPUT_FILE}(\d{{1,4}})\b")
_TOO_LARGE = "it is past the size limit"


def _write(top: Path, files: Files) -> None:
    """Each as a new plain file, which replaces a link rather than follow it."""
    for name, content in files.items():
        path = top / name
        if path.is_symlink():
            path.unlink()
        write_whole(path, content)


class _Gathered:
    """What has come of one file."""

    def __init__(self, file: OutputFile) -> None:
        self.file = file
        self.parts: list[Part] = []
        # It counts only if no process had a test.
        self.idle_part: Part | None = None
        self.any_ran = False
        # The workers whose present process has results, and has yet to send its part.
        self.awaited: set[tuple[str, int]] = set()
        self.gaps: list[str] = []

    def began(self, machine: str, worker: int) -> None:
        self.any_ran = True
        if (machine, worker) in self.awaited:
            self.gaps.append(f"{machine} restarted before it sent its part")
        self.awaited.add((machine, worker))

    def add(self, origin: Origin, record: Written, files: Files | None) -> None:
        part = Part(origin.name, origin.variant, files) if files else None
        if record.idle:
            self.idle_part = self.idle_part or (None if record.crashed else part)
            return
        self.any_ran = True
        self.awaited.discard((origin.name, record.worker))
        if files is None:
            self.gaps.append(_TOO_LARGE)
        elif record.crashed and not self.file.format.survives_crash:
            self.gaps.append(f"a test process on {origin.name} died before it wrote its part")
        elif part:
            self.parts.append(part)

    def gap(self) -> str:
        """Why the parts are not all there are; or nothing."""
        machines = abbreviate(sorted({machine for machine, _ in self.awaited}))
        return next(iter(self.gaps), machines and f"{machines} ended without sending a part")


class OutputFiles:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._gathered: list[_Gathered] = []
        self._room = _MOST_BYTES
        self._delivered: list[str] = []

    def expect(self, files: Sequence[OutputFile], root: Path) -> None:
        self._root, self._gathered = root, [_Gathered(file) for file in files]
        self._config.pluginmanager.register(self, "remotegpu-output-files")

    def take(self, origin: Origin, record: Began | Written) -> None:
        if isinstance(record, Began):
            for gathered in self._gathered:
                gathered.began(origin.name, record.worker)
        elif record.index < len(self._gathered):
            size = sum(len(name) + len(data) + 200 for name, data in (record.files or {}).items())
            fits = size <= self._room
            self._room -= size * fits
            self._gathered[record.index].add(origin, record, record.files if fits else None)

    def with_local_paths(self, text: str) -> str:
        """A plugin's summary names the part that it has written."""
        paths = {str(index): str(each.file.path) for index, each in enumerate(self._gathered)}
        return _PATH_OF_PART.sub(lambda found: paths.get(found[1], found[0]), text)

    def deliver(self, order: Mapping[str, int]) -> list[str]:
        """`order` is that of the tests. Returns a warning for each file that is not complete."""
        warnings = []
        for gathered in self._gathered:
            file = gathered.file
            parts = gathered.parts if gathered.any_ran else [*filter(None, [gathered.idle_part])]
            parts.sort(key=lambda part: (len(part.machine), part.machine))
            cause, merged = gathered.gap(), None
            try:
                merged = merge(file.format, parts, order) if parts else None
                if merged and not cause:
                    self._write_whole(file, merged)
                    source = f", merged from {count(len(parts), 'part')}" * (len(parts) > 1)
                    self._delivered.append(f"{file.option}: {file.path}{source}")
            except (CannotMerge, OSError, ValueError) as error:
                cause = cause or one_line(str(error))
            if cause:
                kept = self._keep_aside(file, parts, merged)
                warnings.append(f"{file.value} was not written: {cause}.{kept}")
        return warnings

    def _obstacle(self, file: OutputFile, content: bytes) -> str:
        path = file.path
        # Where the user has not said that it is an output, not even a link that leads to it.
        folders = [each for each in path.parents if self._root in each.parents]
        if path.is_symlink() or (file.is_unknown and any(map(Path.is_symlink, folders))):
            return "its path is a link"
        if is_outside(path):
            return "it is outside the checkout, which is not trusted"
        if path.exists() and not (path.is_dir() if file.format.is_folder else path.is_file()):
            return "something else is in its place"
        doctests = getattr(self._config.option, "doctestglob", None) or ["test*.txt"]
        if b">>>" in content and any(fnmatch.fnmatch(path.name, each) for each in doctests):
            return "pytest would run it as a doctest"
        return ""

    def _write_whole(self, file: OutputFile, merged: Files) -> None:
        if obstacle := self._obstacle(file, merged.get(WHOLE, b"")):
            raise OSError(obstacle)
        if file.cleans and not self._config.option.collectonly:
            shutil.rmtree(file.path, ignore_errors=True)
        if file.appends and file.path.exists():
            merged = {WHOLE: file.path.read_bytes() + merged[WHOLE]}
        _write(file.path, merged)
        if file.is_unknown:
            self._config.add_cleanup(lambda: self._have_the_last_word(file.path, merged))

    def _have_the_last_word(self, path: Path, merged: Files) -> None:
        """The same plugin may run here too, and write what little it has seen."""
        with contextlib.suppress(OSError):
            _write(path, merged)
            if cache := getattr(self._config, "cache", None):
                written = cache.get(WRITTEN_KEY, {})
                written = written if isinstance(written, dict) else {}
                cache.set(WRITTEN_KEY, {**written, str(path): modified_at(path)})

    def _keep_aside(self, file: OutputFile, parts: Sequence[Part], merged: Files | None) -> str:
        """Returns a sentence that says where. No name there is one that pytest would collect."""
        name = file.path.name
        folder = self._config.invocation_params.dir / ARTIFACTS_FOLDER / "parts" / name
        shutil.rmtree(folder, ignore_errors=True)
        try:
            if merged:
                _write(folder / f"partial.{name}", merged)
            for number, part in enumerate(() if merged else parts, 1):
                files = {
                    key if key == WHOLE else re.sub(r"[^\w.-]", "_", key)[-200:] + ".part": content
                    for key, content in part.files.items()
                }
                _write(folder / f"{number}-{part.machine}.{name}", files)
            self._move_earlier(file, folder / f"earlier.{name}")
        except (OSError, ValueError) as error:
            return f" Its parts could not be kept either: {one_line(str(error))}"
        if file.is_unknown:
            self._config.add_cleanup(lambda: self._move_earlier(file, folder / f"local.{name}"))
        return f" What there is of it is in {folder}" if folder.exists() else ""

    def _move_earlier(self, file: OutputFile, to: Path) -> None:
        """What is in the file's place must not pass for this run's."""
        is_in_the_way = file.path.is_file() and not (file.appends or self._obstacle(file, b""))
        if is_in_the_way and not is_tracked(file.path):
            with contextlib.suppress(OSError):
                os.makedirs(to.parent, exist_ok=True)
                shutil.move(file.path, to)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for text in self._delivered:
            terminalreporter.write_sep("-", text)
