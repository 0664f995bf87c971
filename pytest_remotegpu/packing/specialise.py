"""Removes the branches that cannot be taken, given values that are known when packing."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any

_PURE = (ast.Constant, ast.Subscript, ast.Compare, ast.Tuple, ast.cmpop, ast.expr_context)


class _Unknown(Exception):
    pass


class _Specialiser(ast.NodeTransformer):
    def __init__(self, known: Mapping[str, object]) -> None:
        self._known = known

    def _closed(self, node: Any) -> Any:
        """A copy of the expression with each known value as a plain name. Raises for any other."""
        if isinstance(node, list):
            return [self._closed(each) for each in node]
        if not isinstance(node, ast.AST):
            return node
        name = getattr(node, "id", "") or getattr(node, "attr", "")
        if name in self._known:
            return ast.Name(name, ast.Load())
        if not isinstance(node, _PURE):
            raise _Unknown
        return type(node)(**{field: self._closed(value) for field, value in ast.iter_fields(node)})

    def _truth(self, node: ast.expr) -> bool | None:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            truth = self._truth(node.operand)
            return None if truth is None else not truth
        if isinstance(node, ast.BoolOp):
            deciding, result = isinstance(node.op, ast.Or), True
            for operand in node.values:
                truth = self._truth(operand)
                if truth is deciding:
                    return deciding
                result &= truth is not None
                # What follows cannot decide in its place, since a call may have an effect.
                if any(isinstance(each, (ast.Call, ast.NamedExpr)) for each in ast.walk(operand)):
                    return None
            return not deciding if result else None
        try:
            return bool(eval(ast.unparse(self._closed(node)), dict(self._known)))
        except (_Unknown, KeyError):
            return None

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        truth = self._truth(node.test)
        return node if truth is None else node.body if truth else node.orelse

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        truth = self._truth(node.test)
        return node if truth is None else node.body if truth else node.orelse

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        ends = (n for n, each in enumerate(node.body, 1) if isinstance(each, ast.Return))
        del node.body[next(ends, len(node.body)) :]
        return node


def specialise(tree: ast.Module, known: Mapping[str, object]) -> None:
    """Each key of `known` stands for any variable or attribute of that name."""
    _Specialiser(known).visit(tree)
