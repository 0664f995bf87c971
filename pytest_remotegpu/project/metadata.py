"""What a project's files declare: requirements, extras, groups and the Python that it needs."""

from __future__ import annotations

import ast
import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..settings import read_text, read_toml

IMAGE_PYTHON = "3.12"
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
    machine |= {"python_version": IMAGE_PYTHON, "python_full_version": f"{IMAGE_PYTHON}.0"}
    for line in lines:
        with contextlib.suppress(InvalidRequirement, ValueError):
            requirement = Requirement(line.partition(" #")[0].strip(" \\"))
            requirement.name = canonicalize_name(requirement.name)
            if not requirement.marker or requirement.marker.evaluate({**machine, "extra": ""}):
                yield requirement


def _poetry_specifier(constraint: object) -> str:
    """Poetry's `^1.2` and `~1.2` in the standard's terms. Other forms of its own are dropped."""
    text = str(table(constraint).get("version", "") if isinstance(constraint, dict) else constraint)
    found = re.fullmatch(r"([~^]?)((\d+)(?:\.(\d+))?[\d.]*)", text.strip())
    if not found:
        return text if re.fullmatch(r"([<>=!~]=?\s*[\d.*]+[, ]*)+", text) else ""
    sign, version, major, minor = found.groups()
    within_minor = minor is not None and (sign == "~" or major == "0")
    ceiling = f"{major}.{int(minor) + 1}" if within_minor else str(int(major) + 1)
    return f">={version},<{ceiling}" if sign else f"=={version}"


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

    def _assigned(self, value: ast.expr) -> ast.expr:
        """What a variable was set to, if that was done just once."""
        values = [
            node.value
            for node in self._setup_nodes
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(value)
        ]
        return values[0] if len(values) == 1 else value

    def listed_in(self, name: str, depth: int = 0) -> Iterator[str]:
        """The lines of a requirements file, and of those that it includes."""
        for line in self.text(name).split("\n") if depth < 10 else ():
            if included := re.match(r"\s*(?:-r|--requirement)[ =]*(\S+)", line):
                yield from self.listed_in(
                    os.path.join(os.path.dirname(name), included[1]), depth + 1
                )
            else:
                yield line

    def _poetry(self, *keys: str) -> list[str]:
        entries = table(self.pyproject, "tool", "poetry", *keys).items()
        return [name + _poetry_specifier(each) for name, each in entries if name != "python"]

    def setup_argument(self, name: str) -> list[str]:
        """The texts that are written out in an argument of `setup`, or its setup.cfg option."""
        found = self._setup_cfg("options").get(name, "").split("\n")
        for node in self._setup_nodes:
            if isinstance(node, ast.keyword) and node.arg == name:
                found += _strings(ast.walk(self._assigned(node.value)))
        return list(filter(None, found))

    @property
    def name(self) -> str:
        return canonicalize_name(str(self.described.get("name", "")))

    @property
    def is_package(self) -> bool:
        """An application may have a `[project]` table, and nothing that could be built."""
        tools = table(self.pyproject, "tool")
        if self.setup_py or "build-system" in self.pyproject or "setuptools" in tools:
            opt_outs = (
                table(tools, "uv").get("package"),
                table(tools, "poetry").get("package-mode"),
            )
            return False not in opt_outs
        module = self.name.replace("-", "_")
        names = ("src", module, f"{module}.py")
        found = {path.parent.name for path in self.folder.glob("*/__init__.py")} - {"test", "tests"}
        named = any((self.folder / name).exists() for name in names)
        return bool(module) and (named or len(found) == 1)

    @property
    def is_workspace(self) -> bool:
        return "workspace" in table(self.pyproject, "tool", "uv")

    @property
    def declares_dependencies(self) -> bool:
        return (
            "dependencies" in (*self.described, *texts(self.described.get("dynamic")))
            or "install_requires" in self.setup_py + self.text("setup.cfg")
            or bool(table(self.pyproject, "tool", "poetry", "dependencies"))
        )

    def listed_dependencies(self) -> list[str]:
        """Those that must be named to pip if the project itself is not installed."""
        return [*texts(self.described.get("dependencies")), *self._poetry("dependencies")]

    def dependencies(self) -> list[str]:
        dynamic = table(self.pyproject, "tool", "setuptools", "dynamic", "dependencies").get("file")
        in_setup = self.setup_argument("install_requires")
        files = [*texts(dynamic), *texts([dynamic]), *(t for t in in_setup if t.endswith(".txt"))]
        if "requirements.txt" in self.mentioned_in_setup():
            files.append("requirements.txt")
        from_files = [line for name in files for line in self.listed_in(name)]
        return [*self.listed_dependencies(), *in_setup, *from_files]

    def of_extras(self, names: Iterable[str]) -> list[str]:
        """The requirements of these extras, and of the project's others that they refer to."""
        wanted, lines = list(names), []
        for name in wanted:
            for line in self.extras.get(name, ()):
                own = [each for each in parse_requirements([line]) if each.name == self.name]
                referred = {canonicalize_name(extra) for each in own for extra in each.extras}
                wanted += sorted(referred - set(wanted))
                lines += [] if own else [line]
        return lines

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
        names = self._poetry("group", name, "dependencies")
        names += self._poetry("dev-dependencies") if name == "dev" else []
        uv = table(self.pyproject, "tool", "uv").get("dev-dependencies") if name == "dev" else None
        return names + texts(uv)

    def requirement_files(self, names: Iterable[str]) -> list[str]:
        candidates = (pattern.format(name) for name in names for pattern in _REQUIREMENT_FILES)
        return [name for name in candidates if (self.folder / name).is_file()]

    def requires_python(self) -> str:
        declared = texts([self.described.get("requires-python")])
        poetry = table(self.pyproject, "tool", "poetry", "dependencies").get("python", "")
        declared += self.setup_argument("python_requires")
        return next(iter(declared), _poetry_specifier(poetry))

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
    described = (
        project
        for project in projects
        if project.is_package or project.declares_dependencies or project.described
    )
    # A tests folder with its own list belongs to the project above it.
    listed = (
        project
        for project in reversed(projects)
        if "dependency-groups" in project.pyproject
        or project.is_workspace
        or any(project.folder.glob("requirements*"))
    )
    return next(described, None) or next(listed, None) or Project(root)
