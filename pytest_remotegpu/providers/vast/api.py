"""Vast's HTTP API: its calls, its limits, and the many shapes of its errors."""

from __future__ import annotations

import contextlib
import json
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ...text import format_duration
from ..api import MOST_PAGES, Row, destroy_each
from ..base import real_keys
from ..http import Answer, Http, Limiter, base_url, download
from .keys import Key, find_keys, lacks_session, raise_if_refused, succeeded

__all__ = ["Row", "VastApi"]

_DEFAULT_URL = "https://console.vast.ai"
_USER = "/api/v0/users/current/"
# Seconds between calls. Vast lets five through at once; one is left for network jitter.
_GAPS = {"search": 6, "create": 4.5, "destroy": 3, "bulk": 3, "list": 1, "charges": 1}
_OTHER_GAP = 2
_BURST = 4
_LOG_UPLOAD_S = 20


class VariablesRefused(RentingRefused):
    """Vast objects to the `env` of a create request."""


def make_limiters() -> dict[str, Limiter]:
    names = (*_GAPS, "logs", "ssh", "user")
    return {name: Limiter(_GAPS.get(name, _OTHER_GAP), _BURST) for name in names}


class VastApi:
    def __init__(self, debug: Callable[[str], None]) -> None:
        self.keys = find_keys()
        # The one in use. It changes if Vast wants a two-factor session, and another key has one.
        self._key = self.keys[0] if self.keys else None
        self.http = Http(base_url("VAST_URL", _DEFAULT_URL), self.key, debug)
        self._limiters = make_limiters()
        self._debug = debug
        self._changing_key = threading.Lock()
        self._without_session: set[Key] = set()
        # Whether a key has worked on the account yet, and that account's id, if we have seen it.
        self._is_logged_in = False
        self._user: object = None
        self._may_destroy_in_bulk = True

    @property
    def key(self) -> str | None:
        return self._key.text if self._key else None

    @property
    def secrets(self) -> tuple[str, ...]:
        return real_keys(*(key.text for key in self.keys))

    def _call(self, endpoint: str, method: str, path: str, **options: Any) -> Answer:
        if not self.key and endpoint != "search":
            raise KeyRefused(
                "No Vast key was found. Set VAST_API_KEY, or run `vastai set api-key`. "
                "To try the plugin without one, use --remote-gpu-provider=local"
            )
        while True:
            key = self._key
            answer = self.http.call(method, path, self._limiters[endpoint], **options)
            if not (key and lacks_session(answer) and self._replace(key)):
                break
        raise_if_refused(answer, key)
        self._is_logged_in |= endpoint != "search" and succeeded(answer)
        return answer

    def _replace(self, refused: Key) -> bool:
        """Go on with another key, if there is one. A new `vastai tfa login` is found too."""
        with self._changing_key:
            if self._key is not refused:
                return True  # Another thread has just done it.
            self._without_session.add(refused)
            with contextlib.suppress(UsageError):
                for key in find_keys():
                    if key not in self._without_session and self._is_for_this_account(key):
                        self.keys.append(key)
                        self.http.key, self._key = key.text, key
                        return True
            return False

    def _is_for_this_account(self, key: Key) -> bool:
        """Another account's listing would lack our machines, and we would take them to be gone."""
        if not self._is_logged_in:
            return True
        http = Http(self.http.base, key.text, self._debug)
        answer = http.call("GET", _USER, self._limiters["user"])
        return self._user is not None and succeeded(answer) and answer.data.get("id") == self._user

    @property
    def key_change(self) -> str | None:
        """Tells the user that the key in use is not the first one."""
        if not self._key or self._key is self.keys[0]:
            return None
        return (
            f"The Vast key from {self.keys[0].place} has no two-factor session, so the one from "
            f"{self._key.place} is used."
        )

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
            if answer.is_refusal and re.search(r"\benv\b", message):
                raise VariablesRefused(
                    f"Vast refused the request's variables ({message}). Those saved on the account "
                    "may count towards its limit: remove some, or use link=ssh"
                )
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
        if len(ids) > 1 and self._may_destroy_in_bulk:
            try:
                self._destroy_in_bulk(ids)
            except KeyRefused:
                # Nothing says that a key with narrow rights may use that call.
                self._may_destroy_in_bulk = False
            else:
                return
        destroy_each(ids, self._destroy_one)

    def _destroy_one(self, instance_id: str) -> None:
        path = f"/api/v0/instances/{instance_id}/"
        answer = self._call("destroy", "DELETE", path, body={}, timeout=10)
        if answer.status != 404 or answer.data.get("error") not in (
            "no_such_instance",
            "not_found",
        ):
            _require_success(answer, "destroying")

    def _destroy_in_bulk(self, ids: Sequence[str]) -> None:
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
        answer = self._call("user", "GET", _USER)
        _require_success(answer, "reading the account")
        self._user = answer.data.get("id")
        credit, balance = answer.data.get("credit"), answer.data.get("balance")
        # `balance` stays 0 on prepaid accounts, so alone it proves nothing.
        if not isinstance(credit, (int, float)):
            return None
        return float(credit + (max(balance, 0) if isinstance(balance, (int, float)) else 0))

    def saved_variables(self) -> list[str]:
        """The names of the variables that Vast puts into every container of the account."""
        answer = self._call("user", "GET", "/api/v0/secrets/")
        _require_success(answer, "reading the account's variables")
        found = answer.data.get("secrets")
        return sorted(found) if isinstance(found, dict) else []

    def charges(self, since: float, until: float) -> list[Row]:
        days = {"day": {"gte": int(since // 86400 * 86400), "lte": int(until) + 1}}
        query = {"select_filters": json.dumps(days)}
        return self._pages("charges", "/api/v0/charges/", query, "results")


def _require_success(answer: Answer, doing: str) -> None:
    if not succeeded(answer):
        raise ProviderError(f"{doing} failed ({answer.message})")


def _rows(answer: Answer, field: str, doing: str) -> list[Row]:
    _require_success(answer, doing)
    rows = answer.data.get(field)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ProviderError(f"{doing} gave no list ({answer.message})")
    return rows
