"""The record on disk of what each run has tried to rent, and of which runs are still alive.

Each run has one append-only file of JSON lines, so runs never write to the same file, and a
crash can tear only a last line. While it lives, it holds a lock beside that file.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..errors import UsageError
from ..paths import state_folder

_VERSION = 1


def ledger_folder() -> Path:
    return state_folder() / "runs"


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), timeout=0, thread_local=False)


class Ledger:
    def __init__(self, run: str, account: str, expires: float) -> None:
        self._path = ledger_folder() / f"{run}.jsonl"
        self._lock = _lock(self._path)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._append(
                version=_VERSION, account=account, expires=expires, host=socket.gethostname()
            )
        except OSError as error:
            raise UsageError(
                f"Nothing is rented without a record of it, and {self._path.parent} cannot be "
                f"written ({error}). Set XDG_STATE_HOME to a folder that can."
            ) from None

    def _append(self, **entry: object) -> None:
        with self._path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def attempt(self, label: str) -> None:
        self._append(label=label)

    def close(self, all_gone: bool) -> None:
        if all_gone:
            self._path.unlink(missing_ok=True)
        self._lock.release()
        if all_gone:
            self._path.with_suffix(".lock").unlink(missing_ok=True)


@dataclass(frozen=True)
class RecordedRun:
    id: str
    alive: bool
    expires: float
    path: Path

    def forget(self) -> None:
        for path in (self.path, self.path.with_suffix(".lock")):
            with contextlib.suppress(OSError):
                path.unlink()


def recorded_runs(account: str) -> Iterator[RecordedRun]:
    for path in sorted(ledger_folder().glob("*.jsonl")):
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
            # On a shared home folder, another computer's lock may not show here.
            mine = (header["version"], header["account"], header["host"])
            if mine != (_VERSION, account, socket.gethostname()):
                continue
            expires = float(header["expires"])
            try:
                with _lock(path):
                    alive = False
            except filelock.Timeout:
                alive = True
        except (OSError, ValueError, LookupError, TypeError):
            continue  # Without its first line, a run has rented nothing. Labels still expire.
        yield RecordedRun(path.stem, alive, expires, path)
