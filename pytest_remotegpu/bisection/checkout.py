"""A second checkout of the user's repository, which only reads the first."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import RemoteGpuError
from ..project.git import git, run_git
from ..project.worktree import patterns
from ..results.model import Commit
from ..text import one_line

_TIMEOUT_S = 600


class CheckoutFailed(RemoteGpuError):
    pass


def _git(folder: Path, *args: str) -> str:
    # The user's hooks are for the user's checkout.
    no_hooks = ("-c", f"core.hooksPath={os.devnull}")
    code, output, errors = run_git(folder, *no_hooks, *args, timeout=_TIMEOUT_S)
    if code:
        raise CheckoutFailed(f"git {args[0]} failed in {folder.name}: {one_line(errors)}")
    return output.removesuffix("\n")


def _borrow(source: Path, path: Path) -> None:
    """Make `path` a repository with the objects, tags and remotes of `source`, and no files.

    `git clone --shared` does not share with a shallow repository, and renames the remote branches.
    """
    path.mkdir(parents=True, exist_ok=True)
    theirs, ours = source / _git(source, "rev-parse", "--git-common-dir"), path / ".git"
    hashes = _git(source, "rev-parse", "--show-object-format")
    _git(path, "init", "-q", "--template=", f"--object-format={hashes}")
    (ours / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects") + b"\n")
    if (theirs / "shallow").exists():
        shutil.copy(theirs / "shallow", ours)
    _git(
        path,
        "fetch",
        "-q",
        str(theirs),
        "+refs/tags/*:refs/tags/*",
        "+refs/remotes/*:refs/remotes/*",
    )
    for entry in (git(source, "config", "--local", "-z", "--get-regexp", r"^remote\.") or "").split(
        "\0"
    ):
        name, _, value = entry.partition("\n")
        if name:
            _git(path, "config", "--add", name, value)
    _git(path, "config", "lfs.storage", str(theirs / "lfs"))


def _submodules(path: Path) -> Iterator[tuple[str, str]]:
    """The folder and the commit of each."""
    for entry in _git(path, "ls-files", "-z", "--stage").split("\0"):
        if entry.startswith("160000 "):
            yield entry.partition("\t")[2], entry.split()[1]


def _switch(source: Path, path: Path, commit: str, kept: Sequence[str] = ()) -> None:
    _git(path, "checkout", "-q", "--force", "--detach", commit)
    _git(path, "clean", "-qffdx", *(f"--exclude={pattern}" for pattern in kept))
    for name, wanted in _submodules(path):
        # One that the user has not checked out stays empty, as it does in any run.
        if not (source / name / ".git").exists():
            continue
        if not (path / name / ".git").exists():
            _borrow(source / name, path / name)
        if git(path / name, "cat-file", "-e", wanted) is None:
            _git(path / name, "fetch", "-q", "--depth=1", "origin", wanted)
        _switch(source / name, path / name, wanted)


class Checkout:
    def __init__(self, source: Path, scratch: Path) -> None:
        """`source` is the top folder of the user's checkout. Builds may depend on its name."""
        self.source, self.path = source, scratch.resolve() / "checkout" / source.name
        self._untracked: list[str] = []
        _borrow(source, self.path)

    def moved(self, path: Path) -> Path:
        """What a path in the user's checkout is in this one."""
        return self.path / path.resolve().relative_to(self.source)

    def include(self, root: Path, globs: Sequence[str]) -> None:
        """Give every commit today's copy of the untracked files that `include` names."""
        names = _git(root, "ls-files", "-z", "--others").split("\0") if globs else []
        for name in patterns(globs, "`include`").match_files(names):
            if os.path.islink(root / name) or os.path.isfile(root / name):
                copy = self.moved(root) / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.unlink(missing_ok=True)
                shutil.copy2(root / name, copy, follow_symlinks=False)
        # `git clean` spares these patterns, which go by the top folder and not by `root`.
        prefix = "".join(f"{part}/" for part in self.moved(root).relative_to(self.path).parts)
        self._untracked = [
            f"/{prefix}{glob.removeprefix('./').lstrip('/')}" if "/" in glob.rstrip("/") else glob
            for glob in globs
        ]

    def switch_to(self, commit: str) -> None:
        """Files that do not differ keep their times, so a kept machine is sent only the others."""
        _switch(self.source, self.path, commit, self._untracked)

    def describe(self, commit: str) -> Commit:
        shown = _git(self.path, "log", "-1", "--no-show-signature", "--format=%aN%n%s", commit)
        author, _, subject = shown.encode(errors="replace").decode().partition("\n")
        return {"id": commit, "author": one_line(author), "subject": one_line(subject)}
