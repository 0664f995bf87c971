"""Moves one area between the machine and the controller's store."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...protocol import cache
from ..setup.changes import remove
from .areas import Area, digest
from .channel import Channel, Pace
from .clock import CompileClock
from .packs import Damaged, Member, content_of, digest_of, extract, read_index, write_pack

# Locks, unfinished files, ccache's counters, and the login that Hugging Face keeps in its cache.
_STAYS_BEHIND = re.compile(
    r"(^|/)(\.?locks/|tmp\.pid_|(lock|stored_tokens|token)$)|\.(tmp|incomplete)$|\.tmp\.\w+$"
)
_CCACHE_OWN = re.compile(r"^tmp/|(^|/)(stats[^/]*|CACHEDIR\.TAG)$")
_LARGEST_LOCK = 200
# Each pack costs a machine a round trip, so more than these are joined into one.
_MOST_PACKS = 16
# An access time that any read replaces, also on a disk that is mounted with `relatime`.
_UNREAD_NS = 10**9
_SPARE_DISK_BYTES = 1 << 30


class TooLarge(Exception):
    """For the store, or for the machine's disk."""


def list_files(folder: Path) -> dict[str, os.stat_result]:
    found = {}
    for top, folders, files in os.walk(folder):
        for path in (Path(top, base) for base in (*files, *folders)):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found[path.relative_to(folder).as_posix()] = status
    return found


def _holds_any(path: Path, secrets: list[bytes]) -> bool:
    overlap, tail = max(map(len, secrets)), b""
    for block in content_of(path):
        text = tail + block
        if any(secret in text for secret in secrets):
            return True
        tail = text[-overlap:]
    return False


