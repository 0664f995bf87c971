"""A job's log, from a stream of server-sent events that starts over on each connection."""

from __future__ import annotations

import contextlib
import email.utils
import json
import time
from collections.abc import Iterator

import requests

from ...errors import ProviderError
from ..http import bearer
from ..jobs import seconds_of

_SILENCE_S = 3.0
_MOST_BYTES = 128 << 20
_LONGEST_S = 45.0
_CONNECTIONS = 3
_PAUSE_S = 0.25


def read_log(url: str, token: str | None, has_ended: bool) -> str:
    """A snapshot. A stream that closes proves nothing, so a last log is read several times."""
    lines: list[str] = []
    failure = None
    deadline = time.monotonic() + _LONGEST_S
    for attempt in range(_CONNECTIONS if has_ended else 1):
        time.sleep(attempt * _PAUSE_S)
        try:
            with _connect(url, token) as response:
                again = list(_lines(response, deadline))
        except ProviderError as error:
            failure = error
            continue
        lines = max(lines, again, key=len)
        if time.monotonic() > deadline:
            break
    if failure and not lines:
        raise failure
    return "\n".join(lines)


def _connect(url: str, token: str | None) -> requests.Response:
    try:
        response = requests.get(
            url, auth=bearer(token), timeout=(5, _SILENCE_S), stream=True, allow_redirects=False
        )
    except requests.RequestException as error:
        raise ProviderError(f"reading the log failed ({type(error).__name__})") from None
    if response.status_code != 200:
        response.close()
        raise ProviderError(f"reading the log failed (HTTP {response.status_code})")
    return response


def _lines(response: requests.Response, deadline: float) -> Iterator[str]:
    """Until the stream ends, breaks, falls silent, or catches up with the present."""
    present = float("inf")
    with contextlib.suppress(KeyError, TypeError, ValueError):
        present = email.utils.parsedate_to_datetime(response.headers["Date"]).timestamp()
    for event in _events(response, deadline):
        with contextlib.suppress(LookupError, TypeError, ValueError):
            fields = json.loads(event.removeprefix(b"data:"))
            text = str(fields["data"])
            if (seconds_of(fields.get("timestamp")) or 0) > present + 1:
                return
            if text and not text.startswith("===== Job started"):
                yield text


def _events(response: requests.Response, deadline: float) -> Iterator[bytes]:
    pending, size = bytearray(), 0
    with contextlib.suppress(requests.RequestException):
        for chunk in response.iter_content(1 << 16):
            pending += chunk
            size += len(chunk)
            if b"\n" in chunk:
                *complete, pending = pending.split(b"\n")
                yield from (bytes(line) for line in complete if line.startswith(b"data:"))
            if size > _MOST_BYTES or time.monotonic() > deadline:
                return
