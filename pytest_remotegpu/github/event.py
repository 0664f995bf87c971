"""What started the workflow. Any field of the payload may be missing."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path


def _field(payload: object, path: str) -> str:
    for name in path.split("."):
        payload = payload.get(name) if isinstance(payload, dict) else None
    return str(payload) if isinstance(payload, (str, int)) else ""


@dataclass(frozen=True)
class Event:
    name: str
    # For a pull request its head, which people know, and not the merge commit that is tested.
    commit: str
    pull_request: int | None
    from_fork: bool
    by_dependabot: bool
    on_default_branch: bool
    run_url: str


def read_event() -> Event:
    def variable(name: str) -> str:
        return os.environ.get(f"GITHUB_{name}", "")

    try:
        payload = json.loads(Path(variable("EVENT_PATH")).read_bytes())
    except (OSError, ValueError):
        payload = {}
    name, repository, run = variable("EVENT_NAME"), variable("REPOSITORY"), variable("RUN_ID")
    number = _field(payload, "pull_request.number")
    # What cannot be shown to be ours, such as a deleted fork, counts as a fork.
    head = _field(payload, "pull_request.head.repo.full_name")
    from_fork = name.startswith("pull_request") and head != repository
    default_branch = f"refs/heads/{_field(payload, 'repository.default_branch')}"
    # Other events may run under the default branch's name while they test something else.
    tests_its_ref = name in ("push", "workflow_dispatch", "repository_dispatch")
    server = variable("SERVER_URL")
    return Event(
        name=name,
        commit=_field(payload, "pull_request.head.sha") or variable("SHA"),
        pull_request=int(number) if number.isdecimal() else None,
        from_fork=from_fork,
        by_dependabot=variable("ACTOR") == "dependabot[bot]",
        on_default_branch=name == "schedule"
        or (tests_its_ref and variable("REF") == default_branch),
        run_url=f"{server}/{repository}/actions/runs/{run}" if server and run else "",
    )
