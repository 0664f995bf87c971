"""Removes the definitions and imports that a program never uses."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

_SCOPES = (ast.Module, ast.ClassDef)


def is_called_from_outside(name: str) -> bool:
    return name.startswith(("__", "pytest_"))


def defined_name(node: ast.stmt) -> str | None:
    """The one name that a statement defines, if that is all it does."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return node.targets[0].id if isinstance(node.targets[0], ast.Name) else None
    return None


def is_fixture(node: ast.stmt) -> bool:
    """pytest finds one by its decorator."""
    return any("pytest" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))


def _optional_name(node: ast.stmt) -> str | None:
    """The name of a definition that matters only if something uses it."""
    name = defined_name(node)
    return None if not name or is_called_from_outside(name) or is_fixture(node) else name


def _names_read(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            yield each.id
        elif isinstance(each, ast.Attribute):
            yield each.attr


def _prune(scope: ast.Module | ast.ClassDef, kept: Collection[ast.stmt]) -> None:
    scope.body = [node for node in scope.body if node in kept] or [ast.Pass()]
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            _prune(node, kept)


def drop_unused(trees: Collection[ast.Module], entries: Iterable[str]) -> None:
    """It goes by name alone, so a definition stays if any other of that name is used."""
    used, kept = set(entries), set[ast.stmt]()
    unused: defaultdict[str, list[ast.stmt]] = defaultdict(list)
    reached: list[ast.Module | ast.stmt] = [*trees]
    while reached:
        node = reached.pop()
        read: list[ast.AST] = [node]
        if isinstance(node, _SCOPES):
            read = [*node.bases, *node.decorator_list] if isinstance(node, ast.ClassDef) else []
            for each in node.body:
                name = _optional_name(each)
                (reached if not name or name in used else unused[name]).append(each)
        if isinstance(node, ast.stmt):
            kept.add(node)
        for name in {name for each in read for name in _names_read(each)} - used:
            used.add(name)
            reached += unused.pop(name, ())
    for tree in trees:
        _prune(tree, kept)
        own = set(_names_read(tree))
        for each in tree.body[:]:
            if isinstance(each, (ast.Import, ast.ImportFrom)):
                each.names = [a for a in each.names if (a.asname or a.name).split(".")[0] in own]
                if not each.names:
                    tree.body.remove(each)
