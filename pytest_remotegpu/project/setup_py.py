"""What can be learned from a setup.py without running it."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_LONGEST_NAME = 200


def _strings(nodes: Iterable[ast.AST | None]) -> list[str]:
    found = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [text for text in found if isinstance(text, str) and 0 < len(text) < _LONGEST_NAME]


class SetupPy:
    def __init__(self, text: str) -> None:
        self.text = text
        self._nodes: list[ast.AST] = []
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            self._nodes = list(ast.walk(ast.parse(text)))

    def strings(self) -> list[str]:
        """Every short string, since the requirements may be put together in code."""
        return _strings(self._nodes)

    def keys(self) -> Iterator[str]:
        """Every string that is used as the key of a dictionary."""
        for node in self._nodes:
            if isinstance(node, ast.Dict):
                yield from _strings(node.keys)
            elif isinstance(node, ast.Subscript):
                yield from _strings([node.slice])
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
                yield from (keyword.arg for keyword in node.keywords if keyword.arg)

    def _arguments(self, name: str) -> list[ast.AST]:
        return [n.value for n in self._nodes if isinstance(n, ast.keyword) and n.arg == name]

    def _assignments(self, target: ast.AST) -> list[ast.AST]:
        return [
            node.value
            for node in self._nodes
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(target)
        ]

    def literals(self, argument: str) -> list[str]:
        """The strings in an argument of `setup`, or in a variable that is assigned just once."""
        found = []
        for value in self._arguments(argument):
            assigned = self._assignments(value)
            found += _strings(ast.walk(assigned[0] if len(assigned) == 1 else value))
        return found

    def _sources_of(self, argument: str) -> Iterator[ast.AST]:
        """The nodes of an argument, and of the variables and functions that it uses."""
        unread, seen = self._arguments(argument), set()
        while unread:
            for node in ast.walk(unread.pop()):
                yield node
                if isinstance(node, ast.Name) and node.id not in seen:
                    seen.add(node.id)
                    unread += filter(lambda each: _defines(each, node.id), self._nodes)

    def files_read_for(self, argument: str, folder: Path) -> list[str]:
        """The requirements files from which code computes an argument of `setup`.

        A path is often joined from a folder and a file name, so each pair of strings is tried.
        """
        words = [w for w in _strings(self._sources_of(argument)) if re.fullmatch(r"[\w./-]+", w)]
        names = [word for word in words if word.endswith((".txt", ".in"))]
        if not names and "requirements.txt" in self.strings():
            names = ["requirements.txt"]
        paths = (f"{parent}/{name}".lstrip("/") for name in names for parent in ("", *words))
        return [path for path in dict.fromkeys(paths) if (folder / path).is_file()]


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == name
    targets: list[ast.expr | None] = []
    if isinstance(node, ast.Assign):
        targets += node.targets
    elif isinstance(node, ast.AnnAssign):
        targets.append(node.target)
    elif isinstance(node, ast.withitem):
        targets.append(node.optional_vars)
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)
