"""Removes the definitions and imports that a program never uses."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping


def is_called_from_outside(name: str) -> bool:
    return name.startswith(("__", "pytest_"))


def defined_name(node: ast.stmt) -> str | None:
    """The one name that a statement defines, if that is all it does."""
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return node.targets[0].id if isinstance(node.targets[0], ast.Name) else None
    return None


def _names_read(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            yield node.id


def _drop_imports(tree: ast.Module) -> None:
    used = set(_names_read(tree))
    for node in tree.body[:]:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            node.names = [a for a in node.names if (a.asname or a.name).split(".")[0] in used]
            if not node.names:
                tree.body.remove(node)


def _drop_definitions(body: list[ast.stmt], used: Collection[str]) -> bool:
    names = ((node, defined_name(node)) for node in body)
    unused = [n for n, name in names if name and not (name in used or is_called_from_outside(name))]
    body[:] = [node for node in body if node not in unused] or [ast.Pass()]
    return bool(unused)


def drop_unused(
    trees: Mapping[str, ast.Module], entries: Collection[str], libraries: Collection[str]
) -> None:
    """It goes by name alone, so a definition stays if any other of that name is used."""
    changed = True
    while changed:
        changed = False
        for tree in trees.values():
            _drop_imports(tree)
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        imported = {node.name for node in nodes if isinstance(node, ast.alias)}
        for path, tree in trees.items():
            used = {*entries, *imported, *_names_read(tree)}
            # A module that is imported whole is used through attributes.
            if path.rpartition("/")[2].removesuffix(".py") in imported:
                used |= attributes
            changed |= _drop_definitions(tree.body, used)
            for node in tree.body if path in libraries else ():
                if isinstance(node, ast.ClassDef):
                    changed |= _drop_definitions(node.body, attributes)
