"""A container's log: a pipe that its processes write to, and the text read from it so far."""

import contextlib
import os
import select
import threading

from tests.simulators.processes import in_background


class LogPipe:
    def __init__(self, path):
        os.mkfifo(path)
        self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.writer = os.open(path, os.O_WRONLY)
        self._data = bytearray()
        self._lock = threading.Lock()
        self._closing = False
        self._follower = in_background(self._follow)

    def text(self):
        with self._lock:
            self._drain()
            return self._data.decode(errors="replace")

    def add_lines(self, text):
        """Add whole lines, ahead of any line that the container is halfway through."""
        with self._lock:
            self._drain()
            end = self._data.rfind(b"\n") + 1
            self._data[end:end] = text.removesuffix("\n").encode() + b"\n"

    def close(self):
        if not self._closing:
            self._closing = True
            os.close(self.writer)
            self._follower.join()

    def _follow(self):
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while not self._closing:
            poll.poll(1000)
            with self._lock:
                self._drain()
        with self._lock:
            self._drain()
            os.close(self._reader)
            self._reader = None

    def _drain(self):
        if self._reader is not None:
            with contextlib.suppress(BlockingIOError):
                self._data += os.read(self._reader, 1 << 20)
