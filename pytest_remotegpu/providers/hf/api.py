"""The HTTP API of Hugging Face Jobs."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode, urlsplit

import requests

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ..api import MOST_PAGES, Row, has_id
from ..events import EventStream
from ..http import Answer, Http, Limiter, base_url
from .token import RENEW, Token

HARDWARE = "/api/jobs/hardware"
_ENDED = ("COMPLETED", "ERROR", "CANCELED", "DELETED")
# A free account may make 1,000 calls in each such window.
_WINDOW_S = 300
_LOG_SILENCE_S = 3.0
_LONGEST_READING_S = 45.0
_READINGS = 3
_PAUSE_S = 0.25


def status_of(job: Row) -> Row:
    return job["status"] if isinstance(job.get("status"), dict) else {}


def has_ended(job: Row) -> bool:
    """A stage that we do not know counts as live."""
    return status_of(job).get("stage") in _ENDED


class JobsApi:
    def __init__(self, namespace: str | None, debug: Callable[[str], None]) -> None:
        if namespace and not re.fullmatch(r"\w[\w.-]*", namespace, re.ASCII):
            raise UsageError(f"`account` is not a Hugging Face name: {namespace!r:.80}")
        self.token = Token()
        self.http = Http(base_url("HF_ENDPOINT", "https://huggingface.co"), self.token.value, debug)
        self.jobs_path = f"/api/jobs/{namespace or 'me'}"
        self._limiter = Limiter(0.35, 140)

    def _call(self, method: str, path: str, **options: Any) -> Answer:
        if not self.token.value and path != HARDWARE:
            raise KeyRefused(
                "No Hugging Face token was found. Set HF_TOKEN, or run `hf auth login`. "
                "The token must be allowed to start and manage Jobs"
            )
        sent = self.http.key
        answer = self.http.call(method, path, self._limiter, **options)
        if answer.status == 401 and self.token.reload() != sent:
            self.http.key = self.token.value
            answer = self.http.call(method, path, self._limiter, **options)
        if answer.status == 429 and 0 < (answer.retry_after or 0) <= _WINDOW_S:
            # `Http` does not wait this long, but no request succeeds until the window ends.
            self._limiter.hold_back(time.monotonic(), answer.retry_after or 0)
            answer = self.http.call(method, path, self._limiter, **options)
        if answer.status in (401, 403):
            advice = "It must be allowed to start and manage Jobs, for `account` if that is set"
            if answer.status == 401 and self.token.file:
                advice = f"It may have expired. {RENEW}"
            place = self.token.file or "HF_TOKEN"
            raise KeyRefused(
                f"Hugging Face refused the token from {place} ({answer.message}). {advice}"
            )
        return answer

    def hardware(self) -> list[Row]:
        return _rows(self._call("GET", HARDWARE), "listing hardware")

    def create(self, request: Row, cancelled: threading.Event) -> Row:
        answer = self._call("POST", self.jobs_path, body=request, once=cancelled, timeout=30)
        if answer.status == 429:
            raise OfferTaken(f"Hugging Face is busy ({answer.message})")
        if answer.is_refusal:
            advice = ". Add credit on its billing page" if answer.status == 402 else ""
            raise RentingRefused(f"Hugging Face refused the job ({answer.message}){advice}")
        return _job(answer, "creating the job")

    def job(self, job_id: str) -> Row | None:
        answer = self._call("GET", f"{self.jobs_path}/{job_id}")
        return None if answer.status == 404 else _job(answer, "reading the job")

    def jobs(self, *conditions: tuple[str, str]) -> list[Row]:
        rows: list[Row] = []
        query = urlencode(conditions)
        for _ in range(MOST_PAGES):
            answer = self._call("GET", f"{self.jobs_path}?{query}")
            if answer.status == 404:
                raise KeyRefused(f"Hugging Face has no such `account` ({answer.message})")
            rows += _rows(answer, "listing jobs")
            if not all(map(has_id, rows)):
                raise ProviderError("listing jobs gave a row without an id")
            links = requests.utils.parse_header_links(answer.headers.get("Link", ""))
            following = next((link["url"] for link in links if link.get("rel") == "next"), None)
            if not following:
                return list({row["id"]: row for row in rows}.values())
            # Use only the link's query, so that the token goes to no other address.
            query, previous = urlsplit(following).query, query
            if query == previous:
                break
        raise ProviderError("listing jobs does not come to an end")

    def cancel(self, job_id: str) -> None:
        """The reply for an ended job is undocumented, so after any failure its stage is read."""
        try:
            answer = self._call("POST", f"{self.jobs_path}/{job_id}/cancel", timeout=10)
            if not answer.succeeded:
                raise ProviderError(f"cancelling failed ({answer.message})")
        except ProviderError:
            if (job := self.job(job_id)) and not has_ended(job):
                raise

    def log(self, job_id: str, ended: bool) -> str:
        """An ended job's log is read several times, since a stream may close before its end."""
        path = f"{self.jobs_path}/{job_id}/logs"
        stream = EventStream(
            self.http, self._limiter, "timestamp", _LOG_SILENCE_S, _LONGEST_READING_S
        )
        readings, failure = [], ProviderError()
        for attempt in range(_READINGS if ended else 1):
            time.sleep(attempt * _PAUSE_S)
            try:
                readings.append([str(each.get("data") or "") for each in stream.read(path)])
            except ProviderError as error:
                failure = error
        if not readings:
            raise failure
        lines = max(readings, key=len)
        return "\n".join(x for x in lines if x and not x.startswith("===== Job started"))


def _job(answer: Answer, doing: str) -> Row:
    if not answer.succeeded or not has_id(answer.data):
        raise ProviderError(f"{doing} failed ({answer.message})")
    return answer.data


def _rows(answer: Answer, doing: str) -> list[Row]:
    rows = answer.items
    if answer.status != 200 or rows is None or not all(isinstance(row, dict) for row in rows):
        raise ProviderError(f"{doing} failed ({answer.message})")
    return rows
