"""Makes Python source small enough to travel inside a provider's create request.

The source stays readable, and all the saving happens here: `strip` removes what only people and
mypy read, `shake` removes what the program never reaches, `rename` shortens identifiers, and
`text` writes the result without needless space. Each step works on syntax trees, and the output
is valid on Python 3.9 whichever Python runs the packer.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping

from .rename import shorten_names
from .shake import drop_unused
from .strip import erase_types, strip
from .text import write

__all__ = ["minify", "strip_source"]


def strip_source(source: str) -> str:
    """One module without its comments, docstrings and annotations. Every name stays."""
    return write(strip(ast.parse(source)))


def minify(
    sources: Mapping[str, str], entries: Collection[str], libraries: Collection[str] = ()
) -> dict[str, str]:
    """A whole program, by module path. Nothing outside it may import from it.

    Only the names in `entries`, pytest's hooks and all attributes are sure to survive. A parameter
    keeps its name if some call passes a keyword of that name, so no call may build such keywords
    from strings. The modules in `libraries` promise that only this program calls their methods,
    so those that it never calls are dropped.
    """
    trees = {path: ast.parse(source) for path, source in sources.items()}
    erase_types(trees.values())
    trees = {path: strip(tree) for path, tree in trees.items()}
    drop_unused(trees, entries, libraries)
    shorten_names(trees.values(), entries)
    return {path: write(tree) for path, tree in trees.items()}
