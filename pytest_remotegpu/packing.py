"""Python source made small for its journey to a machine."""

from __future__ import annotations

import ast
import io
import itertools
import re
import tokenize
from collections.abc import Iterator


def strip_source(source: str) -> str:
    """Without comments, docstrings, annotations of functions, or any space that it can do without.

    Text is cut out rather than regenerated: `ast.unparse` may use syntax that is newer than the
    machine's Python. The source must be ASCII.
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
    for start, stop, filler in sorted(edits, reverse=True):
        source = source[:start] + filler + source[stop:]
    return _squeeze(source)


def _tokens(source: str) -> Iterator[tuple[int, str]]:
    """With each f-string in one piece, as Python gave them before 3.12."""
    starts = [0, 0, *itertools.accumulate(map(len, source.splitlines(True)))]
    opened: list[int] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        if kind == "FSTRING_START":
            opened.append(starts[token.start[0]] + token.start[1])
        elif kind == "FSTRING_END":
            start = opened.pop()
            if not opened:
                yield tokenize.STRING, source[start : starts[token.end[0]] + token.end[1]]
        elif not opened:
            yield token.type, token.string


def _squeeze(source: str) -> str:
    lines, line, depth = [], "", 0
    for kind, text in _tokens(source):
        depth += (kind == tokenize.INDENT) - (kind == tokenize.DEDENT)
        if kind == tokenize.NEWLINE:
            lines.append(line)
            line = ""
        elif kind in (tokenize.NAME, tokenize.NUMBER, tokenize.STRING, tokenize.OP):
            touching = re.fullmatch(r"\w[\w'\"]|['\"]{2}", line[-1:] + text[0])
            line += (" " if touching else "" if line else " " * depth) + text
    return "\n".join(lines)
