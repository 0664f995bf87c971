"""The format of a pack: files compressed one by one, then their index, then the index's length.

So a machine can read the index first, and then only the files that it lacks.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

_BLOCK_BYTES = 1 << 20
# Larger files are mostly model weights, which do not compress.
_LARGEST_TO_COMPRESS = 64 << 20
_LENGTH_BYTES = 8

# Yields a pack's bytes between two offsets.
Read = Callable[[int, int], Iterable[bytes]]


class Damaged(Exception):
    pass


class Member(NamedTuple):
    """A file, or a symbolic link with its target as content. A mode of 0 marks a deletion."""

    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    digest: str = ""
    # About how long it took to make.
    seconds: float = 0.0
    start: int = 0
    end: int = 0


class Index(NamedTuple):
    members: dict[str, Member]
    # For a build: the digests of the sources that it is complete for.
    builds: list[str]


def content_of(path: Path) -> Iterator[bytes]:
    if path.is_symlink():
        yield os.fsencode(os.readlink(path))
        return
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    for block in content_of(path):
        digest.update(block)
    return digest.hexdigest()


def write_pack(
    pack: IO[bytes], folder: Path, files: Mapping[str, float | None], builds: list[str]
) -> None:
    """`files` has the seconds that each took to make, or None for one that was deleted."""
    members = {}
    for name, seconds in files.items():
        if seconds is None:
            members[name] = Member()
            continue
        status, start, digest = (folder / name).lstat(), pack.tell(), hashlib.sha256()
        compressor = zlib.compressobj(int(status.st_size <= _LARGEST_TO_COMPRESS))
        for block in content_of(folder / name):
            digest.update(block)
            pack.write(compressor.compress(block))
        pack.write(compressor.flush())
        facts = (status.st_mode, status.st_size, status.st_mtime_ns, digest.hexdigest())
        members[name] = Member(*facts, round(seconds, 3), start, pack.tell())
    index = zlib.compress(json.dumps(Index(members, builds)).encode())
    pack.write(index + len(index).to_bytes(_LENGTH_BYTES, "big"))


def read_index(read: Read, size: int) -> Index:
    end = size - _LENGTH_BYTES
    length = int.from_bytes(b"".join(read(max(0, end), size)), "big")
    if length > end:
        raise Damaged
    try:
        members, builds = json.loads(zlib.decompress(b"".join(read(end - length, end))))
        index = Index({name: Member(*row) for name, row in members.items()}, list(builds))
    except (zlib.error, ValueError, TypeError, AttributeError):
        raise Damaged from None
    for name, member in index.members.items():
        if {"", ".", ".."} & set(name.split("/")) or not 0 <= member.start <= member.end <= end:
            raise Damaged
    return index


def extract(read: Read, member: Member, path: Path) -> None:
    digest, inflater = hashlib.sha256(), zlib.decompressobj()
    with path.open("wb") as file:
        for block in read(member.start, member.end):
            try:
                content = inflater.decompress(block)
            except zlib.error:
                raise Damaged from None
            digest.update(content)
            file.write(content)
    if digest.hexdigest() != member.digest:
        raise Damaged
    if stat.S_ISLNK(member.mode):
        target = os.fsdecode(path.read_bytes())
        path.unlink()
        path.symlink_to(target)
    else:
        path.chmod(member.mode & 0o777 | 0o600)
