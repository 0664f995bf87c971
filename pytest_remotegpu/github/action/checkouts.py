"""The job's checkouts, and the repository that they come from, as git shows them."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from ...errors import UsageError
from ...project.git import git, refusal_of_owner, run_git
from ..event import variable

_FETCH_TIMEOUT_S = 600


def workspace() -> Path:
    return Path(variable("WORKSPACE")).absolute()


def _is_checkout(folder: Path) -> bool:
    """A submodule is part of the checkout around it, since that one's files choose it."""
    marker = folder / ".git"
    return marker.is_dir() or (marker.is_file() and b"/modules/" not in marker.read_bytes())


def checkout_of(folder: Path) -> Path:
    """The top of the innermost checkout that holds `folder`; without one, the workspace.

    No symbolic link in the workspace is followed, since it may be a fork's.
    """
    folder, start = Path(os.path.abspath(folder)), workspace()
    top = start
    if not folder.is_relative_to(start):
        top = folder = folder.resolve()
        start = Path(folder.anchor)
    for part in folder.relative_to(start).parts:
        start /= part
        if os.path.islink(start) or not os.path.isdir(start):
            break
        if _is_checkout(start):
            top = start
    return top.resolve()


def head_of(tree: Path) -> str | None:
    """None where there is no git, as when actions/checkout has had to download an archive."""
    return git(tree, "rev-parse", "-q", "--verify", "HEAD") if _is_checkout(tree) else None


def origin_of(tree: Path) -> str | None:
    """The `owner/name` that the checkout was cloned from, if that is on this GitHub server."""
    host = re.escape(urlsplit(variable("SERVER_URL")).hostname or "")
    url = git(tree, "config", "remote.origin.url") or ""
    found = re.search(rf"[/@]{host}(?::\d+)?[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", url, re.I)
    return found[1] if found else None


def allow_other_owner(tree: Path, config_file: Path) -> dict[str, str]:
    """The variables that let git read a checkout that belongs to another user.

    In a container job it belongs to the host's user, and the exemption that actions/checkout gives
    itself ends with its step. Before 2.38, git takes `safe.directory` only from a config file.
    """
    if not refusal_of_owner(tree):
        return {}
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    named = os.environ.get("GIT_CONFIG_GLOBAL")
    usual = [named] if named else [f"{folder}/git/config", "~/.gitconfig"]
    included = "".join(f"path = {json.dumps(each, ensure_ascii=False)}\n" for each in usual)
    # `*` covers the submodules too.
    config_file.write_text(f"[include]\n{included}[safe]\ndirectory = *\n")
    return {"GIT_CONFIG_GLOBAL": str(config_file)}


class Remote:
    """A repository on this GitHub server, reached with the job's token."""

    def __init__(self, repository: str, token: str, scratch: Path) -> None:
        """git runs in `scratch`, where no checkout's config adds a second token."""
        self._url = f"{variable('SERVER_URL')}/{repository}"
        self._scratch = scratch
        login = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        self._variables = {
            "GIT_CONFIG_COUNT": str(index + 1),
            f"GIT_CONFIG_KEY_{index}": f"http.{self._url}.extraHeader",
            f"GIT_CONFIG_VALUE_{index}": f"Authorization: basic {login}" if token else "",
            "GIT_LFS_SKIP_SMUDGE": "1",
        }

    def _git(self, *args: str) -> str:
        code, output, errors = run_git(
            self._scratch, *args, timeout=_FETCH_TIMEOUT_S, **self._variables
        )
        if code:
            reason = errors.strip().rpartition("\n")[2] if code != 127 else "git did not run"
            raise UsageError(f"{self._url} cannot be read ({reason}).")
        return output

    def branches_and_tags(self) -> dict[str, str]:
        """Commits by the full name of their ref."""
        lines = self._git("ls-remote", "--heads", "--tags", self._url).splitlines()
        return {name: sha for sha, name in map(str.split, lines)}

    def fetch(self, commits: Sequence[str], depth: int) -> None:
        """Into the repository that `scratch` is."""
        self._git("fetch", "-q", "--no-tags", f"--depth={depth}", self._url, *commits)

    def clone(self, branch: str, target: Path) -> None:
        """The files of a branch, or of the default branch if `branch` is empty."""
        which = [f"--branch={branch}"] if branch else []
        self._git("clone", "-q", "--depth=1", *which, self._url, str(target))
