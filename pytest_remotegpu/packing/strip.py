"""Removes docstrings, annotations and whatever else exists only for type checking."""

from __future__ import annotations

import ast
from collections.abc import Collection


class _Stripper(ast.NodeTransformer):
    def __init__(self) -> None:
        self._in_class = False

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if getattr(node, "body", None) == [] and not isinstance(node, ast.Module):
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node

    def _visit_scope(self, node: ast.AST, is_class: bool) -> ast.AST:
        outer, self._in_class = self._in_class, is_class
        self.generic_visit(node)
        self._in_class = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return self._visit_scope(node, True)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self._visit_scope(node, False)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        self.generic_visit(node)
        # The annotation is what makes a field of a dataclass or a named tuple.
        # Before Python 3.11 it must be a type, which None counts as.
        if self._in_class and "ClassVar" not in ast.unparse(node.annotation):
            node.annotation = ast.Constant(None)
            return node
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        for_mypy = ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
        return None if for_mypy else self.generic_visit(node)


def strip(tree: ast.Module) -> ast.Module:
    _Stripper().visit(tree)
    return tree


class _TypeEraser(ast.NodeTransformer):
    def __init__(self, typed_dicts: Collection[str], tree: ast.Module) -> None:
        imports = (node for node in tree.body if isinstance(node, ast.ImportFrom) and node.level)
        modules = [alias.name for node in imports for alias in node.names]
        self._typed_dicts = {*typed_dicts, *(f"{m}.{n}" for m in modules for n in typed_dicts)}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name == "cast":
            return node.args[1]
        if name in self._typed_dicts:
            keys = [ast.Constant(each.arg) if each.arg else None for each in node.keywords]
            return ast.Dict([*keys], [each.value for each in node.keywords])
        return node

    def visit_Assert(self, node: ast.Assert) -> None:
        """The agent's assertions only narrow types, and are never alone in a block."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        return None if node.module == "__future__" else node


def erase_types(trees: Collection[ast.Module]) -> None:
    """Turn each call of a `TypedDict` into a plain dict, which leaves its class unused."""
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    typed_dicts = {"TypedDict"}
    while found := {
        node.name
        for node in classes
        if node.name not in typed_dicts and typed_dicts.intersection(map(ast.unparse, node.bases))
    }:
        typed_dicts |= found
    for tree in trees:
        _TypeEraser(typed_dicts, tree).visit(tree)
