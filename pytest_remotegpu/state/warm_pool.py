"""The record on disk of each kept machine. Whoever uses one holds the lock beside its record."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ..core.model import Instance, Offer, Status
from ..paths import state_folder
from ..protocol.requirements import Requirements

_VERSION = 1


def _folder() -> Path:
    return state_folder() / "kept"


def _folder_of(account: str, instance_id: str) -> Path:
    return _folder() / hashlib.sha256(f"{account} {instance_id}".encode()).hexdigest()[:16]


def _lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), 0, thread_local=False)


@dataclass
class KeptMachine:
    account: str
    root: str
    instance: Instance
    offer: Offer
    needs: Requirements
    # What a run must have in common with the one that rented it, and needs to reach it.
    terms: dict[str, Any]
    # On the provider's clock. It is 0 from when a run takes the machine until that run keeps it.
    until: float
    # By name: how each uploaded file looked here when it was sent.
    files: dict[str, list[int]]

    def __post_init__(self) -> None:
        self.folder = _folder_of(self.account, self.instance.id)
        self._lock = _lock_of(self.folder)

    @property
    def key(self) -> Path:
        return self.folder / "key"

    def claim(self) -> bool:
        """Whether we have it to ourselves now. Its record is read again, under the lock."""
        try:
            self._lock.acquire()
        except OSError:
            return False
        latest = _read(self.folder)
        if latest is None:
            self.release()
            return False
        self.until, self.files = latest.until, latest.files
        return True

    def release(self) -> None:
        self._lock.release(force=True)

    def store(self, key: Path | None = None) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if key and key != self.key:
            # The key, and the host key that the machine first showed.
            for path in (*key.parent.glob("key*"), *key.parent.glob(f"*-{self.instance.id}")):
                shutil.copy(path, self.folder)
        record = {**dataclasses.asdict(self), "version": _VERSION}
        # `account` names the provider.
        del record["instance"]["status"], record["instance"]["ends_by"], record["offer"]["provider"]
        with tempfile.NamedTemporaryFile("w", dir=self.folder, delete=False) as draft:
            json.dump(record, draft)
        os.replace(draft.name, self.folder / "machine.json")

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.release()
        self.folder.with_suffix(".lock").unlink(missing_ok=True)


def _read(folder: Path) -> KeptMachine | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads((folder / "machine.json").read_bytes())
        if record.pop("version") == _VERSION:
            addresses = tuple(map(tuple, record["instance"].pop("addresses")))
            record.update(
                instance=Instance(**record["instance"], status=Status.RUNNING, addresses=addresses),
                offer=Offer(**record["offer"]),
                needs=Requirements(*record["needs"]),
                until=float(record["until"]),
            )
            return KeptMachine(**record)
    return None


def has_unreadable_record(account: str, instance_id: str) -> bool:
    """Whether this computer has kept the machine, but cannot read its record, and nobody uses it.

    The folder is named after the machine, so even a record that is cut short tells that much.
    """
    folder = _folder_of(account, instance_id)
    if not (folder / "machine.json").exists():
        return False
    try:
        with _lock_of(folder):
            return _read(folder) is None
    except OSError:
        return False


def kept_machines(account: str | None = None) -> Iterator[KeptMachine]:
    """Records that cannot be read are left out; see `has_unreadable_record`."""
    for folder in sorted(_folder().glob("*/")):
        kept = _read(folder)
        if kept and account in (None, kept.account):
            yield kept
