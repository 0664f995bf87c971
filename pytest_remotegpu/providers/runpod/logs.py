"""A pod's log, from a stream of events that never ends, and may break or start over."""

from __future__ import annotations

import time

from ...errors import ProviderError
from ..events import EventStream
from ..http import Http

_SILENCE_S = 2.0
_LONGEST_S = 20.0
_CONNECTIONS = 4
# Without `since`, only the last lines would come.
_FROM_THE_START = "since=2020-01-01T00:00:00Z"


def read_log(http: Http, key: str | None, pod: str, source: str) -> str:
    url = f"{http.base}/v2/pods/{pod}/logs?source={source}&{_FROM_THE_START}"
    stream = EventStream(url, key, "ts", _SILENCE_S)
    deadline = time.monotonic() + _LONGEST_S
    lines: dict[object, str] = {}
    resume: dict[str, str] = {}
    for _ in range(_CONNECTIONS):
        try:
            for event_id, event in stream.read(deadline, resume):
                lines[event_id or len(lines)] = str(event.get("line") or "")
                if event_id and event_id.isascii() and event_id.isprintable():
                    resume = {"Last-Event-ID": event_id}
        except ProviderError:
            if not lines:
                raise
        if stream.caught_up or time.monotonic() > deadline:
            break
    return "\n".join(lines.values())
