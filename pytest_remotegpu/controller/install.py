"""Detects the command that installs a project and what its tests need."""

from __future__ import annotations

import ast
import configparser
import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ..settings import read_text, read_toml
from .arguments import relative
from .git import git

_TEST_NAMES = ("test", "tests", "testing")
_DEV_NAMES = ("dev", "develop", "development")
_REQUIREMENT_FILES = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt")
_MORE_REQUIREMENT_FILES = ("{}_requirements.txt", "requirements/{}.txt", "{}/requirements.txt")
# A build backend's mark, and the variable that gives it a version when there is no repository.
_VERSION_VARIABLES = {
    r"setuptools[-_]scm|use_scm_version": "SETUPTOOLS_SCM_PRETEND_VERSION_FOR_{}",
    r"hatch[-_]vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"pdm[-.]backend": "PDM_BUILD_SCM_VERSION",
    r"poetry[-_]dynamic[-_]versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv[-_]dynamic[-_]versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
}


def _table(data: object, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


class Project:
    """The files that describe a Python project. None of them is executed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pyproject = read_toml(folder / "pyproject.toml")
        self.setup_py = self._text("setup.py")
        self.setup_cfg = self._text("setup.cfg")

    def _text(self, name: str) -> str:
        path = self.folder / name
        return read_text(path) if path.is_file() else ""

    @property
    def is_package(self) -> bool:
        described = "project" in self.pyproject or "build-system" in self.pyproject
        opted_out = _table(self.pyproject, "tool", "uv").get("package") is False
        return bool(self.setup_py) or (described and not opted_out)

    @property
    def declares_dependencies(self) -> bool:
        project = _table(self.pyproject, "project")
        return (
            "dependencies" in (*project, *project.get("dynamic", ()))
            or "install_requires" in self.setup_py + self.setup_cfg
            or bool(_table(self.pyproject, "tool", "poetry", "dependencies"))
        )

    def extras(self) -> Iterator[str]:
        yield from _table(self.pyproject, "project", "optional-dependencies")
        yield from _table(self.pyproject, "tool", "setuptools", "dynamic", "optional-dependencies")
        yield from _table(self.pyproject, "tool", "poetry", "extras")
        with contextlib.suppress(configparser.Error):
            parser = configparser.RawConfigParser()
            parser.read_string(self.setup_cfg)
            yield from parser.options("options.extras_require")
        if "extras_require" in self.setup_py:
            # Extras are often built up in code, so any key will do; pip only warns of a wrong one.
            with contextlib.suppress(SyntaxError, ValueError):
                yield from _keys_in(ast.parse(self.setup_py))

    def group(self, name: str, seen: tuple[str, ...] = ()) -> Iterator[str]:
        """A dependency group spelled out, since the machine's pip may not know groups."""
        for key, entries in _table(self.pyproject, "dependency-groups").items():
            if canonicalize_name(key) == name and name not in seen and isinstance(entries, list):
                for entry in entries:
                    if isinstance(entry, str):
                        yield entry
                    elif included := _table(entry).get("include-group"):
                        yield from self.group(canonicalize_name(str(included)), (*seen, name))

    def requirement_files(self, names: Iterable[str]) -> Iterator[Path]:
        for name in names:
            for pattern in (*_REQUIREMENT_FILES, *_MORE_REQUIREMENT_FILES):
                if (path := self.folder / pattern.format(name)).is_file():
                    yield path

    def version_variables(self) -> dict[str, str]:
        """For a project that takes its version from git tags, which do not travel."""
        text = self._text("pyproject.toml") + self.setup_py + self.setup_cfg
        name = canonicalize_name(str(_table(self.pyproject, "project").get("name", "")))
        suffix = name.upper().replace("-", "_")
        variables = [
            variable.format(suffix).removesuffix("_FOR_")
            for mark, variable in _VERSION_VARIABLES.items()
            if re.search(mark, text)
        ]
        return dict.fromkeys(variables, self._version()) if variables else {}

    def _version(self) -> str:
        described = git(self.folder, "describe", "--tags", "--long", "--match", "*[0-9]*") or ""
        tagged = re.fullmatch(r"(?:.*[-/_])??v?(\d.*)-(\d+)-(g[0-9a-f]+)", described)
        released = re.search(r"^Version: (.+)", self._text("PKG-INFO"), re.MULTILINE)
        with contextlib.suppress(InvalidVersion):
            if tagged and tagged[2] == "0":
                return str(Version(tagged[1]))
            if tagged:
                *major, last = Version(tagged[1]).release
                return f"{'.'.join(map(str, [*major, last + 1]))}.dev{tagged[2]}+{tagged[3]}"
            if released:
                return str(Version(released[1]))
        return "0.1.dev0"


def _keys_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        keys: list[ast.expr | None] = []
        if isinstance(node, ast.Dict):
            keys = node.keys
        elif isinstance(node, ast.Subscript):
            keys = [node.slice]
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        yield from (str(key.value) for key in keys if isinstance(key, ast.Constant))


def nearest_project(start: Path, root: Path) -> Project:
    """The innermost package from `start` up to `root`; else the innermost with requirements."""
    folders = [folder for folder in (start, *start.parents) if folder.is_relative_to(root)]
    projects = [Project(folder) for folder in folders]
    packages = (project for project in projects if project.is_package)
    listed = (p for p in projects if p.pyproject or any(p.folder.glob("requirements*")))
    return next(packages, None) or next(listed, None) or Project(root)


def detect_install(project: Project, root: Path) -> str:
    """A command to run in `root`; empty if there is nothing to install."""
    extras = {canonicalize_name(extra): extra for extra in project.extras()}
    # Development tools are many and slow to install, so they come only for want of a test list.
    for names in (_TEST_NAMES, _DEV_NAMES):
        chosen = [extras[name] for name in map(canonicalize_name, names) if name in extras]
        grouped = [requirement for name in names for requirement in project.group(name)]
        files = [] if chosen or grouped else list(project.requirement_files(names))
        if chosen or grouped or files:
            break
    arguments = []
    if project.is_package:
        folder = relative(project.folder, root)
        target = folder if folder == "." else f"./{folder}"
        arguments += ["-e", f"{target}[{','.join(chosen)}]" if chosen else target]
    else:
        arguments += map(str, _table(project.pyproject, "project").get("dependencies", ()))
    if not project.declares_dependencies and (project.folder / "requirements.txt").is_file():
        files.insert(0, project.folder / "requirements.txt")
    for path in files:
        arguments += ["-r", relative(path, root)]
    arguments += dict.fromkeys(grouped)
    return f"python -m pip install {shlex.join(arguments)}" if arguments else ""
