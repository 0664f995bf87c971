"""The HTTP API of NVIDIA Cloud Tasks."""

from __future__ import annotations

import re
import threading
import uuid
from collections.abc import Callable
from typing import Any

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ..api import MOST_PAGES, Row, has_id
from ..http import Answer, Http, Limiter, base_url, key_from
from . import KEY_VARIABLE

NGC_NAME = "[A-Za-z0-9_][A-Za-z0-9_-]*"
_ENDED = re.compile("COMPLETED|CANCELED|ERRORED|EXCEEDED_.*")
_AT_THE_CAP = re.compile("in-flight|max(imum)? number of .*tasks", re.IGNORECASE)
SCOPES = "launch_task, list_tasks, task_details, cancel_task, list_events and list_results"
# By a pattern in the server's refusal of a create: what to do about it. The first match counts.
_ADVICE = {
    "registry credential": "Store a credential for the image's registry in the account. "
    "NVIDIA needs one even for a public image",
    "upload|resultsLocation|NGC_API_KEY": "Results come back only through an upload to an NGC "
    "registry, which a self-hosted server may not support",
    "": "Check `instance-type` and `image`",
}


class TooManyTasks(RentingRefused):
    """The account is at its cap on live tasks. The published server has that cap switched off."""


def ngc_url(default: str = "https://api.ngc.nvidia.com") -> str:
    return base_url("NGC_CLI_API_URL", default)


def has_ended(task: Row) -> bool:
    return bool(_ENDED.fullmatch(str(task.get("status"))))


class TasksApi:
    def __init__(self, organisation: str | None, debug: Callable[[str], None]) -> None:
        if organisation and not re.fullmatch(NGC_NAME, organisation):
            raise UsageError(f"`account` is not an NGC organisation's name: {organisation!r:.80}")
        host = ngc_url() if organisation else ngc_url("https://api.nvct.nvidia.com")
        root = f"/v2/orgs/{organisation}/nvct" if organisation else "/v1/nvct"
        self.key = key_from(KEY_VARIABLE)
        self.http = Http(host + root, self.key, debug)
        self._debug = debug
        # NVIDIA states no rate limit. With a limiter per method, cancels never wait for reads.
        self._limiters = {"GET": Limiter(0.05, 100), "POST": Limiter(0.05, 100)}

    def _call(self, method: str, path: str, **options: Any) -> Answer:
        if not self.key:
            raise KeyRefused(f"No NGC key was found. Set NGC_API_KEY to a key with {SCOPES}")
        answer = self.http.call(method, "/tasks" + path, self._limiters[method], **options)
        if answer.status in (401, 403):
            raise KeyRefused(
                f"NVIDIA refused a key ({answer.message}). "
                f"NGC_API_KEY needs the scopes {SCOPES}, and `account` must be its organisation"
            )
        return answer

    def check_scopes(self) -> None:
        """The server checks a scope before it looks for the task, so none need exist."""
        self._call("GET", "", query={"limit": "1"})
        no_task = f"/{uuid.uuid4()}"
        for method, path in (("GET", ""), ("GET", "/results"), ("POST", "/cancel")):
            self._call(method, no_task + path)

    def accepts(self, key: str) -> bool:
        """Whether another key may list the account's tasks."""
        other = Http(self.http.base, key, self._debug)
        return other.call("GET", "/tasks", self._limiters["GET"], query={"limit": "1"}).succeeded

    def create(self, request: Row, cancelled: threading.Event) -> Row:
        try:
            answer = self._call("POST", "", body=request, once=cancelled, timeout=30)
        except KeyRefused as refusal:
            # The server tries the results key on the registry, and passes on a refusal.
            location = request["resultsLocation"]
            raise KeyRefused(f"{refusal}. Or NGC_RESULTS_KEY may not write {location}") from None
        if answer.status == 429:
            raise OfferTaken(f"NVIDIA is busy ({answer.message})")
        if answer.status == 400 and _AT_THE_CAP.search(answer.message):
            raise TooManyTasks(
                f"the account may have no more live tasks ({answer.message}). Wait for one to end"
            )
        if answer.is_refusal:
            advice = next(a for p, a in _ADVICE.items() if re.search(p, answer.message, re.I))
            raise RentingRefused(f"NVIDIA refused the task ({answer.message}). {advice}")
        return _task(answer, "creating the task")

    def task(self, task_id: str) -> Row | None:
        answer = self._call("GET", f"/{task_id}")
        return None if answer.status == 404 else _task(answer, "reading the task")

    def live_tasks(self) -> list[Row]:
        """Costs a read of the account's whole history: the server filters only after paging."""
        rows = self._pages("", "tasks")
        if not all(map(has_id, rows)):
            raise ProviderError("listing tasks gave a row without an id")
        return list({row["id"]: row for row in rows if not has_ended(row)}.values())

    def cancel(self, task_id: str) -> Row | None:
        """Returns the task, if it exists."""
        answer = self._call("POST", f"/{task_id}/cancel", timeout=10)
        if answer.status == 200:
            return answer.data["task"] if has_id(answer.data.get("task")) else None
        # A task that has ended meanwhile cannot be cancelled.
        if (task := self.task(task_id)) and not has_ended(task):
            raise ProviderError(f"cancelling failed ({answer.message})")
        return task

    def events(self, task_id: str) -> list[str]:
        rows = self._pages(f"/{task_id}/events", "events")
        rows.sort(key=lambda row: str(row.get("createdAt")))
        return [str(row.get("message") or "") for row in rows]

    def results(self, task_id: str) -> list[Row]:
        return self._pages(f"/{task_id}/results", "results")

    def _pages(self, path: str, field: str) -> list[Row]:
        query: dict[str, str] = {}
        rows: list[Row] = []
        for _ in range(MOST_PAGES):
            answer = self._call("GET", path, query={**query, "limit": "100"})
            page = answer.data.get(field)
            if answer.status != 200 or not isinstance(page, list):
                raise ProviderError(f"listing {field} failed ({answer.message})")
            if not all(isinstance(row, dict) for row in page):
                raise ProviderError(f"listing {field} gave something else")
            rows += page
            cursor = answer.data.get("cursor")
            if not cursor:
                return rows
            if cursor == query.get("cursor"):
                break
            query["cursor"] = cursor
        raise ProviderError(f"listing {field} does not come to an end")


def _task(answer: Answer, doing: str) -> Row:
    if answer.status != 200 or not has_id(answer.data.get("task")):
        raise ProviderError(f"{doing} failed ({answer.message})")
    return dict(answer.data["task"])
