"""The controller's side of the journal's two encodings. Reading is idempotent in both."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterator

from ..errors import ProtocolError
from ..protocol.frames import FRAME_TAG, encode_frame
from ..protocol.journal import MAX_RECORD_BYTES, decode_line

_FRAME = re.compile(
    rf"{FRAME_TAG} [0-9a-f]{{8}} ([0-9]{{1,3}}) ([0-9]{{1,7}}) ([A-Za-z0-9+/=]{{4,400}})"
)
_MOST_WAITING_FRAMES = 200_000


class LineSplitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes, with their line ends."""
        self._pending += data
        lines = []
        if b"\n" in data:
            *lines, rest = bytes(self._pending).split(b"\n")
            self._pending = bytearray(rest)
        if len(self._pending) > MAX_RECORD_BYTES + 32:
            raise ProtocolError("a record past the size limit")
        return [line + b"\n" for line in lines]


class StreamDecoder:
    """Numbered lines: a repeat is dropped, and a gap is never skipped."""

    def __init__(self) -> None:
        self.count = 0

    def body_of(self, line: bytes) -> bytes | None:
        try:
            number, body = decode_line(line)
        except ValueError:
            raise ProtocolError("something that is not a record") from None
        if number > self.count + 1:
            raise ProtocolError(f"record {number} after record {self.count}")
        if number <= self.count:
            return None
        self.count = number
        return body


class FrameDecoder:
    """Decodes snapshots of a log, which may be stale, truncated or mixed with other text."""

    def __init__(self) -> None:
        self._records_given = 0
        self._restart(0)

    def _restart(self, boot: int) -> None:
        self._boot = boot
        self._waiting: dict[int, bytes] = {}
        self._next = 0
        self._inflater = zlib.decompressobj()
        self._lines = LineSplitter()
        self._records_seen = 0

    @property
    def has_gap(self) -> bool:
        """Whether frames have been seen that must wait for an earlier one."""
        return bool(self._waiting)

    def feed(self, snapshot: str) -> Iterator[bytes]:
        """The records that this snapshot adds, in order."""
        for found in _FRAME.finditer(snapshot):
            boot, index = int(found[1]), int(found[2])
            try:
                data = base64.b64decode(found[3], validate=True)
            except ValueError:
                continue
            if encode_frame(boot, index, data) != found[0] or boot < self._boot:
                continue
            if boot > self._boot:
                self._restart(boot)
            if index >= self._next:
                self._waiting[index] = data
        if len(self._waiting) > _MOST_WAITING_FRAMES:
            raise ProtocolError("too many frames")
        while self._next in self._waiting:
            try:
                # One frame inflates to 300 kB at the very most.
                text = self._inflater.decompress(self._waiting.pop(self._next))
            except zlib.error:
                raise ProtocolError("frames that do not decompress") from None
            if self._inflater.eof:
                raise ProtocolError("frames past the end of their stream")
            self._next += 1
            for line in self._lines.feed(text):
                self._records_seen += 1
                if self._records_seen > self._records_given:
                    self._records_given += 1
                    yield line


def without_frames(snapshot: str) -> list[str]:
    return [line for line in snapshot.splitlines() if line.strip() and FRAME_TAG not in line]
