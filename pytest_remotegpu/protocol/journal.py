"""The journal: numbered, checksummed JSON records, one per line, in an append-only file."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable, Iterator
from json import dumps  # Bound now, out of reach of a test's mocks.
from typing import Any, TypeVar, cast

from .events import Event

T = TypeVar("T")

# On a live link, the lines that are not records: the daemon's greeting, its absence, and its pulse.
READY = b"REMOTEGPU-READY"
GONE = b"REMOTEGPU-GONE"
HEARTBEAT = b"-\n"

MAX_RECORD_BYTES = 8 << 20
MAX_TEXT = 500_000
# What is left of each text once a machine has used up its allowance of output.
SHORT_TEXT = 400


def dump(value: object) -> bytes:
    # ASCII only, so that lone surrogates survive and no byte of a record is a line break.
    return dumps(value, separators=(",", ":")).encode()


def encode_line(number: int, body: bytes) -> bytes:
    return b"%d %08x %s\n" % (number, zlib.crc32(body, number), body)


def decode_line(line: bytes) -> tuple[int, bytes]:
    """Return a line's number and JSON text, or raise ValueError."""
    digits, _, body = line.rstrip(b"\n").split(b" ", 2)
    number = int(digits[:9])
    if encode_line(number, body) != line:
        raise ValueError("wrong checksum")
    return number, body


def clip(value: Any, limit: int) -> Any:
    """Cut the middle out of every text in `value` that is longer than `limit`."""
    if isinstance(value, str) and len(value) > limit:
        half = limit // 2
        return f"{value[:half]}\n[... {len(value) - 2 * half} characters cut ...]\n{value[-half:]}"
    if isinstance(value, list):
        return [clip(each, limit) for each in value]
    if isinstance(value, dict):
        return {key: clip(each, limit) for key, each in value.items()}
    return value


def batches(values: list[Any]) -> Iterator[list[Any]]:
    """Split a list into runs that each fit in a record."""
    batch: list[Any] = []
    size = 0
    for value in values:
        batch.append(value)
        size += len(dump(value))
        if size > 200_000:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Journal:
    def __init__(self, path: str) -> None:
        self.path = path
        self.count = 0
        self.size = 0
        self.output_left = 64 << 20
        self.changed = threading.Condition()
        # Hears each event, in order.
        self.listener: Callable[[Event], object] = id
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (open for the agent's life)
        for line in self.lines():
            self.count += 1
            self.size += len(line)
        # A container restart may have torn the last line.
        os.truncate(path, self.size)

    def lines(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))

    def append(self, event: Event) -> None:
        body = dump(event)
        with self.changed:
            self.count += 1
            line = encode_line(self.count, body)
            self._file.write(line)
            self.size += len(line)
            self.listener(event)
            self.changed.notify_all()

    def fit(self, value: T) -> T:
        """Charge `value` to the allowance of output, cutting its texts as far as needed."""
        limit = MAX_TEXT if self.output_left > 0 else SHORT_TEXT
        while True:
            fitted = clip(value, limit)
            size = len(dump(fitted))
            if size < MAX_RECORD_BYTES // 4 or limit <= SHORT_TEXT:
                self.output_left -= size
                return cast(T, fitted)
            limit //= 2
