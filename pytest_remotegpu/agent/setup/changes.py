"""Finds what has been created, changed or deleted in a folder between two moments."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
from collections.abc import Container, Iterable
from pathlib import Path

# By path from the top folder: a folder's mode, or the mode, size and times of anything else.
Stamps = dict[str, list[int]]

_NOT_ENTERED = (".git", "__pycache__")
_MARKS_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


def scan(top: str, enter: Container[str] = ()) -> Stamps:
    """Lists each folder before its content, and follows no link.

    Repositories, bytecode and environments are listed without their content, unless in `enter`.
    """
    stamps: Stamps = {}
    folders = [""]
    for folder in folders:
        try:
            statuses = {
                entry.name: entry.stat(follow_symlinks=False)
                for entry in os.scandir(os.path.join(top, folder))
            }
        except OSError:
            continue
        if folder and folder not in enter and statuses.keys() & _MARKS_AN_ENVIRONMENT:
            continue
        for base, status in statuses.items():
            name = f"{folder}/{base}" if folder else base
            stamps[name] = [status.st_mode]
            if not stat.S_ISDIR(status.st_mode):
                stamps[name] += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            elif base not in _NOT_ENTERED or name in enter:
                folders.append(name)
    return stamps


def differences(before: Stamps, after: Stamps) -> set[str]:
    """The files and folders that were created, changed or deleted."""
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def folders_above(names: Iterable[str]) -> set[str]:
    """Every folder on the way to these paths, without the top one."""
    folders: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return folders


def is_same(one: Path, other: Path) -> bool:
    """Whether both exist, with one mode and content."""
    with contextlib.suppress(OSError):
        if one.lstat().st_mode == other.lstat().st_mode:
            if one.is_symlink():
                return os.readlink(one) == os.readlink(other)
            filecmp.clear_cache()  # It goes by size and time.
            return filecmp.cmp(one, other, False)
    return False


def remove(path: Path) -> None:
    """Whatever is there, also if a test has taken its permissions away. It follows no link."""
    if path.is_symlink() or not path.is_dir():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(0o700)
        for inner in list(path.iterdir()):
            remove(inner)
        path.rmdir()
