"""What a project's files declare: requirements, extras, groups and the Python that it needs."""

from __future__ import annotations

import ast
import configparser
import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..settings import read_text, read_toml

_REQUIREMENT_FILES = (
    *("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt"),
    *("{}_requirements.txt", "requirements/{}.txt", "{}/requirements.txt"),
)


def table(data: object, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def texts(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def parse_requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    """Those that apply on a machine. pip's own options and comments are passed over."""
    machine = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    for line in lines:
        with contextlib.suppress(InvalidRequirement, ValueError):
            requirement = Requirement(line.partition(" #")[0].strip(" \\"))
            requirement.name = canonicalize_name(requirement.name)
            if not requirement.marker or requirement.marker.evaluate({**machine, "extra": ""}):
                yield requirement


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pyproject = read_toml(folder / "pyproject.toml")
        self.described = table(self.pyproject, "project")
        self.setup_py = self.text("setup.py")

    def text(self, name: str) -> str:
        path = self.folder / name
        return read_text(path) if path.is_file() else ""

    @cached_property
    def _setup_nodes(self) -> list[ast.AST]:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            return list(ast.walk(ast.parse(self.setup_py)))
        return []

    def _setup_cfg(self, section: str) -> dict[str, str]:
        with contextlib.suppress(configparser.Error):
            parser = configparser.RawConfigParser()
            parser.read_string(self.text("setup.cfg"))
            return dict(parser.items(section))
        return {}

    def setup_argument(self, name: str) -> list[str]:
        """The texts that are written out in an argument of `setup`, or its setup.cfg option."""
        found = self._setup_cfg("options").get(name, "").split("\n")
        for node in self._setup_nodes:
            if isinstance(node, ast.keyword) and node.arg == name:
                found += _strings(ast.walk(node.value))
        return list(filter(None, found))

    @property
    def name(self) -> str:
        return canonicalize_name(str(self.described.get("name", "")))

    @property
    def is_package(self) -> bool:
        """An application may have a `[project]` table, and nothing that could be built."""
        tools = table(self.pyproject, "tool")
        if self.setup_py or "build-system" in self.pyproject or "setuptools" in tools:
            return table(tools, "uv").get("package") is not False
        module = self.name.replace("-", "_")
        names = ("src", module, f"{module}.py")
        return bool(module) and any((self.folder / name).exists() for name in names)

    @property
    def declares_dependencies(self) -> bool:
        return (
            "dependencies" in (*self.described, *texts(self.described.get("dynamic")))
            or "install_requires" in self.setup_py + self.text("setup.cfg")
            or bool(table(self.pyproject, "tool", "poetry", "dependencies"))
        )

    def dependencies(self) -> list[str]:
        dynamic = table(self.pyproject, "tool", "setuptools", "dynamic", "dependencies")
        return [
            *texts(self.described.get("dependencies")),
            *self.setup_argument("install_requires"),
            *table(self.pyproject, "tool", "poetry", "dependencies"),
            *(line for name in texts(dynamic.get("file")) for line in self.text(name).split("\n")),
        ]

    @cached_property
    def extras(self) -> dict[str, list[str]]:
        """By name. The requirements are missing where they are not written out in a table."""
        found: dict[str, list[str]] = {}
        if "extras_require" in self.setup_py:
            # Extras are often built up in code, so any key will do; pip only warns of a wrong one.
            found.update({key: [] for key in _keys(self._setup_nodes)})
        for keys in (("setuptools", "dynamic", "optional-dependencies"), ("poetry", "extras")):
            found.update({key: texts(v) for key, v in table(self.pyproject, "tool", *keys).items()})
        found.update(
            {k: v.split("\n") for k, v in self._setup_cfg("options.extras_require").items()}
        )
        found.update(
            {k: texts(v) for k, v in table(self.described, "optional-dependencies").items()}
        )
        return {canonicalize_name(name): requirements for name, requirements in found.items()}

    def names_in_extras(self) -> dict[str, list[str]]:
        extras = self.extras.items()
        return {name: [each.name for each in parse_requirements(lines)] for name, lines in extras}

    @property
    def lists_its_extras(self) -> bool:
        return not self.setup_py and "optional-dependencies" not in texts(
            self.described.get("dynamic")
        )

    def mentioned_in_setup(self) -> list[str]:
        """Every text in setup.py, since its requirements may be put together in code."""
        return [text for text in _strings(self._setup_nodes) if len(text) < 200]

    def group(self, name: str, seen: tuple[str, ...] = ()) -> Iterator[str]:
        """A dependency group spelled out, since the machine's pip may not know groups."""
        for key, entries in table(self.pyproject, "dependency-groups").items():
            if canonicalize_name(key) == name and name not in seen and isinstance(entries, list):
                for entry in entries:
                    if isinstance(entry, str):
                        yield entry
                    elif included := table(entry).get("include-group"):
                        yield from self.group(canonicalize_name(str(included)), (*seen, name))

    def other_tools_group(self, name: str) -> list[str]:
        """Poetry's versions are in a syntax of its own, so only the names are taken."""
        names = list(table(self.pyproject, "tool", "poetry", "group", name, "dependencies"))
        uv = table(self.pyproject, "tool", "uv").get("dev-dependencies") if name == "dev" else None
        return names + texts(uv)

    def requirement_files(self, names: Iterable[str]) -> list[str]:
        candidates = (pattern.format(name) for name in names for pattern in _REQUIREMENT_FILES)
        return [name for name in candidates if (self.folder / name).is_file()]

    def requires_python(self) -> str:
        declared = texts([self.described.get("requires-python")])
        return next(iter(declared + self.setup_argument("python_requires")), "")

    def find_upward(self, name: str, root: Path) -> Path | None:
        """A file here or, as in a workspace, in a folder above."""
        folders = (
            each for each in (self.folder, *self.folder.parents) if each.is_relative_to(root)
        )
        return next((each / name for each in folders if (each / name).is_file()), None)


def _strings(nodes: Iterable[ast.AST | None]) -> list[str]:
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def _keys(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Dict):
            yield from _strings(node.keys)
        elif isinstance(node, ast.Subscript):
            yield from _strings([node.slice])
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and node.func.id == "dict"
        ):
            yield from (keyword.arg for keyword in node.keywords if keyword.arg)


def nearest_project(start: Path, root: Path) -> Project:
    """The innermost folder from `start` up to `root` that is a project or lists its needs."""
    projects = [Project(each) for each in (start, *start.parents) if each.is_relative_to(root)]
    described = (project for project in projects if project.is_package or project.described)
    # A tests folder with its own list belongs to the project above it.
    listed = (
        project
        for project in reversed(projects)
        if "dependency-groups" in project.pyproject or any(project.folder.glob("requirements*"))
    )
    return next(described, None) or next(listed, None) or Project(root)
