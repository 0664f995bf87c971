"""RunPod's REST API, version 2."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, SoldOut
from ..api import MOST_PAGES, Row, has_id
from ..http import Answer, Http, Limiter, base_url, key_from
from . import KEY_VARIABLE
from .logs import read_log


class RunpodApi:
    def __init__(self, debug: Callable[[str], None]) -> None:
        self.key = key_from(KEY_VARIABLE)
        # RunPod's own tools want a path in this variable.
        base = re.sub("/(v2|graphql)$", "", base_url("RUNPOD_API_URL", "https://api.runpod.io"))
        self.http = Http(base, self.key, debug)
        # An account may make about 60 calls a minute and 3,000 an hour. Deletes have a limiter
        # of their own, so that they never queue behind listings and logs.
        self._limiter = Limiter(1.5, 15)
        self._deletes = Limiter(1.0, 16)

    def _call(self, method: str, path: str, **options: Any) -> Answer:
        if not self.key:
            raise KeyRefused(
                "No RunPod key was found. Set RUNPOD_API_KEY to a key that may manage pods"
            )
        limiter = self._deletes if method == "DELETE" else self._limiter
        answer = self.http.call(method, "/v2" + path, limiter, **options)
        # On a create, 403 is about one pool of GPUs. A page of HTML is the CDN's, not RunPod's.
        if answer.status == 401 or (answer.status == 403 and method != "POST" and answer.data):
            raise KeyRefused(
                f"RunPod refused the key in RUNPOD_API_KEY ({_message(answer)}). "
                "Make a new key that may read and write pods"
            )
        return answer

    def gpus(self, cloud: str, count: int, least_cuda: str | None) -> list[Row]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": cloud, "count": str(count)}
        if least_cuda:
            query["minCudaVersion"] = least_cuda
        return _rows(self._call("GET", "/catalog/gpus", query=query), "gpus")

    def create(self, request: Row, cancelled: threading.Event) -> Row:
        answer = self._call("POST", "/pods", body=request, once=cancelled, timeout=30)
        if answer.succeeded and has_id(answer.data):
            return answer.data
        message = _message(answer)
        # Only the wording tells a lack of capacity from a broken rule, and that may change.
        if answer.status in (400, 403):
            raise SoldOut(f"RunPod gave no {request['gpu']['id']} ({message})")
        if answer.status == 429:
            raise OfferTaken(f"RunPod is busy ({message})")
        if answer.is_refusal:
            advice = ". Add credit on its billing page" if answer.status == 402 else ""
            raise RentingRefused(f"RunPod refused to rent ({message}){advice}")
        raise ProviderError(message)

    def pods(self) -> list[Row]:
        pods: dict[str, Row] = {}
        query: dict[str, str] = {}
        for _ in range(MOST_PAGES):
            answer = self._call("GET", "/pods", query=query)
            for row in _rows(answer, "pods"):
                if not has_id(row):
                    raise ProviderError("listing pods gave an id that cannot be one")
                pods[row["id"]] = row
            paging = answer.data.get("pagination")
            if not isinstance(paging, dict) or not paging.get(
                "hasNextPage", paging.get("nextCursor")
            ):
                return list(pods.values())
            cursor = paging.get("nextCursor")
            if not cursor or str(cursor) == query.get("cursor"):
                break
            query = {"cursor": str(cursor)}
        raise ProviderError("listing pods does not come to an end")

    def log(self, pod: str, source: str) -> str:
        return read_log(self.http, self._limiter, pod, source)

    def delete(self, pod: str) -> None:
        answer = self._call("DELETE", f"/pods/{pod}", timeout=10)
        if answer.status != 404 and not answer.succeeded:
            raise ProviderError(f"deleting {pod} failed ({_message(answer)})")


def _message(answer: Answer) -> str:
    errors = answer.data.get("errors")
    more = f": {'; '.join(map(str, errors))}" if errors and isinstance(errors, list) else ""
    return (answer.message + more)[:400]


def _rows(answer: Answer, field: str) -> list[Row]:
    rows = answer.data.get(field)
    if answer.status != 200 or not isinstance(rows, list):
        raise ProviderError(f"listing {field} failed ({_message(answer)})")
    if not all(isinstance(row, dict) and row.get("id") for row in rows):
        raise ProviderError(f"listing {field} gave a row without an id")
    return rows
