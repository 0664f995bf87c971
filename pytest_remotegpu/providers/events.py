"""What a stream of server-sent events holds so far, for logs that a provider serves that way."""

from __future__ import annotations

import contextlib
import email.utils
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import requests

from ..errors import ProviderError
from .api import seconds_of
from .http import USER_AGENT, bearer

_MOST_BYTES = 128 << 20


class EventStream:
    """One connection. Each event is a JSON object, whose `time_field` says when it happened."""

    def __init__(self, url: str, key: str | None, time_field: str, silence: float) -> None:
        self._url = url
        self._key = key
        self._time_field = time_field
        self._silence = silence
        # Whether the last `read` reached the present, rather than a break or an end.
        self.caught_up = False

    def read(
        self, deadline: float, headers: Mapping[str, str] | None = None
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each event and its id, if any. `deadline` is on the monotonic clock."""
        self.caught_up = False
        with self._connect(headers or {}) as response:
            present, event_id = float("inf"), ""
            with contextlib.suppress(KeyError, TypeError, ValueError):
                present = email.utils.parsedate_to_datetime(response.headers["Date"]).timestamp()
            for line in self._lines(response, deadline):
                name, _, value = line.partition(b":")
                if name == b"id":
                    event_id = value.strip().decode(errors="replace")
                elif name == b"data" and (fields := _object(value)):
                    if (seconds_of(fields.get(self._time_field)) or 0) > present + 1:
                        self.caught_up = True
                        return
                    yield event_id, fields
                    event_id = ""

    def _connect(self, headers: Mapping[str, str]) -> requests.Response:
        try:
            response = requests.get(
                self._url,
                auth=bearer(self._key),
                headers={"User-Agent": USER_AGENT, **headers},
                timeout=(5, self._silence),
                stream=True,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise ProviderError(f"reading the log failed ({type(error).__name__})") from None
        if response.status_code != 200:
            response.close()
            raise ProviderError(f"reading the log failed (HTTP {response.status_code})")
        return response

    def _lines(self, response: requests.Response, deadline: float) -> Iterator[bytes]:
        pending, size, heard_at = bytearray(), 0, time.monotonic()
        try:
            for chunk in response.iter_content(1 << 16):
                pending += chunk
                size += len(chunk)
                if b"\n" in chunk:
                    *complete, pending = pending.split(b"\n")
                    yield from map(bytes, complete)
                heard_at = time.monotonic()
                if size > _MOST_BYTES or heard_at > deadline:
                    return
        except requests.RequestException:
            self.caught_up = time.monotonic() - heard_at >= 0.9 * self._silence


def _object(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}
