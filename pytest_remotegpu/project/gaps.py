"""Parts of a checkout that look present and are not: empty submodules and Git LFS pointers."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..text import abbreviate
from .git import git

SUBMODULE_MODE = "160000"
LFS_POINTER = b"version https://git-lfs"
LARGEST_LFS_POINTER = 300


def gaps_in_upload(root: Path, lfs_pointers: list[str]) -> Iterator[str]:
    entries = (git(root, "ls-files", "-z", "--stage") or "").split("\0")
    submodules = [entry.partition("\t")[2] for entry in entries if entry.startswith(SUBMODULE_MODE)]
    if empty := [name for name in submodules if not any((root / name).glob("*"))]:
        names = abbreviate(empty)
        yield f"Empty submodules: {names}. Run `git submodule update --init --recursive`."
    if lfs_pointers:
        yield f"Git LFS pointers, not content: {abbreviate(lfs_pointers)}. Run `git lfs pull`."


def gaps_in_clone(root: Path) -> Iterator[str]:
    if stored := (git(root, "ls-files", "-z", ":(attr:filter=lfs)") or "").strip("\0"):
        names = abbreviate(stored.split("\0"))
        yield f"A clone may have only Git LFS pointers for {names}. A live link sends the content."
