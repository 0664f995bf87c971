"""Makes Python source small enough to travel inside a provider's create request.

The source stays readable, and all the saving happens here: `strip` removes what only people and
mypy read, `specialise` the branches that this job will not take, and `shake` whatever is then never
reached. `rename` shortens identifiers, and `text` writes the result without needless space. Each
step works on syntax trees, and the output is valid on Python 3.9 whichever Python runs the packer.
"""

from __future__ import annotations

import ast
import posixpath
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from .rename import shorten_names
from .shake import drop_unused
from .specialise import specialise
from .strip import erase_types, strip
from .text import write

__all__ = ["minify", "strip_source"]


def strip_source(source: str) -> str:
    """One module without its comments, docstrings and annotations. Every name stays."""
    return write(strip(ast.parse(source)))


def _imported(package: Path, path: str, tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            parts = [path, *[".."] * node.level, *(node.module or "").split(".")]
            base = posixpath.normpath(posixpath.join(*parts))
            for name in (base, *(f"{base}/{alias.name}" for alias in node.names)):
                if (package / f"{name}.py").is_file():
                    yield f"{name}.py"


def _reachable(
    package: Path, programs: Collection[str], trees: Mapping[str, ast.Module]
) -> set[str]:
    found, unread = set(), list(programs)
    while unread:
        if (path := unread.pop()) not in found:
            found.add(path)
            unread += _imported(package, path, trees[path])
    return found


class _Trees(dict[str, ast.Module]):
    """Each module, stripped and specialised when it is first asked for."""

    def __init__(self, package: Path, known: Mapping[str, object]) -> None:
        self._package, self._known = package, known

    def __missing__(self, path: str) -> ast.Module:
        tree = self[path] = strip(ast.parse((self._package / path).read_text("utf-8")))
        specialise(tree, self._known)
        return tree


def minify(
    package: Path, programs: Collection[str], entries: Collection[str], known: Mapping[str, object]
) -> dict[str, str]:
    """These modules of a package and all that they import relatively, by path.

    Only the names in `entries`, pytest's hooks and fixtures, and the attributes that the code names
    are sure to survive: a method that only a library calls does not. A parameter keeps its name if
    some call passes a keyword of that name, so no call may build such keywords from strings.
    """
    every = _Trees(package, known)
    trees = [every[path] for path in _reachable(package, programs, every)]
    erase_types(trees)
    drop_unused(trees, entries)
    paths = sorted(_reachable(package, programs, every))
    shorten_names([every[path] for path in paths], entries)
    return {path: write(every[path]) for path in paths}
