"""The format in which the working tree is uploaded.

It is a gzip stream of entries, each a header, a name and the content. A link's content is its
target. It is not tar, because `tarfile` takes several times as long as the disk for a small file.
"""

from __future__ import annotations

import gzip
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = struct.Struct("!IqQH")
CHUNK_BYTES = 1 << 20
# No file of a project is in `.git`, so that name holds the snapshots of its repositories.
SNAPSHOTS = ".git"


class Entry(NamedTuple):
    # Relative, with forward slashes.
    name: str
    # As `st_mode`, with the file's type.
    mode: int
    mtime: int
    # It must be read to its end before the next entry is taken.
    content: Iterator[bytes]


def header(name: str, mode: int, mtime: int, size: int) -> bytes:
    encoded = name.encode(errors="surrogateescape")
    return _HEADER.pack(mode, mtime, size, len(encoded)) + encoded


def read_entries(path: str) -> Iterator[Entry]:
    with gzip.open(path) as archive:

        def content(size: int) -> Iterator[bytes]:
            for start in range(0, size, CHUNK_BYTES):
                yield archive.read(min(CHUNK_BYTES, size - start))

        while packed := archive.read(_HEADER.size):
            mode, mtime, size, name_length = _HEADER.unpack(packed)
            name = archive.read(name_length).decode(errors="surrogateescape")
            yield Entry(name, mode, mtime, content(size))
