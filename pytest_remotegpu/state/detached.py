"""The folder of a detached run. docs/detach.md lists its files.

The background process holds the folder's lock for as long as it lives, and is asked to stop through
a file. So no process id is stored, which another process might have by the time it is used.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from ..errors import UsageError
from ..paths import state_folder, write_whole
from .jsondata import read_versioned, versioned_text
from .spending import new_run_id

VERSION = 1
_RUNS_KEPT = 50
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Submission:
    """What is known of a run by the time that it leaves the terminal."""

    started: float
    # The folder that the machines have a copy of, and pytest's rootdir.
    root: Path
    rootdir: Path
    # The test files, which stand for their tests until those are collected.
    files: tuple[str, ...] = ()
    # pytest's header, and those of its options that shape what it shows.
    header: tuple[str, ...] = ()
    display_args: tuple[str, ...] = ()
    junit: Path | None = None
    report: Path | None = None
    in_place: bool = False
    # The `job` of its run report.
    job: dict[str, object] = field(default_factory=dict)
    # The options with which `remotegpu reap` finds its machines. None if they end with the process.
    account: tuple[str, ...] | None = None


def _top() -> Path:
    return state_folder() / "detached"


class RunFolder:
    def __init__(self, run_id: str) -> None:
        self.id, self.path = run_id, _top() / run_id
        self.output, self.journal = self.path / "output.txt", self.path / "journal.jsonl"
        self.progress, self.report = self.path / "progress.json", self.path / "report.json"
        self._submission, self._cancel = self.path / "run.json", self.path / "cancel"

    def lock(self) -> filelock.BaseFileLock:
        # Readers take it for a moment too, so one failed attempt does not show that it is held.
        return filelock.FileLock(self.path / "lock", 0.1, thread_local=False)

    def is_alive(self) -> bool:
        try:
            with self.lock():
                return False
        except filelock.Timeout:
            return True

    def submit(self, submission: Submission) -> None:
        write_whole(self._submission, versioned_text(submission, VERSION).encode())

    def is_submitted(self) -> bool:
        return self._submission.exists()

    def submission(self) -> Submission | None:
        return read_versioned(self._submission, Submission, VERSION)

    def cancel(self) -> None:
        self._cancel.touch()

    def is_cancelled(self) -> bool:
        return self._cancel.exists()

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _folders() -> list[RunFolder]:
    return [RunFolder(path.name) for path in _top().glob("[0-9a-f]" * 12)]


def new_folder() -> RunFolder:
    """It makes room by deleting the oldest runs that are over."""
    folder = RunFolder(new_run_id())
    try:
        _top().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.path.mkdir(mode=0o700)
    except OSError as error:
        raise UsageError(
            f"A detached run keeps its results in {_top()}, which cannot be written ({error}). "
            "Set XDG_STATE_HOME to a folder that can."
        ) from None
    with contextlib.suppress(OSError):
        for old in sorted(_folders(), key=lambda each: each.path.stat().st_mtime)[:-_RUNS_KEPT]:
            if not old.is_alive():
                old.delete()
    return folder


def find_detached(name: str | None, here: Path) -> tuple[RunFolder, Submission]:
    """The run whose id begins with `name`, or else the latest of the project around `here`."""
    if name is None:
        return _latest(here.resolve())
    start = name.strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{{_SHORTEST_ID},12}}", start):
        raise UsageError(
            f"{name!r:.40} is not a run's id, or its first {_SHORTEST_ID} or more characters. "
            "See `remotegpu runs`."
        )
    found = [each for each in _folders() if each.id.startswith(start) and each.is_submitted()]
    if len(found) > 1:
        raise UsageError(f"{len(found)} runs begin with {start}. Give more of the id.")
    if not found:
        raise UsageError(
            f"No run {start} is among the last {_RUNS_KEPT} that were started with "
            "--remote-gpu-detach on this computer. See `remotegpu runs`."
        )
    if not (submission := found[0].submission()):
        raise unreadable(found[0])
    return found[0], submission


def alive_in(root: Path) -> list[RunFolder]:
    """The detached runs of one project that are still going on."""
    runs = ((folder, folder.submission()) for folder in _folders())
    return [folder for folder, each in runs if each and each.root == root and folder.is_alive()]


def _latest(here: Path) -> tuple[RunFolder, Submission]:
    runs = [(folder, each) for folder in _folders() if (each := folder.submission())]
    around = [run for run in runs if here.is_relative_to(run[1].root)]
    if not around:
        raise UsageError(
            "This project has no detached run. Start one with --remote-gpu-detach, or name one "
            "from `remotegpu runs`."
        )
    # A project inside another is the nearer one.
    return max(around, key=lambda run: (len(run[1].root.parts), run[1].started))


def unreadable(folder: RunFolder) -> UsageError:
    return UsageError(
        f"The record of run {folder.id} is damaged, or from a later version of pytest-remotegpu. "
        f"What the run has printed is in {folder.output}"
    )
