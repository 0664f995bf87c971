"""The record on disk of what each run has tried to rent, and of which runs are still alive.

Each run has one append-only file of JSON lines, so runs never write to the same file, and a
crash can tear only a last line. While it lives, it holds a lock beside that file.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from ..errors import UsageError
from ..paths import state_folder

_VERSION = 1
_MACHINE_ID_FILE = Path("/etc/machine-id")
_IOREG = "/usr/sbin/ioreg"


def ledger_folder() -> Path:
    return state_folder() / "runs"


def _computer_id() -> str:
    """An id that, unlike the host name, no network can change. Empty if the system has none."""
    found = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = [_IOREG, "-rd1", "-c", "IOPlatformExpertDevice"]
            listing = subprocess.run(command, input=b"", capture_output=True, timeout=10).stdout
            found = b"".join(re.findall(rb'"IOPlatformUUID" = "([\w-]+)"', listing)).decode()
        else:
            found = _MACHINE_ID_FILE.read_text().strip()
    # systemd asks programs to store only a keyed hash of the id.
    return found and hmac.new(found.encode(), b"remotegpu", "sha256").hexdigest()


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
                version=_VERSION,
                account=account,
                expires=expires,
                host=socket.gethostname(),
                computer=_computer_id(),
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
    """This computer's runs only: on a shared home folder, another's locks may not show here."""
    host, computer = socket.gethostname(), _computer_id()
    for path in sorted(ledger_folder().glob("*.jsonl")):
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline())
            is_ours = header["host"] == host or (computer and header.get("computer") == computer)
            if not is_ours or (header["version"], header["account"]) != (_VERSION, account):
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
