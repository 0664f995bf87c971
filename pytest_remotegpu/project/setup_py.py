"""What can be learned from a setup.py without running it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from .syntax import nodes_of, sources_of, strings_in


class SetupPy:
    def __init__(self, text: str) -> None:
        self.text = text
        self._nodes = nodes_of(text)

    def strings(self) -> list[str]:
        """Every short string, since the requirements may be put together in code."""
        return strings_in(self._nodes)

    def keys(self) -> Iterator[str]:
        """Every string that is used as the key of a dictionary."""
        for node in self._nodes:
            if isinstance(node, ast.Dict):
                yield from strings_in(node.keys)
            elif isinstance(node, ast.Subscript):
                yield from strings_in([node.slice])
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
            found += strings_in(ast.walk(assigned[0] if len(assigned) == 1 else value))
        return found

    def files_read_for(self, argument: str, folder: Path) -> list[str]:
        """The requirements files from which code computes an argument of `setup`.

        A path is often joined from a folder and a file name, so each pair of strings is tried.
        """
        strings = strings_in(sources_of(self._arguments(argument), self._nodes))
        words = [w for w in strings if re.fullmatch(r"[\w./-]+", w)]
        names = [word for word in words if word.endswith((".txt", ".in"))]
        if not names and "requirements.txt" in self.strings():
            names = ["requirements.txt"]
        paths = (f"{parent}/{name}".lstrip("/") for name in names for parent in ("", *words))
        return [path for path in dict.fromkeys(paths) if (folder / path).is_file()]
