"""Tells when a test process has grown so much that a new one must take over."""

from __future__ import annotations

import contextlib
import mmap
from os import O_RDONLY, close, read  # These are bound now, out of reach of a test's mocks.
from os import open as open_file
from time import monotonic

import pytest

from .markers import ties_of

_LOOK_EVERY_S = 0.01
# Parts of the worker's share of memory. A process is replaced only if that frees the first, and
# when less than the second is left between two files, or the third within one.
_LEAST_GROWTH, _ROOM_FOR_A_FILE, _ROOM_FOR_A_TEST = 0.1, 0.3, 0.05


def _words(path: str) -> list[bytes]:
    descriptor = open_file(path, O_RDONLY)
    try:
        return read(descriptor, 4096).split()
    finally:
        close(descriptor)


class MemoryWatch:
    def __init__(self, share: int) -> None:
        self.share = share
        self.looked_at = 0.0
        # Its size at each look so far: the first two, and the last.
        self.sizes: list[int] = []
        # The two largest steps of growth. A single one, as for a fixture, predicts nothing.
        self.steps = [0, 0]

    def is_short(self, item: pytest.Item, nextitem: pytest.Item, dist: str) -> bool:
        """Whether `item`, which is about to run, should be the last test of this process."""
        ends_file = item.parent is not nextitem.parent and item.path != nextitem.path
        if not ends_file and monotonic() < self.looked_at + _LOOK_EVERY_S:
            return False
        self.looked_at = monotonic()
        with contextlib.suppress(OSError, ValueError):
            size = int(_words("/proc/self/statm")[1]) * mmap.PAGESIZE
            self.steps = sorted([*self.steps, size - [size, *self.sizes][-1]])[1:]
            self.sizes[2:] = [size]
            # The first test also pays for CUDA and the session's fixtures, as it would again.
            if size - self.sizes[:2][-1] < _LEAST_GROWTH * self.share:
                return False
            machine = _words("/proc/meminfo")
            available = int(machine[machine.index(b"MemAvailable:") + 1]) << 10
            room = min(available, self.share - size) - 2.5 * self.steps[0]
            if ends_file:
                return room < _ROOM_FOR_A_FILE * self.share
            return room < _ROOM_FOR_A_TEST * self.share and not ties_of([nextitem], dist)
        return False
