"""The repository and commit that the logs link clones. Work that it would lack is refused."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..settings import Settings
from ..text import abbreviate
from .git import git, run_git
from .repository import recent_history
from .tools import GET_GIT

_SHA = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_USER_INFO = re.compile(r"^(https?://)[^/]*@")
_OVER_SSH = re.compile(r"(?:ssh://)?[\w.-]+@([\w.-]+)(?::\d+/|[:/])(.+)")
_NEEDS_LOGIN = re.compile(
    "Authentication failed|could not read Username|not found|does not appear to be a git"
)
_MOST_TAGS = 10
_ALL_REFS = "'+refs/*:refs/remotes/origin/*'"
_USE_LIVE_LINK = "use a provider's live link (link=ssh on vast), which sends the working tree"
_WAYS_OUT = f"or name what to test with --remote-gpu-ref, or {_USE_LIVE_LINK}"


@dataclass(frozen=True)
class Commit:
    repo: str
    sha: str


def clone_command(commit: Commit, root: Path) -> str:
    """Fetches a commit into an empty folder, with enough history for `git describe`."""
    history, sha = recent_history(root, commit.sha), commit.sha
    deeper = f"--depth {len(history.commits)} --filter=blob:none" if history.tags else "--depth 1"
    steps = [
        GET_GIT,
        "git init -q",
        f"git config remote.origin.url {shlex.quote(commit.repo)}",
        # Some servers give out a commit only through a ref.
        f"{{ git fetch -q {deeper} origin {sha} || git fetch -q origin {_ALL_REFS}; }}",
        f"git checkout -qf {sha}",
        "git submodule update -q --init --recursive",
    ]
    for name, (_, tagged) in [*history.tags.items()][-_MOST_TAGS:]:
        # A tag that has not been pushed is made there.
        fetch = shlex.join(["git", "fetch", "-q", "--no-tags", "origin", f"+{name}:{name}"])
        steps.append(f"{{ {fetch} || git update-ref {shlex.quote(name)} {tagged} || true; }}")
    return " && ".join(steps)


def _github_commits() -> list[str]:
    """The commits that GitHub is sure to have: that of this run, and a pull request's head."""
    commits = [os.environ.get("GITHUB_SHA", "")]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())
        commits.append(event["pull_request"]["head"]["sha"])
    return [sha for sha in commits if isinstance(sha, str) and _SHA.fullmatch(sha)]


def _repo(settings: Settings, root: Path) -> str:
    if settings.repo:
        if _USER_INFO.match(settings.repo) or settings.repo.startswith("-"):
            raise UsageError(
                "`repo` must be a git URL without a login, since hosts can read it. "
                f"For a private repository, {_USE_LIVE_LINK}."
            )
        return settings.repo
    if os.environ.get("GITHUB_REPOSITORY"):
        server = os.environ.get("GITHUB_SERVER_URL", "https://github.com")
        return f"{server}/{os.environ['GITHUB_REPOSITORY']}"
    branch = git(root, "branch", "--show-current")
    remotes = (git(root, "remote") or "").split()
    tracked = git(root, "config", f"branch.{branch}.remote")
    remote = next((name for name in (tracked, "origin", *remotes) if name in remotes), None)
    url = remote and git(root, "remote", "get-url", remote)
    if not url:
        raise UsageError(
            f"The logs link clones your repository, and {root} has no git remote. "
            f"Push it somewhere, or set `repo`, or {_USE_LIVE_LINK}."
        )
    over_ssh = _OVER_SSH.fullmatch(url)
    return f"https://{over_ssh[1]}/{over_ssh[2]}" if over_ssh else _USER_INFO.sub(r"\1", url)


def _remote_refs(repo: str, root: Path) -> dict[str, str] | None:
    """The refs that can be seen without a login. None if the repository cannot be reached."""
    anonymous = ("-c", "credential.helper=", "-c", "core.askPass=", "-c", "http.extraHeader=")
    code, output, errors = run_git(
        root, *anonymous, "ls-remote", "--", repo, timeout=20, GIT_ASKPASS="", SSH_ASKPASS=""
    )
    if code and _NEEDS_LOGIN.search(errors):
        raise UsageError(
            f"{repo} cannot be cloned without a login, and machines get none. "
            f"Check `repo`; for a private repository, {_USE_LIVE_LINK}."
        )
    pairs = (line.split("\t", 1) for line in output.splitlines() if "\t" in line)
    return None if code else {name: sha for sha, name in pairs}


def _is_pushed(sha: str, refs: dict[str, str] | None, root: Path) -> bool:
    if sha in _github_commits() or (refs and sha in refs.values()):
        return True
    tips = list({tip for name, tip in (refs or {}).items() if not name.startswith("refs/pull/")})
    # The remote may be ahead of what was fetched, so remote-tracking branches count too.
    unpushed = git(
        root, "rev-list", "-1", "--ignore-missing", sha, "--not", "--remotes", *tips[:500]
    )
    return unpushed == ""


def _refuse_uncommitted(root: Path, is_output: Callable[[str], bool]) -> None:
    status = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    if status is None:
        raise UsageError(f"git cannot tell what is uncommitted in {root}. Set `ref`.")
    changed = [
        entry[3:]
        for entry in status.split("\0")
        if entry and not (entry.startswith("??") and is_output(entry[3:]))
    ]
    if changed:
        raise UsageError(
            "The logs link tests a pushed commit, which would leave out uncommitted work: "
            f"{abbreviate(changed)}. Commit and push it, {_WAYS_OUT}."
        )


def find_commit(settings: Settings, root: Path, is_output: Callable[[str], bool]) -> Commit:
    repo, ref = _repo(settings, root), settings.ref
    head = git(root, "rev-parse", "--verify", "-q", "HEAD")
    if head and not ref:
        _refuse_uncommitted(root, is_output)
    refs = _remote_refs(repo, root)
    if ref:
        for name in (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref):
            if refs and name in refs and (ref != "HEAD" or not head):
                return Commit(repo, refs[name])
        sha = git(root, "rev-parse", "--verify", "-q", "--end-of-options", f"{ref}^{{commit}}")
        if not sha and _SHA.fullmatch(ref):
            return Commit(repo, ref)
    else:
        sha = head or next(iter(_github_commits()), None)
    if not sha:
        what = f"no branch, tag or commit {ref}" if ref else "no commit that is checked out here"
        raise UsageError(f"{repo} has {what}. Set `ref` to one that it has.")
    if not _is_pushed(sha, refs, root):
        raise UsageError(f"Commit {sha[:10]} is not pushed to {repo}. Push it, {_WAYS_OUT}.")
    return Commit(repo, sha)
