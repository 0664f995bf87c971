"""Follows names through a Python module's syntax tree, to read code without running it."""

from __future__ import annotations

import ast
import contextlib
import warnings
from collections.abc import Iterable, Iterator

_LONGEST_STRING = 200


def nodes_of(source: str | bytes) -> list[ast.AST]:
    """Empty if this Python cannot parse the source."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(ast.walk(ast.parse(source)))
    return []


def strings_in(nodes: Iterable[ast.AST | None]) -> list[str]:
    """The string constants that are short enough to be a name, a path or a requirement."""
    found = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [text for text in found if isinstance(text, str) and 0 < len(text) < _LONGEST_STRING]


def _names_defined_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    targets: list[ast.expr | None] = []
    if isinstance(node, ast.Assign):
        targets += node.targets
    elif isinstance(node, (ast.AnnAssign, ast.AugAssign)):
        targets.append(node.target)
    elif isinstance(node, ast.withitem):
        targets.append(node.optional_vars)
    elif isinstance(node, ast.For):
        # A loop that fills a list.
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
        targets += [each.value for each in calls if each.attr in ("append", "extend")]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def sources_of(values: Iterable[ast.AST], module: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of `values`, and of the variables and functions that they use at any depth."""
    definitions: dict[str, list[ast.AST]] = {}
    for node in module:
        for name in _names_defined_by(node):
            definitions.setdefault(name, []).append(node)
    unread = list(values)
    while unread:
        for node in ast.walk(unread.pop()):
            yield node
            if isinstance(node, ast.Name):
                unread += definitions.pop(node.id, ())
