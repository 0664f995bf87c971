"""The part of a git repository that a machine gets, so that git works there as it does here.

A snapshot holds the commits back to the latest version tag, without their files; the tree of HEAD,
also without files, since the machine hashes those from the upload; and the committed content of
the files that have changed. That is enough for `git describe`, `rev-parse`, `status` and `diff`.
Hooks, remotes, the stash and the configuration stay here. `agent/setup/repository.py` restores it.
"""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .git import git, start_git

# How far back to look for the tags of a monorepo's other packages, in commits.
_MOST_COMMITS_FOR_OTHER_TAGS = 1000
_LIST_OBJECTS = ("rev-list", "--objects", "--no-object-names")
_ABSENT, _SUBMODULE = "000000", "160000"
# These decide whether a file counts as changed.
_COPIED_SETTINGS = ("core.autocrlf", "core.filemode")


def _lines(folder: Path, *args: str) -> list[str]:
    return (git(folder, *args) or "").splitlines()


@dataclass(frozen=True)
class History:
    """The commits that `git describe` needs to count the distance to the latest tags."""

    commits: list[str]
    # Those of them whose parents are left out.
    shallow: list[str]
    # By the name of the ref: its object, and the commit that this leads to. The newest is last.
    tags: dict[str, tuple[str, str]]


def recent_history(folder: Path, head: str) -> History:
    rows = (
        line.split() for line in _lines(folder, "rev-list", "--date-order", "--parents", head, "--")
    )
    parents = {commit: others for commit, *others in rows}
    order = list(parents)
    position = {commit: index for index, commit in enumerate(order)}
    fields = "--format=%(refname) %(objectname) %(*objectname)"
    rows = (line.split() for line in _lines(folder, "for-each-ref", fields, "refs/tags"))
    tags = {row[0]: (row[1], row[-1]) for row in rows if row[-1] in position}

    # `v1.2` and `lib-v0.3` are of different series. A build backend looks at one series only.
    latest: dict[str, str] = {}
    newest_first = sorted(tags.items(), key=lambda tag: position[tag[1][1]])
    for name, (_, commit) in newest_first:
        is_near = not latest or position[commit] < _MOST_COMMITS_FOR_OTHER_TAGS
        if (series := re.match(r"(.*?)\d+(\.|$)", name)) and is_near:
            latest.setdefault(series[1], commit)
    # No commit is listed before its children, so a prefix has every path between its commits.
    needed = list(latest.values())
    for commit in latest.values():
        needed += _lines(folder, "rev-list", "--boundary", head, f"^{commit}", "--")
    inner = order[: max((position[each.lstrip("-")] + 1 for each in needed), default=0)]
    commits = list(dict.fromkeys([head, *inner, *(p for each in inner for p in parents[each])]))
    kept = set(commits)
    return History(
        commits,
        commits[len(inner) :],
        {name: tag for name, tag in newest_first[::-1] if tag[1] in kept},
    )


def _changes(folder: Path, *command: str) -> Iterator[tuple[str, list[str]]]:
    """Each path of a raw diff, with its old mode, new mode, old object and new object."""
    fields = (git(folder, *command, "--raw", "-z", "--no-abbrev", "--no-renames") or "").split("\0")
    for header, path in zip(fields[0::2], fields[1::2], strict=False):
        yield path, header.lstrip(":").split()[:4]


def _matching(folder: Path, objects: Iterable[str], pattern: re.Pattern[bytes]) -> set[str]:
    """The objects whose content matches, or that the repository lacks."""
    found = set()
    with start_git(folder, "cat-file", "--batch", lines=objects, output=subprocess.PIPE) as process:
        assert process.stdout
        for header in process.stdout:
            name, *kind_and_size = header.split()
            size = int(kind_and_size[1]) + 1 if len(kind_and_size) == 2 else 0
            if not size or pattern.search(process.stdout.read(size)):
                found.add(name.decode())
    return found


def write_snapshot(
    folder: Path,
    target: Path,
    may_send: Callable[[str], bool],
    secret: re.Pattern[bytes],
    whole_history: bool,
) -> dict[str, Any] | None:
    """Writes the objects to the pack file `target`, and returns the rest of the snapshot.

    `may_send` is asked about each changed file. None if there is no commit yet, or if a commit or
    a part of the whole history matches `secret`.
    """
    head = git(folder, "rev-parse", "-q", "--verify", "HEAD^{commit}")
    if not head:
        return None
    if whole_history:
        rows = (line.split() for line in _lines(folder, "show-ref"))
        refs = {name: sha for sha, name in rows if re.match("refs/(heads|tags|remotes)/", name)}
        objects = _lines(folder, *_LIST_OBJECTS, "--branches", "--tags", "--remotes", head, "--")
        file = folder / (git(folder, "rev-parse", "--git-path", "shallow") or "")
        shallow = file.read_text().split() if file.is_file() else []
    else:
        history = recent_history(folder, head)
        refs, shallow = {name: tag[0] for name, tag in history.tags.items()}, history.shallow
        # git compares the trees at both ends of the history, even for `show -s` and `log`.
        ends = [head, *_lines(folder, "rev-parse", f"{head}^@"), *shallow]
        ends = [commit for commit in dict.fromkeys(ends) if commit in history.commits]
        trees = _lines(folder, *_LIST_OBJECTS, "--no-walk", "--filter=blob:none", *ends, "--")
        objects = [*history.commits, *refs.values(), *trees]

    staged = dict(_changes(folder, "diff-index", "--cached", head))
    sides = [(path, row[side], row[side + 2]) for path, row in staged.items() for side in (0, 1)]
    # The new side of an unstaged change is the uploaded file itself.
    sides += [(path, row[0], row[2]) for path, row in _changes(folder, "diff")]
    blobs: dict[str, list[str]] = {}
    for path, mode, sha in sides:
        blobs.setdefault(path, []).extend([] if mode in (_ABSENT, _SUBMODULE) else [sha])
    blobs = {path: shas for path, shas in blobs.items() if may_send(path)}
    unsendable = _matching(
        folder, [*objects, *(s for shas in blobs.values() for s in shas)], secret
    )
    if unsendable.intersection(objects):
        return None
    blobs = {path: shas for path, shas in blobs.items() if unsendable.isdisjoint(shas)}
    objects += [sha for shas in blobs.values() for sha in shas]
    with target.open("wb") as pack:
        unique = dict.fromkeys(objects)
        if start_git(folder, "pack-objects", "-q", "--stdout", lines=unique, output=pack).wait():
            return None
    settings = {name: git(folder, "config", name) for name in _COPIED_SETTINGS}
    # The length of a short hash follows the size of the repository, and is part of many versions.
    settings["core.abbrev"] = str(len(git(folder, "rev-parse", "--short", head) or head))
    return {
        "head": head,
        "branch": git(folder, "symbolic-ref", "-q", "HEAD"),
        "refs": refs,
        "shallow": shallow,
        "staged": [f"{row[1]} {row[3]}\t{path}" for path, row in staged.items() if path in blobs],
        "settings": {name: value for name, value in settings.items() if value},
    }
