"""Decides whether a checkout holds only what the repository's own writers have put there."""

from __future__ import annotations

import re
from pathlib import Path

from ...errors import RemoteGpuError
from ...project.git import git
from ..api import GitHub
from ..event import Event, PullRequest, variable
from .checkouts import Remote, head_of, origin_of

_QUEUE = "gh-readonly-queue/"
_OVERRIDE = "If it holds no fork's files, set `trusted: true`."


def reason_to_distrust(
    stated: bool | None,
    event: Event,
    pull: PullRequest | None,
    tree: Path,
    token: str,
    scratch: Path,
) -> str | None:
    """None for a trusted checkout. `stated` is the input `trusted`, and `pull` is `pull-request`.

    `trusted: true` settles what would have to be looked up, but never makes a known fork trusted.
    """
    if event.from_fork or (pull and pull.from_fork):
        return "It is for a pull request from a fork."
    if stated is not None:
        return None if stated else "The input `trusted` is false."
    if pull:
        return None
    github = GitHub(token)
    try:
        if event.name == "merge_group" and (reason := _fork_in_queue(event, github)):
            return reason
        if event.commented_on and github.pull_request(event.commented_on).from_fork:
            return "It is for a pull request from a fork."
        return _foreign_commit(event, tree, token, scratch)
    except RemoteGpuError as error:
        return f"Where it comes from cannot be looked up. {error} {_OVERRIDE}"


def _fork_in_queue(event: Event, github: GitHub) -> str | None:
    """A merge group also holds the entries ahead of it, and its payload names none of them."""
    queued = github.branches(f"{_QUEUE}{event.base_branch}/")
    if variable("REF") not in queued:
        return "Its merge group has left the queue, so what it holds cannot be looked up."
    for ref in queued:
        found = re.search(r"/pr-(\d+)-\w+$", ref)
        if not found or github.pull_request(int(found[1])).from_fork:
            return "The merge queue holds a pull request from a fork."
    return None


def _foreign_commit(event: Event, tree: Path, token: str, scratch: Path) -> str | None:
    """Under any event, a workflow can check out another commit than the event's own."""
    head, origin = head_of(tree), origin_of(tree)
    if not (head and origin) or head in event.commits:
        return None
    if origin.lower() != variable("REPOSITORY").lower() and GitHub(token).is_fork(origin):
        return f"It is a clone of the fork {origin}. {_OVERRIDE}"
    refs = Remote(origin, token, scratch).branches_and_tags()
    refs = {name: sha for name, sha in refs.items() if not name.startswith(f"refs/heads/{_QUEUE}")}
    # A branch may have moved on since the checkout, or the commit may be an earlier one of it.
    holding = git(tree, "for-each-ref", "--contains=HEAD", "--format=%(refname)", "refs/remotes")
    names = (holding or "").replace("refs/remotes/origin/", "refs/heads/").split()
    if head in refs.values() or not refs.keys().isdisjoint(names):
        return None
    return f"Its commit {head[:7]} is not known to be on a branch or tag of {origin}. {_OVERRIDE}"
