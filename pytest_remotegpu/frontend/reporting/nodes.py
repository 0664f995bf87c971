"""Stand-ins for the tests that exist only on the machines, and for their files and classes.

They are made from the node ids, so nothing of the project is imported.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from ...protocol.items import Item

_PARENTS = pytest.StashKey[dict[str, pytest.Collector]]()
# What is nested deeper than this is taken for a part of the test's name.
_MOST_CLASSES = 20


class _TreeLine:
    """A line of the tree that `--collect-only` prints."""

    def __init__(self, path: tuple[tuple[str, str], ...]) -> None:
        self._path = path
        self.obj = type("Documented", (), {"__doc__": path[-1][1]}) if path[-1][1] else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TreeLine) and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)

    def __str__(self) -> str:
        return self._path[-1][0]


class RemoteFile(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


@functools.lru_cache(1)
def _statements(path: Path) -> list[ast.stmt]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        return ast.parse(path.read_bytes()).body if path.is_file() else []
    return []


class RemoteClass(pytest.Class):
    def collect(self) -> list[pytest.Item]:
        return []

    @functools.cached_property
    def obj(self) -> type:
        """An empty class in which `inspect` finds the real one's line. VS Code asks in that way."""
        names, root = self.nodeid.split("::")[1:], self.config.rootpath
        is_source = self.path.suffix == ".py" and self.path.is_relative_to(root)
        body = _statements(self.path) if is_source and ".." not in self.path.parts else []
        for name in names:
            found = [each for each in body if isinstance(each, ast.ClassDef) and each.name == name]
            if not found:
                raise AttributeError(f"{self.nodeid} exists only on the machines")
            body, decorators = found[0].body, found[0].decorator_list
            line = decorators[0].lineno if decorators else found[0].lineno
        module = ModuleType(f"<stand-in for {self.nodeid}>")
        module.__file__, sys.modules[module.__name__] = str(self.path), module
        where = {"__module__": module.__name__, "__qualname__": ".".join(names)}
        return type(self.name, (), {**where, "__firstlineno__": line})


class RemoteItem(pytest.Item):
    test: Item
    # As in `pytest.Function`: the name without parameters, and those if it has any.
    originalname: str
    callspec: SimpleNamespace

    def runtest(self) -> None:
        raise RuntimeError(f"{self.nodeid} can run only on a remote machine")

    def reportinfo(self) -> tuple[Any, int | None, str]:
        return self.config.rootpath / self.test.path, self.test.line, self.test.domain

    def listchain(self) -> list[Any]:
        tree = self.test.tree
        if not tree:
            return super().listchain()
        return [self.session, *(_TreeLine(tree[: end + 1]) for end in range(len(tree)))]


def _parent(session: pytest.Session, file: str, classes: list[str]) -> pytest.Collector:
    known, nodeid = session.stash.setdefault(_PARENTS, {}), "::".join([file, *classes])
    if nodeid not in known:
        known[nodeid] = (
            RemoteClass.from_parent(_parent(session, file, classes[:-1]), name=classes[-1])
            if classes
            else RemoteFile.from_parent(session, path=session.config.rootpath / file, nodeid=file)
        )
    return known[nodeid]


def make_item(session: pytest.Session, test: Item) -> RemoteItem:
    file, _, rest = test.nodeid.partition("::")
    address, bracket, parameters = rest.partition("[")
    *classes, function = address.split("::", _MOST_CLASSES)
    parent = _parent(session, file or test.path, classes)
    name = function + bracket + parameters or test.domain or file
    item = RemoteItem.from_parent(parent, name=name, nodeid=test.nodeid)
    item.test, item.originalname = test, function
    if parameters and file.endswith(".py"):
        item.callspec = SimpleNamespace(id=parameters.removesuffix("]"), params={})
    return item
