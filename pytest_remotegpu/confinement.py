"""Keeps this process inside a tree that nobody has vouched for, such as a fork's checkout.

A tree can lead a reader outside in two ways. Its symbolic links are dealt with once, by
`remove_links_out`, after which any path inside the tree can be read or written. Paths that are
written in its files, such as `-r ../../x` in a requirements file, are checked as they are read:
`settings.read_text` calls `check_readable`, which does nothing until `confine` has been called.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError

# The tree, then the files of our own that may be read too. Empty while nothing is confined.
_allowed: list[Path] = []


def confine(tree: Path, *own_files: Path) -> None:
    """Holds for the rest of the process."""
    _allowed[:] = [path.resolve() for path in (tree, *own_files)]


def is_outside(path: Path) -> bool:
    """Whether the process is confined, and `path` is not among what it may read."""
    if not _allowed:
        return False
    real = Path(os.path.realpath(path))
    inside = next((each for each in _allowed if real.is_relative_to(each)), None)
    return inside is None or _is_in_git_folder(real.relative_to(inside))


def check_readable(path: Path) -> None:
    if is_outside(path):
        raise UsageError(
            f"The project names {path}, which is not one of its files. "
            "A checkout that is not trusted may name only its own. Remove that reference."
        )


def _is_in_git_folder(relative: Path) -> bool:
    """`.git` belongs to the runner: it can hold a token, and its config can run commands."""
    return any(part.lower() == ".git" for part in relative.parts)


def _stays_inside(target: Path, depth: int) -> bool:
    """Whether a link that lies `depth` folders deep goes up no further than that, then only down.

    If that holds for every link, it holds for every chain of them, so none has to be resolved.
    """
    down = list(itertools.dropwhile(lambda part: part == "..", target.parts))
    return not (
        target.is_absolute()
        or ".." in down
        or len(target.parts) - len(down) > depth
        or _is_in_git_folder(target)
    )


def _links_out(tree: Path) -> Iterator[Path]:
    pending = [(tree, 0)]
    while pending:
        folder, depth = pending.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                if not _stays_inside(Path(os.readlink(entry)), depth):
                    yield Path(entry)
            elif entry.is_dir() and entry.name != ".git":
                pending.append((Path(entry), depth + 1))


def remove_links_out(tree: Path) -> list[str]:
    """Delete the symbolic links that could lead out of `tree`, and return their names."""
    try:
        links = sorted(_links_out(tree))
        for link in links:
            link.unlink()
    except OSError as error:
        raise UsageError(f"The links in {tree} cannot be checked: {error}.") from None
    return [link.relative_to(tree).as_posix() for link in links]
