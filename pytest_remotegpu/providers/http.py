"""HTTP for providers: a limiter per endpoint, timeouts, and retries that heed the server."""

from __future__ import annotations

import contextlib
import email.utils
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import requests
import tenacity

from ..agent.boot.packets import MAX_PACKET_BYTES
from ..errors import OfferTaken, ProviderError, UsageError
from .base import real_keys

_LONGEST_WAIT_S = 60.0
USER_AGENT = "pytest-remotegpu"

Query = dict[str, str] | list[tuple[str, str]]


def checked_key(text: str, place: str) -> str | None:
    key = text.strip()
    if key and not re.fullmatch(r"[!-~]+", key):
        raise UsageError(f"{place} holds more than a key. Leave only the key in it.")
    return key or None


def key_from(*variables: str) -> str | None:
    """The account key, from the first of these variables that has one."""
    return next(filter(None, (checked_key(os.environ.get(n, ""), n) for n in variables)), None)


def base_url(variable: str, default: str) -> str:
    base = (os.environ.get(variable) or default).strip().rstrip("/")
    if not re.fullmatch(r"https?://[^\s@]+", base):
        raise UsageError(f"{variable} must be an address like {default}.")
    return base


class Limiter:
    """A token bucket that all threads share."""

    def __init__(self, gap: float, burst: int) -> None:
        self._gap = gap
        self._slack = gap * (burst - 1)
        self._full_at = float("-inf")
        self._lock = threading.Lock()

    def reserve(self, now: float) -> float:
        """Takes a token, and returns how long to wait before using it."""
        with self._lock:
            start = max(self._full_at, now)
            self._full_at = start + self._gap
            return max(0.0, start - self._slack - now)

    def hold_back(self, now: float, seconds: float) -> None:
        """After a 429: blocks all calls for `seconds`, and empties the bucket."""
        with self._lock:
            self._full_at = max(self._full_at, now + seconds + self._slack)


@dataclass(frozen=True)
class Answer:
    status: int
    # Empty unless the body is a JSON object.
    data: dict[str, Any]
    text: str
    retry_after: float | None
    headers: Mapping[str, str] = field(default_factory=dict)
    # None unless the body is a JSON array.
    items: list[Any] | None = None

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_refusal(self) -> bool:
        """The request has had no effect. After a 408 or a 5xx, it may have."""
        return 300 <= self.status < 500 and self.status != 408

    @property
    def message(self) -> str:
        """The status and the server's error text. Other fields may hold secrets."""
        words = (self.data.get(key) for key in ("error", "msg", "message", "detail"))
        reason = ": ".join(str(each) for each in words if each)
        plain = "" if self.text.lstrip().startswith(("{", "<", "[")) else self.text.strip()
        reason = reason or self.headers.get("X-Error-Message") or plain
        return f"HTTP {self.status} {reason}"[:400].strip()


