"""The packs on this computer: `caches/v1/SCOPE/ENTRY/PACK` in the cache folder.

A pack appears by a rename and never changes, and an entry disappears by a rename. So several runs
can use the store at once, without a lock. One that loses an entry in mid-transfer starts cold.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from ..paths import cache_folder
from ..protocol.cache import MAX_ENTRY_BYTES

MAX_STORE_BYTES = 10 << 30
# From an entry's creation. Kernels that no test uses any more go only with their entry.
LIFETIME_S = 30 * 86400
_DRAFT_LIFETIME_S = 86400
# Its time is the entry's age. The time of the entry's folder is that of its last use.
_CREATED = "created"


def scope_folder(provider: str, rootdir: Path) -> Path:
    """What one provider's machines have made for one project reaches no other."""
    scope = hashlib.sha256(os.fsencode(f"{provider}\0{rootdir.resolve()}")).hexdigest()[:16]
    return cache_folder() / "caches" / "v1" / scope


def has_packs_since(scope: Path, since: float) -> bool:
    """By their names, which start with the time and survive any copying."""
    return any(path.stem >= _time_prefix(int(since * 1e9)) for path in scope.glob("*/*.pack"))


def _time_prefix(nanoseconds: int) -> str:
    return f"{nanoseconds:016x}"


def _packs_in(entry: Path) -> dict[str, int]:
    return {path.stem: path.stat().st_size for path in entry.glob("*.pack")}


class Store:
    """The names of entries and packs must have been checked. Any method may raise OSError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts = folder.parent / "drafts"

    def find(self, prefix: str) -> tuple[str, dict[str, int]] | None:
        """The entry with this prefix that was used last, and the sizes of its packs."""
        entries = list(self._folder.glob(f"{prefix}*"))
        if not entries:
            return None
        entry = max(entries, key=lambda path: path.stat().st_mtime_ns)
        os.utime(entry)
        return entry.name, _packs_in(entry)

    def read(self, entry: str, pack: str, offset: int, size: int) -> bytes:
        with (self._folder / entry / f"{pack}.pack").open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def has(self, entry: str, packs: Sequence[str]) -> bool:
        return set(packs) <= _packs_in(self._folder / entry).keys()

    def has_room(self, entry: str, size: int) -> bool:
        return sum(_packs_in(self._folder / entry).values()) + size <= MAX_ENTRY_BYTES

    def new_draft(self) -> Path:
        """A path for a pack that is arriving."""
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._drafts.parent.chmod(0o700)
        return self._drafts / uuid.uuid4().hex

    def add(self, entry: str, draft: Path, replacing: bool, parents: Sequence[str]) -> None:
        """A pack that only adds to others is of no use without them, and is then dropped."""
        folder = self._folder / entry
        if not self.has(entry, parents):
            draft.unlink()
            return
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / _CREATED).touch(exist_ok=False)
        draft.replace(folder / f"{_time_prefix(time.time_ns())}{draft.name[:8]}.pack")
        for pack in parents if replacing else ():
            (folder / f"{pack}.pack").unlink(missing_ok=True)

    def discard(self, entry: str) -> None:
        self._remove(self._folder / entry)

    def _remove(self, entry: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(entry.replace(self.new_draft()), ignore_errors=True)

    def prune(self) -> None:
        """In all scopes: remove what has expired, and then what was used longest ago."""
        now, entries = time.time(), []
        for path in self._folder.parent.glob("*/*"):
            # Another run may be pruning too.
            with contextlib.suppress(FileNotFoundError):
                used, created = path.stat().st_mtime, path / _CREATED
                if path.parent == self._drafts:
                    if used < now - _DRAFT_LIFETIME_S:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                elif (created.stat().st_mtime if created.exists() else used) < now - LIFETIME_S:
                    self._remove(path)
                else:
                    entries.append((used, path, sum(_packs_in(path).values())))
        room = MAX_STORE_BYTES
        for _, path, size in sorted(entries, reverse=True):
            if size > room:
                self._remove(path)
            else:
                room -= size
