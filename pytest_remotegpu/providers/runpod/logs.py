"""A pod's log, from a stream of events that never ends, and may break or start over."""

from __future__ import annotations

import time
from collections import Counter

from ...errors import ProviderError
from ..api import seconds_of
from ..events import EventStream
from ..http import Http, Limiter

_SILENCE_S = 2.0
_LONGEST_S = 20.0
_CONNECTIONS = 4
# 2020-01-01. Without `since`, only the last lines would come.
_FROM_THE_START = 1_577_836_800.0


def read_log(http: Http, limiter: Limiter, pod: str, source: str) -> str:
    """After a break, it resumes a second before the last line, and drops what it has seen.

    An event's id may be a timestamp that many lines share, so it is no key and no safe cursor.
    """
    stream = EventStream(http, limiter, "ts", _SILENCE_S, _LONGEST_S)
    # In order of arrival: each line's timestamp, its text, and which repeat of those two it is.
    lines: dict[tuple[str, str, int], None] = {}
    latest = _FROM_THE_START
    for _ in range(_CONNECTIONS):
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(latest - 1))
        repeats: Counter[tuple[str, str]] = Counter()
        try:
            for event in stream.read(f"/v2/pods/{pod}/logs", {"source": source, "since": since}):
                line = str(event.get("ts")), str(event.get("line") or "")
                repeats[line] += 1
                lines[(*line, repeats[line])] = None
                latest = max(latest, seconds_of(event.get("ts")) or 0)
        except ProviderError:
            if not lines:
                raise
        if stream.caught_up or stream.out_of_time:
            break
    return "\n".join(text for _, text, _ in lines)
