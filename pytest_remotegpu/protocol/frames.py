"""The journal as lines of a container log, of which only the tail can be read."""

from __future__ import annotations

import base64
import itertools
import random
import zlib
from typing import TYPE_CHECKING

# A start command that mirrors the journal holds this module, and has no use for the others.
if TYPE_CHECKING:
    from .journal import Journal

FRAME_TAG = "RGPU1"
FRAME_BYTES = 273  # With its header, a frame stays under 400 characters.
LINES_PER_INTERVAL = 1000


def encode_frame(boot: int, index: int, data: bytes) -> str:
    text = f"{boot} {index} {base64.b64encode(data).decode()}"
    return f"{FRAME_TAG} {zlib.crc32(text.encode()):08x} {text}"


class Carousel:
    """Cuts one compressed stream of the records into frames, and shows each again and again.

    After a container restart the stream starts over under a higher `boot`.
    """

    def __init__(self, journal: Journal, boot: int) -> None:
        self.journal = journal
        self.boot = boot
        self.compressor = zlib.compressobj(9)
        self.read_to = 0
        self.frames: list[str] = []
        self.shown = 0
        self.rotation: list[int] = []
        self.room = LINES_PER_INTERVAL
        # Whole rotations that began after the last new frame was shown.
        self.turns = -1

    def new_lines(self) -> list[str]:
        size = self.journal.size
        if size > self.read_to and self.shown == len(self.frames):
            with open(self.journal.path, "rb") as file:
                file.seek(self.read_to)
                lines = file.read(size - self.read_to).splitlines(True)
            self.read_to = size
            # Frames have numbers and checksums of their own, and these would not compress.
            data = self.compressor.compress(b"".join(each.split(b" ", 2)[2] for each in lines))
            data += self.compressor.flush(zlib.Z_SYNC_FLUSH)
            for start in range(0, len(data), FRAME_BYTES):
                piece = data[start : start + FRAME_BYTES]
                self.frames.append(encode_frame(self.boot, len(self.frames), piece))
        fresh = self.frames[self.shown : self.shown + self.room]
        self.shown += len(fresh)
        self.room -= len(fresh)
        if fresh:
            self.turns = -1
        return fresh

    def end_interval(self) -> list[str]:
        """Older frames, for whatever room the new ones have left in this reading interval."""
        lines = []
        for _ in range(min(self.room, self.shown)):
            if not self.rotation:
                self.turns += 1
                # A reader that is always late by the same amount must not always miss the same.
                first = random.randrange(self.shown)
                self.rotation = [*itertools.chain(range(first, self.shown), range(first))][::-1]
            lines.append(self.frames[self.rotation.pop()])
        self.room = LINES_PER_INTERVAL
        return lines
