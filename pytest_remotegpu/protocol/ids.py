"""Rules about files and test ids that the agent and the controller must apply alike."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Sequence

# With `isolate=file`: the name under which tests are collected that a plugin makes without a file.
NO_FILE = "."


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:16]


def path_hash(path: str) -> int:
    return zlib.crc32(path.encode("utf-8", "surrogatepass"))


def shard_of(path: str, shards: int, pins: dict[int, int]) -> int:
    """The shard that owns a file on the logs link. `pins` is keyed by `path_hash`."""
    code = path_hash(path)
    return pins.get(code, code % shards)


def file_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def function_of(nodeid: str) -> str:
    path, _, name = nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"


def to_ranges(indices: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for index in indices:
        if ranges and ranges[-1][1] == index:
            ranges[-1][1] += 1
        else:
            ranges.append([index, index + 1])
    return ranges


def from_ranges(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [index for start, stop in ranges for index in range(start, stop)]
