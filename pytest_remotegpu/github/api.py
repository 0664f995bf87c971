"""The calls that the action makes to GitHub's REST API."""

from __future__ import annotations

import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import requests
import tenacity

from ..errors import RemoteGpuError
from .event import PullRequest, field, variable

# In bytes. GitHub takes 65,536 characters.
LARGEST_COMMENT = 60_000
_PER_PAGE = 100


class ApiError(RemoteGpuError):
    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        # Whether the same call may succeed later. With no status, there was no usable answer.
        self.is_transient = (status or 500) >= 500


_retrying = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.is_transient),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(multiplier=0.5),
    reraise=True,
)


class GitHub:
    """The workflow's repository. Methods raise `ApiError`."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._repository = f"/repos/{variable('REPOSITORY')}"

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # Passed as `auth`, so that a .netrc entry cannot take its place.
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _send(self, method: str, path: str, needs: str, **body: str) -> requests.Response:
        """`needs` is the permission to suggest if the call is refused."""
        try:
            response = requests.request(
                method,
                variable("API_URL") + path,
                json=body or None,
                auth=self._authorize,
                headers={"Accept": "application/vnd.github+json"},
                timeout=(5, 15),
            )
        except (requests.RequestException, ValueError) as error:
            raise ApiError(f"GitHub did not answer ({type(error).__name__}).") from None
        status = response.status_code
        if not response.ok:
            advice = (
                f" The job needs the permission `{needs}`." if status in (401, 403, 404) else ""
            )
            raise ApiError(f"GitHub answered HTTP {status}.{advice}", status)
        return response

    def _get(self, path: str, needs: str) -> Any:
        try:
            return self._send("GET", path, needs).json()
        except ValueError:
            raise ApiError("GitHub's answer is not JSON.") from None

    def _pages(self, path: str, needs: str, key: str = "") -> Iterator[Any]:
        """The items of a paged list. `key` is where each page has them, if it is an object."""
        for number in itertools.count(1):
            page = self._get(
                f"{path}{'&' if '?' in path else '?'}per_page={_PER_PAGE}&page={number}", needs
            )
            items = page.get(key) if isinstance(page, dict) else page
            if not isinstance(items, list):
                raise ApiError("GitHub's answer is not a list.")
            yield from items
            if len(items) < _PER_PAGE:
                return

    @_retrying
    def pull_request(self, number: int) -> PullRequest:
        path = f"{self._repository}/pulls/{number}"
        return PullRequest.read(self._get(path, "pull-requests: read"))

    @_retrying
    def is_fork(self, repository: str) -> bool:
        return field(self._get(f"/repos/{repository}", "contents: read"), "fork") != "False"

    @_retrying
    def branches(self, prefix: str) -> list[str]:
        """The full refs of the branches whose names start with `prefix`."""
        path = f"{self._repository}/git/matching-refs/heads/{quote(prefix)}"
        return [field(each, "ref") for each in self._get(path, "contents: read")]

    @_retrying
    def set_status(self, commit: str, **status: str) -> None:
        self._send("POST", f"{self._repository}/statuses/{commit}", "statuses: write", **status)

    @_retrying
    def latest_artifact(self, name: str, branch: str, file: str) -> bytes | None:
        """A file from the newest artifact of that name that a run on `branch` has uploaded."""

        def is_usable(artifact: object) -> bool:
            # A fork's pull request can upload any name, from a branch of any name.
            ours = field(artifact, "workflow_run.repository_id")
            return (
                field(artifact, "workflow_run.head_repository_id") == ours
                and field(artifact, "workflow_run.head_branch") == branch
                and field(artifact, "expired") == "False"
            )

        path, needs = f"{self._repository}/actions/artifacts", "actions: read"
        usable = list(filter(is_usable, self._pages(f"{path}?name={name}", needs, "artifacts")))
        if not usable:
            return None
        newest = max(usable, key=lambda artifact: field(artifact, "created_at"))
        archive = self._send("GET", f"{path}/{field(newest, 'id')}/zip", needs).content
        try:
            return zipfile.ZipFile(io.BytesIO(archive)).read(file)
        except (zipfile.BadZipFile, KeyError):
            raise ApiError(f"The artifact {name} is not an archive with {file}.") from None

    def _is_ours(self, comment: object) -> bool:
        """Anyone can post our marker, and could later rewrite the results under it."""
        if field(comment, "user.type") == "Bot":
            return True
        try:
            return field(comment, "user.login") == field(self._get("/user", ""), "login")
        except ApiError as error:
            if error.is_transient:
                raise
            return False  # An app's token, such as the workflow's own, has no user.

    @_retrying
    def keep_comment(self, pull_request: int, identity: str, run: int, text: str) -> None:
        """Post the comment that `identity` names, or update it.

        Each attempt lists the comments again, so a post whose answer was lost is not repeated.
        """
        issues, needs = f"{self._repository}/issues", "pull-requests: write"
        thread = f"{issues}/{pull_request}/comments"
        body = f"<!-- remotegpu {identity} run {run} -->\n\n{text}"
        for comment in self._pages(thread, needs):
            found = re.match(rf"<!-- remotegpu {identity} run (\d+) -->", field(comment, "body"))
            if found and self._is_ours(comment):
                # A run that a newer one has cancelled may end after it.
                if int(found[1]) <= run:
                    self._send("PATCH", f"{issues}/comments/{comment['id']}", needs, body=body)
                return
        self._send("POST", thread, needs, body=body)
