"""Writes a syntax tree as source with the least space."""

from __future__ import annotations

import ast
import io
import itertools
import re
import tokenize
from collections.abc import Iterator


class _OldFormatStrings(ast.NodeTransformer):
    """Python 3.12 and later may write an f-string with quotes that 3.9 cannot parse."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        fields = [each for each in node.values if isinstance(each, ast.FormattedValue)]
        inside = (each for field in fields for each in ast.walk(field.value))
        if not any(isinstance(getattr(each, "value", None), (str, bytes)) for each in inside):
            return node
        arguments: list[ast.expr] = []

        def template(parts: list[ast.expr]) -> Iterator[str]:
            for part in parts:
                if isinstance(part, ast.FormattedValue):
                    arguments.append(self.visit(part.value))
                    yield "{" + ("" if part.conversion < 0 else "!" + chr(part.conversion))
                    if isinstance(part.format_spec, ast.JoinedStr):
                        yield from (":", *template(part.format_spec.values))
                    yield "}"
                else:
                    yield ast.literal_eval(part).replace("{", "{{").replace("}", "}}")

        text = ast.Constant("".join(template(node.values)))
        return ast.Call(ast.Attribute(text, "format", ast.Load()), arguments, [])


def write(tree: ast.Module) -> str:
    return _squeeze(ast.unparse(_OldFormatStrings().visit(tree)) + "\n")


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


def _logical_lines(source: str) -> Iterator[tuple[int, str]]:
    """Each line's depth and text."""
    line, depth = "", 0
    for kind, text in _tokens(source):
        depth += (kind == tokenize.INDENT) - (kind == tokenize.DEDENT)
        if kind == tokenize.NEWLINE:
            yield depth, line
            line = ""
        elif kind in (tokenize.NAME, tokenize.NUMBER, tokenize.STRING, tokenize.OP):
            touching = re.fullmatch(r"\w[\w'\"]|['\"]{2}", line[-1:] + text[0])
            line += " " * bool(touching) + text


def _is_simple(line: str) -> bool:
    return not (line.endswith(":") or line.startswith("@"))


def _squeeze(source: str) -> str:
    """Simple statements share a line, and a block that has no others joins its heading."""
    lines: list[tuple[int, str]] = []
    runs = itertools.groupby(_logical_lines(source), lambda line: (line[0], _is_simple(line[1])))
    for (depth, is_simple), run in runs:
        lines += [(depth, ";".join(text for _, text in run))] if is_simple else run
    written, depths = "", [0, *(depth for depth, _ in lines), 0]
    for place, (depth, text) in enumerate(lines):
        is_whole_block = _is_simple(text) and depths[place] < depth > depths[place + 2]
        written += text if is_whole_block else "\n" + " " * depth + text
    return written[1:]
