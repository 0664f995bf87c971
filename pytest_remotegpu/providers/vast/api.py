"""Vast's HTTP API: its calls, its limits, and the many shapes of its errors."""

from __future__ import annotations

import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ...settings import read_text
from ...text import format_duration
from ..api import MOST_PAGES, Row
from ..http import Answer, Http, Limiter, base_url, checked_key, download

__all__ = ["Row", "VastApi", "find_key"]

_DEFAULT_URL = "https://console.vast.ai"
# Seconds between calls. Vast lets five through at once; one is left for network jitter.
_GAPS = {"search": 6, "create": 4.5, "destroy": 3, "bulk": 3, "list": 1, "charges": 1}
_OTHER_GAP = 2
_BURST = 4
_BAD_KEY = re.compile("auth_error|invalid user key|two factor|session expired|requires login", re.I)
_LOG_UPLOAD_S = 20


def find_key() -> tuple[str | None, str]:
    """The account key, and where it was found."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vastai")
    files = (config / "vast_tfa_key", config / "vast_api_key", Path.home() / ".vast_api_key")
    variables = ("VAST_API_KEY", "VASTAI_API_KEY", "VAST_AI_API_KEY")
    places: list[str | Path] = [*variables, *filter(Path.is_file, files)]
    for place in places:
        try:
            text = os.environ.get(place, "") if isinstance(place, str) else read_text(place)
        except OSError as error:
            raise UsageError(f"The Vast key cannot be read: {error}") from None
        if key := checked_key(text, str(place)):
            return key, str(place)
    return None, ""


def make_limiters() -> dict[str, Limiter]:
    names = (*_GAPS, "logs", "ssh", "user")
    return {name: Limiter(_GAPS.get(name, _OTHER_GAP), _BURST) for name in names}


class VastApi:
    def __init__(self, debug: Callable[[str], None]) -> None:
        self.key, self._key_place = find_key()
        self.http = Http(base_url("VAST_URL", _DEFAULT_URL), self.key, debug)
        self._limiters = make_limiters()

    def _call(self, endpoint: str, method: str, path: str, **options: Any) -> Answer:
        if not self.key and endpoint != "search":
            raise KeyRefused(
                "No Vast key was found. Set VAST_API_KEY, or run `vastai set api-key`. "
                "To try the plugin without one, use --remote-gpu-provider=local"
            )
        answer = self.http.call(method, path, self._limiters[endpoint], **options)
        # A bad key can be a 404, which must never be read as "gone" or "taken".
        if answer.status == 401 or (not _succeeded(answer) and _BAD_KEY.search(answer.message)):
            raise KeyRefused(
                f"Vast refused the key from {self._key_place} ({answer.message}). "
                "Make a new key, with the rights listed in docs/security.md"
            )
        return answer

    def search(self, query: Row) -> list[Row]:
        answer = self._call("search", "POST", "/api/v0/bundles/", body=query)
        if "search_quota" in answer.text[:200]:
            reset = (
                f"in {format_duration(answer.retry_after)}"
                if answer.retry_after
                else "at 00:00 UTC"
            )
            raise ProviderError(
                f"the account's daily quota of searches is used up; it resets {reset}"
            )
        if answer.status == 400:
            raise UsageError(f"Vast refused the search ({answer.message}). Check `filter`")
        return _rows(answer, "offers", "the search")

    def create(self, offer_id: str, request: Row, cancelled: threading.Event) -> str:
        path = f"/api/v0/asks/{offer_id}/"
        answer = self._call("create", "PUT", path, body=request, once=cancelled, timeout=30)
        # Even with `success: false`, an id means that it is rented.
        if isinstance(answer.data.get("new_contract"), int):
            return str(answer.data["new_contract"])
        message = answer.message
        if answer.status < 500:
            if re.search("insufficient_credit|spend_rate_limit", message):
                raise RentingRefused(f"Vast will rent no more ({message}). See its billing page")
            if answer.status in (409, 410, 429) or re.search("no_such_ask|GPU conflict", message):
                raise OfferTaken(f"the offer is taken ({message})")
            if answer.is_refusal:
                raise RentingRefused(f"Vast refused to rent ({message})")
        raise ProviderError(message)

    def instances(self, labels: Collection[str] | None = None) -> list[Row]:
        query = {"limit": "25", "order_by": json.dumps([{"col": "id", "dir": "asc"}])}
        # A long list of labels would not fit in the URL; they are matched by the caller anyway.
        if labels and sum(map(len, labels)) < 4000:
            query["select_filters"] = json.dumps({"label": {"in": list(labels)}})
        return self._pages("list", "/api/v1/instances/", query, "instances")

    def _pages(self, endpoint: str, path: str, query: dict[str, str], field: str) -> list[Row]:
        rows: list[Row] = []
        for _ in range(MOST_PAGES):
            answer = self._call(endpoint, "GET", path, query=query)
            rows += _rows(answer, field, f"listing {field}")
            token = answer.data.get("next_token")
            if not token:
                return rows
            if token == query.get("after_token"):
                raise ProviderError(f"listing {field} repeats a page")
            query = {**query, "after_token": token}
        raise ProviderError(f"listing {field} does not come to an end")

    def destroy(self, ids: Sequence[str]) -> None:
        if len(ids) == 1:
            answer = self._call("destroy", "DELETE", f"/api/v0/instances/{ids[0]}/", timeout=10)
            if answer.status == 404 and answer.data.get("error") in (
                "no_such_instance",
                "not_found",
            ):
                return
            _require_success(answer, "destroying")
            return
        for start in range(0, len(ids), 64):
            body = {"instance_ids": [int(each) for each in ids[start : start + 64]]}
            answer = self._call("bulk", "DELETE", "/api/v0/instances/", body=body, timeout=10)
            _require_success(answer, "destroying")

    def log(self, instance_id: str) -> str:
        path = f"/api/v0/instances/request_logs/{instance_id}/"
        answer = self._call("logs", "PUT", path, body={"tail": "2000"})
        _require_success(answer, "reading the log")
        url = answer.data.get("result_url")
        deadline, pause = time.monotonic() + _LOG_UPLOAD_S, 0.1
        while isinstance(url, str) and time.monotonic() < deadline:
            text = download(url)
            if text is not None:
                return text
            time.sleep(pause)
            pause = min(2 * pause, 2)
        raise ProviderError("the host has not uploaded its log")

    def attach_key(self, instance_id: str, public_key: str) -> None:
        path = f"/api/v0/instances/{instance_id}/ssh/"
        answer = self._call("ssh", "POST", path, body={"ssh_key": public_key})
        if "already associated" not in answer.message:
            _require_success(answer, "attaching the SSH key")

    def credit(self) -> float | None:
        answer = self._call("user", "GET", "/api/v0/users/current/")
        _require_success(answer, "reading the account")
        credit, balance = answer.data.get("credit"), answer.data.get("balance")
        # `balance` stays 0 on prepaid accounts, so alone it proves nothing.
        if not isinstance(credit, (int, float)):
            return None
        return float(credit + (max(balance, 0) if isinstance(balance, (int, float)) else 0))

    def charges(self, since: float, until: float) -> list[Row]:
        days = {"day": {"gte": int(since // 86400 * 86400), "lte": int(until) + 1}}
        query = {"select_filters": json.dumps(days)}
        return self._pages("charges", "/api/v0/charges/", query, "results")


def _succeeded(answer: Answer) -> bool:
    return answer.status == 200 and answer.data.get("success") is not False


def _require_success(answer: Answer, doing: str) -> None:
    if not _succeeded(answer):
        raise ProviderError(f"{doing} failed ({answer.message})")


def _rows(answer: Answer, field: str, doing: str) -> list[Row]:
    _require_success(answer, doing)
    rows = answer.data.get(field)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ProviderError(f"{doing} gave no list ({answer.message})")
    return rows
