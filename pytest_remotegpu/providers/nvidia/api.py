"""The HTTP API of NVIDIA Cloud Tasks."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import Any

from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ..api import MOST_PAGES, Row, has_id
from ..http import Answer, Http, Limiter, base_url, key_from

# In the order of a task's life, so that one which moves on between two listings is in the second.
LIVE = ("QUEUED", "LAUNCHED", "RUNNING")
_ENDED = re.compile("COMPLETED|CANCELED|ERRORED|EXCEEDED_.*")
_AT_THE_CAP = re.compile("in-flight|max(imum)? number of .*tasks", re.IGNORECASE)
_SCOPES = "launch_task, list_tasks, task_details, cancel_task, list_events and list_results"


class TooManyTasks(RentingRefused):
    """The account has as many live tasks as it may."""


def has_ended(task: Row) -> bool:
    return bool(_ENDED.fullmatch(str(task.get("status"))))


class TasksApi:
    def __init__(self, organisation: str | None, debug: Callable[[str], None]) -> None:
        if organisation and not re.fullmatch(r"\w[\w-]*", organisation, re.ASCII):
            raise UsageError(f"`account` is not an NGC organisation's name: {organisation!r:.80}")
        host = "https://api.ngc.nvidia.com" if organisation else "https://api.nvct.nvidia.com"
        root = f"/v2/orgs/{organisation}/nvct" if organisation else "/v1/nvct"
        self.key = key_from("NGC_API_KEY")
        self.http = Http(base_url("NGC_CLI_API_URL", host) + root, self.key, debug)
        # NVIDIA states no limit. Reading results must not keep a cancel waiting.
        self._limiters = {"GET": Limiter(0.05, 100), "POST": Limiter(0.05, 100)}

    def _call(self, method: str, path: str, **options: Any) -> Answer:
        if not self.key:
            raise KeyRefused(f"No NGC key was found. Set NGC_API_KEY to a key with {_SCOPES}")
        answer = self.http.call(method, "/tasks" + path, self._limiters[method], **options)
        if answer.status in (401, 403):
            raise KeyRefused(
                f"NVIDIA refused the key in NGC_API_KEY ({answer.message}). "
                f"It needs the scopes {_SCOPES}, and `account` must be its organisation"
            )
        return answer

    def create(self, request: Row, cancelled: threading.Event) -> Row:
        answer = self._call("POST", "", body=request, once=cancelled, timeout=30)
        if answer.status == 429:
            raise OfferTaken(f"NVIDIA is busy ({answer.message})")
        if answer.status == 400 and _AT_THE_CAP.search(answer.message):
            raise TooManyTasks(
                f"the account may have no more live tasks ({answer.message}). Wait for one to end"
            )
        if answer.is_refusal:
            raise RentingRefused(
                f"NVIDIA refused the task ({answer.message}). Check `instance-type` and `image`"
            )
        return _task(answer, "creating the task")

    def task(self, task_id: str) -> Row | None:
        answer = self._call("GET", f"/{task_id}")
        return None if answer.status == 404 else _task(answer, "reading the task")

    def live_tasks(self) -> list[Row]:
        """By status, since the list of all tasks holds the account's whole history."""
        rows = [row for status in LIVE for row in self._pages("", "tasks", status=status)]
        if not all(map(has_id, rows)):
            raise ProviderError("listing tasks gave a row without an id")
        return list({row["id"]: row for row in rows}.values())

    def cancel(self, task_id: str) -> None:
        answer = self._call("POST", f"/{task_id}/cancel", timeout=10)
        # A task that has ended meanwhile cannot be cancelled.
        if answer.status != 200 and (task := self.task(task_id)) and not has_ended(task):
            raise ProviderError(f"cancelling failed ({answer.message})")

    def events(self, task_id: str) -> list[str]:
        rows = self._pages(f"/{task_id}/events", "events")
        rows.sort(key=lambda row: str(row.get("createdAt")))
        return [str(row.get("message") or "") for row in rows]

    def results(self, task_id: str) -> list[Row]:
        return self._pages(f"/{task_id}/results", "results")

    def _pages(self, path: str, field: str, **query: str) -> list[Row]:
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