class _Reader:
    """Reads a pack in the controller's store. One chunk serves many small files."""

    def __init__(self, channel: Channel, entry: str, pack: str, pace: Pace) -> None:
        self._channel, self._entry, self._pack, self._pace = channel, entry, pack, pace
        self._offset, self._chunk = 0, b""
        # It does not read ahead past this offset.
        self.horizon = 0

    def __call__(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            if not 0 <= start - self._offset < len(self._chunk):
                size = min(self._pace.chunk, max(end, self.horizon) - start)
                get = cache.Get(
                    ask="get", entry=self._entry, pack=self._pack, offset=start, size=size
                )
                self._offset, self._chunk = start, self._channel.demand(get)
                if len(self._chunk) != size:
                    raise Damaged
                self._pace.moved(size)
            block = self._chunk[start - self._offset : end - self._offset]
            start += len(block)
            yield block


class CachedFolder:
    def __init__(
        self,
        area: Area,
        channel: Channel,
        clock: CompileClock,
        home: str,
        is_awaited: Callable[[], bool],
    ) -> None:
        """`is_awaited` tells whether the machine is waiting for the files."""
        self.area, self._channel, self._clock, self._home = area, channel, clock, home
        self._is_awaited = is_awaited
        # The entry that was read, its packs, and what they hold together.
        self._entry = ""
        self._packs: list[str] = []
        self._members: dict[str, Member] = {}
        self.builds: list[str] = []
        # Files that have arrived, and are not in the folder yet.
        self._staging = Path(home, "caches", f"arriving-{area.key}")
        self._staged: dict[str, Path] = {}
        self._unpacked: set[str] = set()
        # Files that are never stored, such as the project's own.
        self.ignored: set[str] = set()

    def _entry_for(self, tools: str) -> str:
        return f"{self.area.key}-{tools}"

    def forget(self) -> None:
        self._entry, self._packs, self._members, self.builds, self._staged = "", [], {}, [], {}
        remove(self._staging)

    # From the store.

    def fetch(self, tools: str = "") -> None:
        """Without `tools`, it takes the entry that was used last, which most likely still fits."""
        found = self._channel.ask(cache.Find(ask="find", prefix=self._entry_for(tools)))[0]
        entry, packs = found.get("entry", ""), found.get("packs", {})
        if (entry, sorted(packs)) == (self._entry, self._packs):
            return
        self.forget()
        try:
            self._download(entry, packs)
        except Damaged:
            self.forget()
            self._channel.ask(cache.Discard(ask="discard", entry=entry))

    def _download(self, entry: str, packs: dict[str, int]) -> None:
        pace, readers = Pace(self._is_awaited), {}
        for pack in sorted(packs):
            reader = _Reader(self._channel, entry, pack, pace)
            index = read_index(reader, packs[pack])
            self._members.update(index.members)
            self.builds += index.builds
            readers.update(dict.fromkeys(index.members, reader))
        self._members = {name: each for name, each in self._members.items() if each.mode}
        missing = {name: each for name, each in self._members.items() if self._lacks(name, each)}
        self._check_room(sum(each.size for each in missing.values()))
        seconds = sum(each.seconds for each in missing.values())
        pace.expect(sum(each.end - each.start for each in missing.values()), seconds)
        for name, member in missing.items():
            readers[name].horizon = max(readers[name].horizon, member.end)
        self._staging.mkdir(parents=True, exist_ok=True)
        for name in sorted(missing, key=lambda name: missing[name].start):
            self._staged[name] = self._staging / str(len(self._staged))
            extract(readers[name], missing[name], self._staged[name])
        self._entry, self._packs = entry, sorted(packs)

    def _lacks(self, name: str, member: Member) -> bool:
        path = self.area.folder / name
        if not os.path.lexists(path):
            return True
        # Only ccache's manifests grow. Any other file that the machine has is left as it is.
        return self.area.name == "ccache" and path.stat().st_size < member.size

    def _check_room(self, size: int) -> None:
        if size and shutil.disk_usage(self._home).free < 2 * size + _SPARE_DISK_BYTES:
            raise TooLarge

    def unpack(self, tools: str) -> None:
        """Put into the folder what the store has for these tools, all of it or none."""
        if self._entry and self._entry != self._entry_for(tools):
            self.fetch(tools)
        folder = self.area.folder
        # A project may take a named folder that exists for one that is filled.
        if self.area.variable:
            folder.mkdir(parents=True, exist_ok=True)
        if self.area.is_indivisible and any(folder.iterdir()):
            self._staged = {}
        for name, staged in self._staged.items():
            path, member = folder / name, self._members[name]
            if self._lacks(name, member) and path.resolve().is_relative_to(folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staged, path)
                if self.area.variable and path.name.startswith("__grp__"):
                    _relocate_triton_group(path)
                os.utime(path, ns=(_UNREAD_NS, member.mtime_ns), follow_symlinks=False)
                self._unpacked.add(name)
        self._staged = {}
        remove(self._staging)

    def seconds_saved(self) -> float:
        """How long it took to compile those of the unpacked files that have been read since."""
        files = list_files(self.area.folder) if self.area.variable else {}
        names = self._unpacked & files.keys() & self._members.keys()
        return sum(self._members[n].seconds for n in names if files[n].st_atime_ns != _UNREAD_NS)

    # To the store.

    def _may_travel(self, name: str, status: os.stat_result) -> bool:
        path = self.area.folder / name
        if name in self.ignored or _STAYS_BEHIND.search(name):
            return False
        if stat.S_ISLNK(status.st_mode):
            is_inside = path.resolve().is_relative_to(self.area.folder)
            return is_inside and not os.path.isabs(os.readlink(path))
        if self.area.name == "ccache":
            return not _CCACHE_OWN.search(name)
        if self.area.variable and name.endswith(".so"):
            # A linker that was killed has not written the header, which comes last.
            return next(content_of(path), b"").startswith(b"\x7fELF")
        return not (name.endswith(".lock") and status.st_size <= _LARGEST_LOCK)

    def _is_stored(self, name: str, status: os.stat_result) -> bool:
        member = self._members.get(name)
        if member is None:
            return False
        is_untouched = status.st_mtime_ns == member.mtime_ns
        if name in self._unpacked and is_untouched:
            return True
        is_alike = status.st_size == member.size
        return is_alike and (is_untouched or digest_of(self.area.folder / name) == member.digest)

    def _costs(self, files: dict[str, os.stat_result], names: Iterable[str]) -> dict[str, float]:
        written = {name: files[name].st_ctime for name in names}
        if self.area.variable:
            return self._clock.costs(written)
        # Nothing tells when a download began, so the machine's start stands in.
        seconds = max([self._clock.began, *written.values()]) - self._clock.began
        size = sum(files[name].st_size for name in written) or 1
        return {name: seconds * files[name].st_size / size for name in written}

    def _travelling(self) -> dict[str, os.stat_result]:
        return {n: s for n, s in list_files(self.area.folder).items() if self._may_travel(n, s)}

    def write_times(self) -> list[float]:
        return [status.st_ctime for status in self._travelling().values()]

    def has_changed(self) -> bool:
        return not all(self._is_stored(*each) for each in self._travelling().items())

    def save(self, tools: str, secrets: list[bytes], hurries: bool, build: str = "") -> None:
        """Store what is new. `build` is the digest of the sources that have just been built."""
        area, files = self.area, self._travelling()
        new = [name for name in files if not self._is_stored(name, files[name])]
        if secrets:
            for name in [name for name in new if _holds_any(area.folder / name, secrets)]:
                new.remove(name)
                del files[name]
        deleted = [] if area.variable else sorted(self._members.keys() - files.keys())
        builds = [build] if build and build not in self.builds else []
        # The driver rewrites its index whenever it reads.
        has_news = set(new) - {"index"} if area.is_indivisible else new
        if not (has_news or deleted or (builds and files)):
            return
        costs = self._costs(files, new)
        replaces = area.is_indivisible or len(self._packs) >= _MOST_PACKS
        if replaces:
            costs = {n: costs[n] if n in costs else self._members[n].seconds for n in files}
        size = sum(files[name].st_size for name in costs)
        if size > cache.MAX_ENTRY_BYTES:
            raise TooLarge
        self._check_room(size)
        content = [(name, files[name].st_size) for name in sorted(new)]
        with tempfile.TemporaryFile(dir=self._home) as pack:
            write_pack(pack, area.folder, {**costs, **dict.fromkeys(deleted)}, builds)
            begin = cache.Begin(
                ask="begin",
                entry=self._entry_for(tools),
                size=pack.tell(),
                # One machine's will do, if several have the same files, or replace the same packs.
                digest=digest(self._packs if replaces else [content, deleted, builds]),
                parents=self._packs,
                replaces=replaces,
            )
            self._channel.demand(begin)
            pace = Pace(lambda: True)
            pace.expect(pack.tell(), 0 if hurries else sum(costs.values()))
            pack.seek(0)
            while data := pack.read(pace.chunk):
                self._channel.demand(cache.Put(ask="put", data=base64.b64encode(data).decode()))
                pace.moved(len(data))


def _relocate_triton_group(path: Path) -> None:
    """Triton lists a kernel's files by their absolute paths, which differ between some machines."""
    names = json.loads(path.read_bytes())["child_paths"]
    path.write_text(json.dumps({"child_paths": {name: str(path.parent / name) for name in names}}))
