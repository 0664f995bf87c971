"""Requests to the controller's store, and the rule for when a transfer does not pay."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from ...protocol.cache import MAX_CHUNK_BYTES, REQUEST_TAG, Answer, Reply, Request
from ...protocol.journal import dump

_FIRST_CHUNK_BYTES = 128 << 10
# A rate means little before this, and a transfer that ends within it is never given up.
_GRACE_S = 3.0


class Refused(Exception):
    """The controller does not go on with a transfer."""


class TooSlow(Exception):
    """The rest of a transfer would take longer than its files took to make."""


class Channel:
    def __init__(self, changed: threading.Condition) -> None:
        """`changed` wakes the thread that writes to the connection."""
        # The line that waits for its reply, if any.
        self.request = b""
        self._changed = changed
        self._turn = threading.Lock()
        self._number = 0
        self._reply: tuple[Answer, bytes] = ({}, b"")

    def ask(self, request: Request) -> tuple[Answer, bytes]:
        body = dump(request)
        with self._turn, self._changed:
            self._number += 1
            self.request = b"%s%d %s\n" % (REQUEST_TAG, self._number, body)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self.request)
            return self._reply

    def demand(self, request: Request) -> bytes:
        answer, data = self.ask(request)
        if not answer.get("ok"):
            raise Refused
        return data

    def receive(self, reply: Reply, data: bytes) -> None:
        with self._changed:
            if reply["number"] == self._number and len(data) == reply["size"]:
                self._reply, self.request = (reply["answer"], data), b""
                self._changed.notify_all()


class Pace:
    """Sizes the chunks of one transfer to about a second each, so that a lease never waits long."""

    def __init__(self, is_awaited: Callable[[], bool]) -> None:
        self.chunk = _FIRST_CHUNK_BYTES
        self._is_awaited = is_awaited
        self.expect(0, 0)

    def expect(self, size: int, worth: float) -> None:
        """So many bytes are to come, which took so many seconds to make."""
        self._size, self._worth, self._moved = size, worth, 0
        self._began = self._last = time.monotonic()

    def moved(self, size: int) -> None:
        now = time.monotonic()
        if size == self.chunk:
            wanted = size * 4 if now - self._last < 0.5 else int(size / (now - self._last))
            self.chunk = max(_FIRST_CHUNK_BYTES, min(wanted, MAX_CHUNK_BYTES))
        self._last, self._moved = now, self._moved + size
        elapsed = now - self._began
        rest = elapsed * (self._size - self._moved) / max(1, self._moved)
        # While the install runs, a transfer costs no time.
        if self._is_awaited() and elapsed > _GRACE_S and rest > max(self._worth, _GRACE_S):
            raise TooSlow
