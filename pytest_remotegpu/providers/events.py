"""Reads a log that a provider serves as a stream of server-sent events, up to the present."""

from __future__ import annotations

import contextlib
import email.utils
import json
import time
from collections.abc import Iterator
from typing import Any

import requests

from .api import seconds_of
from .http import Http, Limiter

_MOST_BYTES = 128 << 20


class EventStream:
    """Each event is a JSON object, whose `time_field` says when it happened.

    A read ends at the present, after `silence` seconds without data, or when all reads together
    have taken `longest` seconds. Waiting for the limiter does not count.
    """

    def __init__(
        self, http: Http, limiter: Limiter, time_field: str, silence: float, longest: float
    ) -> None:
        self._http = http
        self._limiter = limiter
        self._time_field = time_field
        self._silence = silence
        self._deadline = time.monotonic() + longest
        # Whether the last `read` reached the present, rather than a break or an end.
        self.caught_up = False

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def read(self, path: str, query: dict[str, str] | None = None) -> Iterator[dict[str, Any]]:
        """The events of one connection."""
        self.caught_up = False
        asked_at = time.monotonic()
        with self._http.open_stream(path, self._limiter, query, self._silence) as response:
            self._deadline += time.monotonic() - asked_at
            present = float("inf")
            with contextlib.suppress(KeyError, TypeError, ValueError):
                present = email.utils.parsedate_to_datetime(response.headers["Date"]).timestamp()
            for line in self._lines(response):
                name, _, value = line.partition(b":")
                if name == b"data" and (fields := _object(value)):
                    if (seconds_of(fields.get(self._time_field)) or 0) > present + 1:
                        self.caught_up = True
                        return
                    yield fields

    def _lines(self, response: requests.Response) -> Iterator[bytes]:
        pending, size, heard_at = bytearray(), 0, time.monotonic()
        try:
            for chunk in response.iter_content(1 << 16):
                pending += chunk
                size += len(chunk)
                if b"\n" in chunk:
                    *complete, pending = pending.split(b"\n")
                    yield from map(bytes, complete)
                heard_at = time.monotonic()
                if size > _MOST_BYTES or self.out_of_time:
                    return
        except requests.RequestException:
            self.caught_up = time.monotonic() - heard_at >= 0.9 * self._silence


def _object(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
