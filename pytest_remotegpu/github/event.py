"""What started the workflow. Any field of the payload may be missing."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path


def variable(name: str) -> str:
    """One of the runner's `GITHUB_*` variables."""
    return os.environ.get(f"GITHUB_{name}", "")


def field(payload: object, path: str) -> str:
    """The text or number at a dotted path in some JSON; empty if there is none."""
    for name in path.split("."):
        payload = payload.get(name) if isinstance(payload, dict) else None
    return str(payload) if isinstance(payload, (str, int)) else ""


@dataclass(frozen=True)
class PullRequest:
    number: int | None
    head: str
    base_branch: str
    from_fork: bool

    @classmethod
    def read(cls, data: object) -> PullRequest:
        """From a payload or the API. A head that is not shown to be ours counts as a fork's."""
        number = field(data, "number")
        return cls(
            number=int(number) if number.isdecimal() else None,
            head=field(data, "head.sha"),
            base_branch=field(data, "base.ref"),
            from_fork=field(data, "head.repo.full_name") != variable("REPOSITORY"),
        )


@dataclass(frozen=True)
class Event:
    name: str
    # A pull request's head, which people know better than the merge commit that is tested.
    head: str
    # The commits that the event itself is about.
    commits: tuple[str, ...]
    pull_request: int | None
    # The pull request that was commented on, under `issue_comment`.
    commented_on: int | None
    # Whether the payload itself shows that. `action/trust.py` looks further.
    from_fork: bool
    by_dependabot: bool
    default_branch: str
    # The branch that the tested code is to be merged into, or else the default branch.
    base_branch: str
    on_default_branch: bool
    run_url: str


def read_event() -> Event:
    try:
        payload = json.loads(Path(variable("EVENT_PATH")).read_bytes())
    except (OSError, ValueError):
        payload = {}
    payload = payload if isinstance(payload, dict) else {}
    name, repository, run = variable("EVENT_NAME"), variable("REPOSITORY"), variable("RUN_ID")
    pull = PullRequest.read(payload.get("pull_request"))
    if name == "workflow_run":
        from_fork = field(payload, "workflow_run.head_repository.full_name") != repository
    else:
        from_fork = name.startswith("pull_request") and pull.from_fork
    issue = field(payload, "issue.pull_request.url") and field(payload, "issue.number")
    branch = variable("REF").removeprefix("refs/heads/")
    default_branch = branch if name == "schedule" else field(payload, "repository.default_branch")
    queued_for = field(payload, "merge_group.base_ref").removeprefix("refs/heads/")
    # Other events may run under the default branch's name while they test something else.
    tests_its_ref = name in ("schedule", "push", "workflow_dispatch", "repository_dispatch")
    server = variable("SERVER_URL")
    return Event(
        name=name,
        head=pull.head,
        commits=(variable("SHA"), pull.head, field(payload, "workflow_run.head_sha")),
        pull_request=pull.number,
        commented_on=int(issue) if issue.isdecimal() else None,
        from_fork=from_fork,
        by_dependabot=variable("ACTOR") == "dependabot[bot]",
        default_branch=default_branch,
        base_branch=pull.base_branch or queued_for or default_branch,
        on_default_branch=tests_its_ref and variable("REF") == f"refs/heads/{default_branch}",
        run_url=f"{server}/{repository}/actions/runs/{run}" if server and run else "",
    )
