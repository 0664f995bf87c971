"""The `job` of a run report, from which `remotegpu rerun` runs it again."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
from collections.abc import Mapping
from typing import Any

from ..paths import state_folder
from ..project.changes import digest_of_changes
from ..project.git import git
from .arguments import relative
from .job import Job

_KEY_BYTES = 32


def describe_job(job: Job) -> dict[str, Any]:
    layout = job.layout
    inside = layout.here.is_relative_to(layout.root)
    tests_this_tree = job.source.live
    return {
        "args": job.arguments.forwarded,
        "folder": relative(layout.here, layout.root) if inside else str(layout.here),
        "root": str(layout.root),
        "rootdir": relative(layout.rootdir, layout.here),
        "commit": git(layout.root, "rev-parse", "-q", "--verify", "HEAD"),
        "changes": digest_of_changes(layout.root) if tests_this_tree else "",
        "repo": None,
        **_describe_profiles(job),
    }


def _describe_profiles(job: Job) -> dict[str, Any]:
    described: dict[str, dict[str, Any]] = {
        name: {"image": profile.provider.image, "install": profile.recipe.install}
        for name, profile in job.profiles.items()
    }
    if "" in described:
        return described[""]
    for name, profile in described.items():
        profile["settings"] = job.settings.of_profile(name)
    return {"image": None, "install": None, "profiles": described}


def _key(create: bool) -> bytes:
    path = state_folder() / "seal-key"
    with contextlib.suppress(OSError):
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(os.urandom(_KEY_BYTES))
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def seal(job: Mapping[str, Any], create: bool = True) -> str | None:
    """A mark that only this user on this computer can give to a job."""
    key = _key(create)
    text = json.dumps({**job, "seal": None}, sort_keys=True)
    return hmac.new(key, text.encode(), "sha256").hexdigest() if len(key) == _KEY_BYTES else None


def ran_here(job: Mapping[str, Any]) -> bool:
    expected = seal(job, create=False)
    return expected is not None and job.get("seal") == expected