def _parse(response: requests.Response) -> Answer:
    parsed, headers, wait = None, response.headers, None
    with contextlib.suppress(ValueError):
        parsed = json.loads(response.content)
    data = parsed if isinstance(parsed, dict) else {}
    # As in `"minute";r=0;t=12`: the seconds until each exhausted quota resets.
    resets = re.findall(r";\s*r=0;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    reset = max(map(int, resets), default=None) if response.status_code == 429 else None
    for hint in (reset, data.get("retry_after"), headers.get("Retry-After")):
        with contextlib.suppress(TypeError, ValueError):
            wait = max(0.0, float(hint))  # type: ignore[arg-type]
    text = response.content.decode(errors="replace")
    items = parsed if isinstance(parsed, list) else None
    return Answer(response.status_code, data, text, wait, headers, items)


def _wait(state: tenacity.RetryCallState) -> float:
    assert state.outcome
    hint = None if state.outcome.failed else state.outcome.result().retry_after
    backoff = tenacity.wait_random_exponential(multiplier=0.5, min=0.1, max=10)
    return backoff(state) if hint is None else float(hint)


def _heed_rate_limit(answer: Answer, limiter: Limiter) -> None:
    if answer.status == 429 and (answer.retry_after or 0) <= _LONGEST_WAIT_S:
        limiter.hold_back(time.monotonic(), answer.retry_after or 0)


def bearer(key: str | None) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    """For `auth`, so that a .netrc entry cannot take the key's place."""

    def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
        if key:
            request.headers["Authorization"] = f"Bearer {key}"
        return request

    return authorize


class Http:
    def __init__(self, base: str, key: str | None, debug: Callable[[str], None]) -> None:
        self.base = base
        self.key = key
        self._debug = debug
        # How far the server's clock is ahead of ours.
        self.clock_offset: float | None = None

    @property
    def secrets(self) -> tuple[str, ...]:
        return real_keys(self.key)

    def now(self) -> float:
        """By the server's clock, once it has answered."""
        return time.time() + (self.clock_offset or 0.0)

    def call(
        self,
        method: str,
        path: str,
        limiter: Limiter,
        *,
        query: Query | None = None,
        body: object = None,
        once: threading.Event | None = None,
        timeout: float = 15.0,
    ) -> Answer:
        """Returns any HTTP answer, and raises ProviderError if there is none.

        A call that must take effect only `once` is repeated only after a 429, and is not sent
        at all once that event is set.
        """
        pause: Callable[[float], Any] = once.wait if once else time.sleep

        def attempt() -> Answer:
            pause(limiter.reserve(time.monotonic()))
            if once and once.is_set():
                raise OfferTaken("the run has ended")
            answer = self._send(method, path, query, body, timeout)
            _heed_rate_limit(answer, limiter)
            return answer

        def worth_repeating(state: tenacity.RetryCallState) -> bool:
            assert state.outcome
            if state.outcome.failed:
                failed = isinstance(state.outcome.exception(), ProviderError)
                return failed and not once and state.attempt_number < 4
            answer: Answer = state.outcome.result()
            if answer.status == 429:
                is_brief = (answer.retry_after or 0) <= _LONGEST_WAIT_S
                return is_brief and "quota" not in answer.text and state.attempt_number < 8
            return answer.status >= 500 and not once and state.attempt_number < 4

        return tenacity.Retrying(retry=worth_repeating, wait=_wait, sleep=pause)(attempt)

    def open_stream(
        self, path: str, limiter: Limiter, query: Query | None, silence: float
    ) -> requests.Response:
        """A GET whose body the caller reads as it comes, and closes. It is not retried."""
        time.sleep(limiter.reserve(time.monotonic()))
        response = self._request("GET", path, query, None, silence, stream=True)
        if response.status_code == 200:
            return response
        with response, contextlib.suppress(requests.RequestException):
            _heed_rate_limit(_parse(response), limiter)
        raise ProviderError(f"reading the log failed (HTTP {response.status_code})")

    def _request(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: object,
        timeout: float,
        stream: bool = False,
    ) -> requests.Response:
        self._debug(f"> {method} {path} {_outline(query or body or '')}")
        try:
            # No session: if the server had closed a reused connection, a create would be unclear.
            return requests.request(
                method,
                self.base + path,
                params=query,
                json=body,
                auth=bearer(self.key),
                headers={"User-Agent": USER_AGENT},
                timeout=(5, timeout),
                allow_redirects=False,
                stream=stream,
            )
        except requests.RequestException as error:
            self._debug(f"< {type(error).__name__}")
            raise ProviderError(f"no answer from {self.base} ({type(error).__name__})") from None

    def _send(
        self, method: str, path: str, query: Query | None, body: object, timeout: float
    ) -> Answer:
        response = self._request(method, path, query, body, timeout)
        if self.clock_offset is None:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                date = email.utils.parsedate_to_datetime(response.headers["Date"])
                offset = date.timestamp() + 0.5 - time.time()
                # The header has whole seconds, so a small difference is only its rounding.
                self.clock_offset = offset if abs(offset) > 2 else 0.0
        answer = _parse(response)
        self._debug(f"< {answer.status} {_outline(answer.data) if answer.data else answer.message}")
        return answer


class PlainTransport:
    """Posts the HTTP link's requests to a proxy, which may want a `key` of its own."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self._url = url
        self._session = requests.Session()
        self._session.auth = bearer(key)
        self._session.headers.update(
            {"User-Agent": USER_AGENT, "Content-Type": "application/octet-stream"}
        )

    def __call__(self, body: bytes) -> bytes:
        try:
            with self._session.post(
                self._url, body, timeout=(10, 30), allow_redirects=False, stream=True
            ) as response:
                if response.status_code != 200:
                    raise ProviderError(f"its proxy answers HTTP {response.status_code}")
                return _content(response, MAX_PACKET_BYTES)
        except requests.RequestException as error:
            raise ProviderError(f"no answer from its proxy ({type(error).__name__})") from None


def _content(response: requests.Response, most_bytes: int) -> bytes:
    content = bytearray()
    for chunk in response.iter_content(1 << 16):
        content += chunk
        if len(content) >= most_bytes:
            break
    return bytes(content)


def download(url: str, most_bytes: int = 16 << 20) -> str | None:
    """A public file, fetched without the key; None while it is not there."""
    try:
        with requests.get(url, timeout=(5, 15), stream=True) as response:
            if response.status_code != 200:
                return None
            return _content(response, most_bytes).decode(errors="replace")
    except requests.RequestException:
        return None


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        private = ("key", "token", "secret", "login", "email", "env", "url", "onstart", "args")
        return {
            name: "***" if any(word in name.lower() for word in private) else _redacted(each)
            for name, each in value.items()
        }
    return [_redacted(each) for each in value[:3]] if isinstance(value, list) else value


def _outline(value: object) -> str:
    return json.dumps(_redacted(value))[:1500] if value else ""
