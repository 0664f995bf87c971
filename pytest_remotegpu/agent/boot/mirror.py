"""Copies the journal to the container's log, which may outlast the container."""

from __future__ import annotations

import os
import time
import zlib

from ...protocol.frames import FRAME_BYTES, encode_frame

_MOST_MIRRORED_FRAMES = 30_000
_MIRROR_PAUSE_S = 0.25


def mirror_journal(path: str) -> None:
    """Print the records as the logs link's frames, each once."""
    if os.path.exists(path):
        return  # The container has been restarted, and the log has these frames already.
    while not os.path.exists(path):
        time.sleep(_MIRROR_PAUSE_S)
    compressor, shown, torn = zlib.compressobj(), 0, b""
    with open(path, "rb") as file:
        while shown < _MOST_MIRRORED_FRAMES:
            fresh = file.read(1 << 20)
            *lines, torn = (torn + fresh).split(b"\n")
            if lines:
                bodies = b"".join(line.split(b" ", 2)[2] + b"\n" for line in lines)
                data = compressor.compress(bodies) + compressor.flush(zlib.Z_SYNC_FLUSH)
                for start in range(0, len(data), FRAME_BYTES):
                    frame = encode_frame(0, shown, data[start : start + FRAME_BYTES])
                    os.write(1, frame.encode() + b"\n")
                    shown += 1
            if len(fresh) < 1 << 20:
                time.sleep(_MIRROR_PAUSE_S)
    print("remotegpu: the rest of the journal is too long for this log", flush=True)
