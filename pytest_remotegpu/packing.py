"""Python source made small for its journey to a machine."""

from __future__ import annotations

import ast
import io
import itertools
import tokenize


def strip_source(source: str) -> str:
    """Without comments, docstrings, annotations of functions, blank lines or wide indents.

    Text is cut out rather than regenerated: `ast.unparse` may use syntax that is newer than the
    machine's Python. The source must be ASCII, with no indented multi-line strings that matter.
    """
    starts = [0, 0, *itertools.accumulate(map(len, source.splitlines(True)))]

    def begin(node: ast.expr | ast.stmt | ast.arg) -> int:
        return starts[node.lineno] + node.col_offset

    def end(node: ast.expr | ast.stmt | ast.arg) -> int:
        return starts[node.end_lineno or 0] + (node.end_col_offset or 0)

    edits: list[tuple[int, int, str]] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(
            node
        ):
            filler = "pass" if len(node.body) == 1 else ""
            edits.append((begin(node.body[0]), end(node.body[0]), filler))
        if isinstance(node, ast.FunctionDef) and node.returns:
            edits.append((source.rindex(" ->", 0, begin(node.returns)), end(node.returns), ""))
        if isinstance(node, ast.arg) and node.annotation:
            edits.append((begin(node) + len(node.arg), end(node), ""))
        if isinstance(node, ast.AnnAssign) and node.value:
            edits.append((end(node.target), end(node.annotation), ""))
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line = starts[token.start[0]]
            edits.append((line + token.start[1], line + token.end[1], ""))
    for start, stop, filler in sorted(edits, reverse=True):
        source = source[:start] + filler + source[stop:]
    lines = (line.rstrip() for line in source.splitlines() if line.strip())
    return "\n".join(map(_narrow, lines))


def _narrow(line: str) -> str:
    text = line.lstrip(" ")
    return " " * ((len(line) - len(text)) // 4) + text
