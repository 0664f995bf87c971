"""Vast's serverless calls: those of the account's API, and those of the router."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable
from typing import Any

from ...errors import KeyRefused, ProviderError
from ..api import Row
from ..http import Answer, Http, Limiter, base_url, download
from ..vast.api import VastApi

TOKEN_PREFIX = "remotegpu-token-"
_CONSOLE_URL = "https://console.vast.ai"
_ROUTER_URL = "https://run.vast.ai"
# Vast's thresholds for these paths are 3 or 4 seconds. The router's are not published.
_ACCOUNT_GAP_S = 4
_ROUTER_GAP_S = 0.1
_BURST = 4
_CREDENTIALS = re.compile(rf'({TOKEN_PREFIX}|"signature": ")[^"]*')


class ServerlessApi(VastApi):
    def __init__(self, debug: Callable[[str], None]) -> None:
        super().__init__(lambda line: debug(_CREDENTIALS.sub(r"\1***", line)))
        # As in Vast's command line, a custom VAST_URL is the router's address too.
        usual = _ROUTER_URL if self.http.base == _CONSOLE_URL else self.http.base
        self.router = base_url("VAST_SERVERLESS_URL", usual)
        self._router_limiter = Limiter(_ROUTER_GAP_S, _BURST)

    def _account(self, method: str, kind: str, item: str = "", **options: Any) -> Answer:
        name = f"{method} {kind}"
        self._limiters.setdefault(name, Limiter(_ACCOUNT_GAP_S, _BURST))
        answer = self._call(name, method, f"/api/v0/{kind}/{item}", **options)
        if kind == "workergroups" and answer.status == 404:
            # Vast's specification calls the path `workergroups`, and its command line `autojobs`.
            return self._call(name, method, f"/api/v0/autojobs/{item}", **options)
        return answer

    def _list(self, kind: str, field: str, none: str, query: dict[str, str]) -> list[Row]:
        answer = self._account("GET", kind, query=query)
        rows = answer.data.get(field)
        if answer.status == 200 and isinstance(rows, list):
            return [row for row in rows if isinstance(row, dict)]
        if answer.status in (200, 400, 404) and re.search(none, answer.message, re.IGNORECASE):
            return []
        raise ProviderError(f"listing {kind} failed ({answer.message})")

    def endpoints(self) -> list[Row]:
        return self._list("endptjobs", "results", r"\bno endpoint", {"client_id": "me"})

    def workergroups(self) -> list[Row]:
        return self._list("workergroups", "results", r"\bno (worker|auto)", {"client_id": "me"})

    def templates(self, names: list[str]) -> list[Row]:
        """The result also has other people's public templates with these names."""
        query = {"select_cols": '["*"]', "select_filters": json.dumps({"name": {"in": names}})}
        return self._list("template", "templates", r"\bno templates", query)

    def add(self, kind: str, fields: Row) -> Row:
        """It is not retried after an unclear answer, since that could create two."""
        answer = self._account("POST", kind, body=fields, once=threading.Event(), timeout=30)
        if answer.status != 200 or not answer.data.get("success"):
            raise ProviderError(f"adding to {kind} failed ({answer.message})")
        return answer.data

    def delete_endpoint(self, number: int) -> list[str]:
        """Returns the workers that Vast could not destroy with it."""
        answer = self._account("DELETE", "endptjobs", f"{number}/", timeout=60)
        if answer.status == 200 and answer.data.get("success"):
            failed = answer.data.get("failed_workers") or []
            return [str(each) for each in failed if str(each).isdecimal()]
        # An unknown id is a 400, as is the repeat of a request whose answer was lost.
        if all(row.get("id") != number for row in self.endpoints()):
            return []
        raise ProviderError(f"deleting the endpoint failed ({answer.message})")

    def delete_template(self, number: int) -> None:
        answer = self._account("DELETE", "template", body={"template_id": number})
        if answer.status != 200 or not answer.data.get("success"):
            raise ProviderError(f"deleting the template failed ({answer.message})")

    def root_certificate(self) -> str:
        url = f"{self.http.base}/static/jvastai_root.cer"
        if not (certificate := download(url, 1 << 16)):
            raise ProviderError(f"Vast's root certificate could not be fetched from {url}")
        return certificate

    def _ask_router(self, path: str, key: str, body: Row) -> Answer:
        router = Http(self.router, key, self._debug)
        answer = router.call("POST", path, self._router_limiter, body={**body, "api_key": key})
        if answer.status in (401, 403):
            raise KeyRefused(
                f"Vast's router refused the key ({answer.message}). "
                "Make a new key, with the rights listed in docs/providers/vast-serverless.md"
            )
        return answer

    def route(self, endpoint: str, endpoint_key: str, cost: int, request: int) -> Row:
        """A grant for one worker if it has a `url`, and otherwise a place in the queue."""
        body = {"endpoint": endpoint, "cost": cost, "request_idx": request, "replay_timeout": 60.0}
        answer = self._ask_router("/route/", endpoint_key, body)
        if answer.status != 200 or not answer.data:
            raise ProviderError(f"routing failed ({answer.message})")
        return answer.data

    def workers(self, endpoint: int) -> list[Row]:
        answer = self._ask_router("/get_endpoint_workers/", self.key or "", {"id": endpoint})
        if answer.status != 200 or answer.items is None:
            why = answer.data.get("error_msg") or answer.message
            raise ProviderError(f"listing the endpoint's workers failed ({why})")
        try:
            return [{**row, "id": int(row["id"])} for row in answer.items]
        except (ValueError, TypeError, KeyError):
            raise ProviderError("listing the endpoint's workers gave a row without an id") from None
