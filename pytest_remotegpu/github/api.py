"""Keeps one comment on a pull request up to date."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import requests
import tenacity

from ..errors import RemoteGpuError

# GitHub takes 65,536 characters.
ROOM = 60_000
_PER_PAGE = 100


class CommentFailed(RemoteGpuError):
    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, CommentFailed) and (error.status or 500) >= 500


_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(multiplier=0.5),
    reraise=True,
)


class Comments:
    def __init__(self, token: str, pull_request: int) -> None:
        self._token = token
        self._issues = f"/repos/{os.environ.get('GITHUB_REPOSITORY')}/issues"
        self._thread = f"{self._issues}/{pull_request}/comments"

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # As `auth`, so that a .netrc entry cannot take its place.
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        try:
            response = requests.request(
                method,
                os.environ.get("GITHUB_API_URL", "") + path,
                json=body and {"body": body},
                auth=self._authorize,
                headers={"Accept": "application/vnd.github+json"},
                timeout=(5, 15),
            )
            if response.ok:
                return response.json()
        except (requests.RequestException, ValueError) as error:
            raise CommentFailed(f"GitHub gave no usable answer ({type(error).__name__}).") from None
        refused = response.status_code in (401, 403, 404)
        advice = " The job needs the permission `pull-requests: write`." if refused else ""
        raise CommentFailed(
            f"GitHub answered HTTP {response.status_code}.{advice}", response.status_code
        )

    def _all(self) -> Iterator[Any]:
        for number in itertools.count(1):
            page = self._call("GET", f"{self._thread}?per_page={_PER_PAGE}&page={number}")
            if not isinstance(page, list):
                raise CommentFailed("GitHub's list of comments is no list.")
            yield from page
            if len(page) < _PER_PAGE:
                return

    def _is_ours(self, comment: Any) -> bool:
        """Anyone can post our marker, and could later rewrite the results under it."""
        author = comment.get("user") or {}
        if author.get("type") == "Bot":
            return True
        try:
            return bool(author.get("login") == self._call("GET", "/user")["login"])
        except CommentFailed as error:
            if _may_pass(error):
                raise
            return False  # An app's token, such as the workflow's own, has no user.

    # Each attempt lists again, so a post whose answer was lost is found and not repeated.
    @_patiently
    def keep(self, identity: str, run: int, text: str) -> None:
        body = f"<!-- remotegpu {identity} run {run} -->\n\n{text}"
        for comment in self._all():
            found = re.match(rf"<!-- remotegpu {identity} run (\d+) -->", comment.get("body") or "")
            if found and self._is_ours(comment):
                # A run that a newer one has cancelled may end after it.
                if int(found[1]) <= run:
                    self._call("PATCH", f"{self._issues}/comments/{comment['id']}", body)
                return
        self._call("POST", self._thread, body)
