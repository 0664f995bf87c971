"""A digest of the code that is not committed, to tell later whether it is still the same."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from .git import git
from .worktree import is_environment

# Of untracked files, only code counts. The rest is mostly the output of earlier runs.
_CODE = (
    *(".py", ".pyi", ".pyx", ".toml", ".ini", ".cfg", ".lock", ".sh", ".cmake", ".rs"),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"),
)
_MOST_FILES = 5000
_LARGEST_READ = 1 << 20


def _uncommitted(root: Path) -> list[str] | None:
    changed = git(root, "diff", "HEAD", "--name-only", "--relative", "-z", "--")
    added = git(root, "ls-files", "--others", "--exclude-standard", "-z")
    if changed is None or added is None:
        return None
    code = (name for name in added.split("\0") if name.endswith(_CODE))
    return [*filter(None, changed.split("\0")), *code]


def _walk(root: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(root):
        folders[:] = [n for n in folders if n[0] != "." and not is_environment(Path(folder, n))]
        yield from (os.path.relpath(os.path.join(folder, name), root) for name in files)


def _content(path: Path) -> bytes:
    try:
        if path.is_dir():  # A submodule.
            return f"{git(path, 'rev-parse', 'HEAD')} {git(path, 'diff', 'HEAD')}".encode(
                errors="replace"
            )
        size = path.stat().st_size
        return path.read_bytes() if path.is_file() and size <= _LARGEST_READ else b"%d" % size
    except OSError:
        return b"absent"


def digest_of_changes(root: Path) -> str | None:
    """Empty for a clean checkout. Outside git all code counts. None if there is too much."""
    names = _uncommitted(root)
    if names is None:
        files = list(itertools.islice(_walk(root), 10 * _MOST_FILES + 1))
        if len(files) > 10 * _MOST_FILES:
            return None
        names = [name for name in files if name.endswith(_CODE)]
    if len(names) > _MOST_FILES:
        return None
    digest = hashlib.sha256()
    for name in sorted(names):
        digest.update(os.fsencode(name) + hashlib.sha256(_content(root / name)).digest())
    return digest.hexdigest()[:16] if names else ""
