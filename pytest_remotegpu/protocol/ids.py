"""Rules about files and test ids that the agent and the controller must apply alike."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

# With `isolate=none` one process collects many files. This, and a shard's number, names them.
MANY_FILES = "*"
# The name for tests that a plugin made without a file.
NO_FILE = "."


def is_many_files(name: str) -> bool:
    return name.rstrip("0123456789") == MANY_FILES


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:16]


def path_hash(path: str) -> int:
    return zlib.crc32(path.encode("utf-8", "surrogatepass"))


def shard_of(path: str, shards: int, pins: dict[int, int]) -> int:
    """The shard that owns a file on a one-way link. `pins` is keyed by `path_hash`."""
    code = path_hash(path)
    return pins.get(code, code % shards)


def function_of(nodeid: str) -> str:
    path, _, name = nodeid.partition("::")
    return f"{path}::{name.partition('[')[0]}"


def match_ids(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Map positions in one collection of a file to positions in another.

    Equal ids match first. The other cases of a function (random parameters, addresses) match
    in order, if both collections have as many of them.
    """
    matched: dict[int, int] = {}

    def pair(key: Callable[[str], str], need_same_count: bool) -> None:
        taken = set(matched.values())
        groups: defaultdict[str, tuple[list[int], deque[int]]] = defaultdict(lambda: ([], deque()))
        for position, nodeid in enumerate(old):
            if position not in matched:
                groups[key(nodeid)][0].append(position)
        for position, nodeid in enumerate(new):
            if position not in taken:
                groups[key(nodeid)][1].append(position)
        for before, after in groups.values():
            if len(before) == len(after) or not need_same_count:
                matched.update(zip(before, after))

    pair(str, False)
    pair(function_of, True)
    return matched


def to_ranges(positions: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for position in positions:
        if ranges and ranges[-1][1] == position:
            ranges[-1][1] += 1
        else:
            ranges.append([position, position + 1])
    return ranges


def from_ranges(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [position for start, stop in ranges for position in range(start, stop)]
