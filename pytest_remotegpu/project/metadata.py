"""What a project's files declare: requirements, extras, groups and the Python that it needs."""

from __future__ import annotations

import configparser
import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..settings import read_text, read_toml
from .setup_py import SetupPy

IMAGE_PYTHON = "3.12"
# The environment in which markers are evaluated.
MACHINE = {
    "sys_platform": "linux",
    "os_name": "posix",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "python_version": IMAGE_PYTHON,
    "python_full_version": f"{IMAGE_PYTHON}.0",
    "extra": "",
}
# Where a requirements file for a purpose, such as "test", may be.
_REQUIREMENT_FILES = (
    *("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "{}_requirements.txt"),
    *("requirements/{}.txt", "requirements/_{}.txt", "requirements/requirements-{}.txt"),
    *("requirements/{}-requirements.txt", "{}/requirements.txt"),
    *("tests/requirements-{}.txt", "tests/{}-requirements.txt", "tests/requirements/{}.txt"),
)
_MAIN_REQUIREMENT_FILES = (
    "requirements.txt",
    *(f"requirements/{name}.txt" for name in ("requirements", "base", "common", "main", "runtime")),
)
_LISTS_OF_PACKAGES = ("requirements*", "environment.y*ml", "pixi.toml", "Pipfile", "pylock*.toml")
INCLUDES_A_FILE = re.compile(r"\s*(?:-r|--requirement)[ =]*(\S+)")


def table(data: object, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def texts(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def tables(value: object) -> list[dict[str, Any]]:
    """The tables in a value that is one, or a list of them."""
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, dict)]


def parse_requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    """The requirements that apply on a machine. pip's own options and comments are skipped."""
    for line in lines:
        with contextlib.suppress(InvalidRequirement, ValueError):
            requirement = Requirement(re.split(r"\s(?:#|--hash)", line)[0].strip(" \\"))
            requirement.name = canonicalize_name(requirement.name)
            if not requirement.marker or requirement.marker.evaluate(MACHINE):
                yield requirement


def names_in(lines: Iterable[str]) -> list[str]:
    return [requirement.name for requirement in parse_requirements(lines)]


def read_ini(text: str) -> dict[str, dict[str, str]]:
    """The options by section. Empty if the text is not INI, which its own tool will report."""
    with contextlib.suppress(configparser.Error):
        parser = configparser.RawConfigParser(strict=False)
        parser.read_string(text)
        return {section: dict(parser.items(section)) for section in parser.sections()}
    return {}


def _poetry_specifier(constraint: object) -> str:
    """Poetry's `^1.2` and `~1.2` as standard specifiers. Its other special forms are dropped."""
    text = str(table(constraint).get("version", "") if isinstance(constraint, dict) else constraint)
    found = re.fullmatch(r"([~^]?)((\d+)(?:\.(\d+))?[\d.]*)", text.strip())
    if not found:
        return text if re.fullmatch(r"([<>=!~]=?\s*[\d.*]+[, ]*)+", text) else ""
    sign, version, major, minor = found.groups()
    within_minor = minor is not None and (sign == "~" or major == "0")
    ceiling = f"{major}.{int(minor) + 1}" if within_minor else str(int(major) + 1)
    return f">={version},<{ceiling}" if sign else f"=={version}"


def _poetry_requirement(name: str, constraint: object) -> str:
    """In pip's form. With the name alone, pip would take a namesake from PyPI."""
    entry = table(constraint)
    if "path" in entry:
        return posixpath.join(".", str(entry["path"]))
    if "git" in entry:
        revision = "".join(f"@{entry[key]}" for key in ("rev", "tag", "branch") if key in entry)
        folder = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        return f"{name} @ git+{entry['git']}{revision}{folder}"
    return f"{name} @ {entry['url']}" if "url" in entry else name + _poetry_specifier(constraint)


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pyproject = read_toml(folder / "pyproject.toml")
        self.described = table(self.pyproject, "project")
        self.setup_py = SetupPy(self.text("setup.py"))
        self._setup_cfg = read_ini(self.text("setup.cfg"))

    def text(self, name: str) -> str:
        path = self.folder / name
        return read_text(path) if path.is_file() else ""

    def tool(self, *keys: str) -> dict[str, Any]:
        return table(self.pyproject, "tool", *keys)

    def listed_in(self, name: str, depth: int = 0) -> Iterator[str]:
        """The lines of a requirements file, and of those that it includes."""
        for line in self.text(name).split("\n") if depth < 10 else ():
            if included := INCLUDES_A_FILE.match(line):
                yield from self.listed_in(
                    os.path.join(os.path.dirname(name), included[1]), depth + 1
                )
            else:
                yield line

    def _poetry(self, *keys: str) -> list[str]:
        entries = self.tool("poetry", *keys).items()
        return [_poetry_requirement(name, each) for name, each in entries if name != "python"]

    def _setup_cfg_lines(self, value: str) -> list[str]:
        if value.strip().startswith("file:"):
            names = value.strip().removeprefix("file:").split(",")
            return [line for name in names for line in self.listed_in(name.strip())]
        return list(filter(None, value.split("\n")))

    def setup_argument(self, name: str) -> list[str]:
        """The strings that are written out in an argument of `setup`, or its setup.cfg option."""
        option = self._setup_cfg.get("options", {}).get(name, "")
        return [*self._setup_cfg_lines(option), *self.setup_py.literals(name)]

    @property
    def name(self) -> str:
        names = texts([self.described.get("name"), self.tool("poetry").get("name")])
        return canonicalize_name(next(iter(names), ""))

    @property
    def build_requirements(self) -> list[str]:
        declared = texts(table(self.pyproject, "build-system").get("requires"))
        return [*declared, *self.setup_argument("setup_requires")]

    @property
    def builds_against_torch(self) -> bool:
        imports_torch = re.search(r"cpp_extension|^import torch", self.setup_py.text, re.M)
        return bool(imports_torch) or "torch" in names_in(self.build_requirements)

    @property
    def is_package(self) -> bool:
        """An application may have a `[project]` table, and nothing that could be built."""
        tools = table(self.pyproject, "tool")
        if self.setup_py.text or "build-system" in self.pyproject or "setuptools" in tools:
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
        return "workspace" in self.tool("uv")

    @cached_property
    def members(self) -> list[Project]:
        """The other projects of the uv workspace whose root this is."""

        def matching(key: str) -> set[Path]:
            patterns = texts(self.tool("uv", "workspace").get(key))
            top = glob.escape(str(self.folder))
            found = (path for each in patterns for path in glob.glob(os.path.join(top, each)))
            return {Path(os.path.normpath(path)) for path in found}

        folders = sorted(matching("members") - matching("exclude") - {self.folder})
        return [Project(folder) for folder in folders if (folder / "pyproject.toml").is_file()]

    @property
    def declares_dependencies(self) -> bool:
        return (
            "dependencies" in (*self.described, *texts(self.described.get("dynamic")))
            or "install_requires" in self.setup_py.text + self.text("setup.cfg")
            or bool(self.tool("poetry", "dependencies"))
        )

    def listed_dependencies(self) -> list[str]:
        """The dependencies in pyproject.toml. pip needs them spelled out for an application."""
        return [*texts(self.described.get("dependencies")), *self._poetry("dependencies")]

    def _dynamic_lines(self, entry: object) -> list[str]:
        """The requirements in a `{file = ...}` of setuptools."""
        files = table(entry).get("file")
        return [line for name in texts(files) or texts([files]) for line in self.listed_in(name)]

    def dependencies(self) -> list[str]:
        files = self.setup_py.files_read_for("install_requires", self.folder)
        return [
            *self.listed_dependencies(),
            *self.setup_argument("install_requires"),
            *self._dynamic_lines(self.tool("setuptools", "dynamic").get("dependencies")),
            *(line for name in files for line in self.listed_in(name)),
        ]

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
        """The requirements of each extra. Those that setup.py defines are empty lists."""
        found: dict[str, list[str]] = {}
        if "extras_require" in self.setup_py.text:
            # Extras are often built up in code, so any key counts. pip only warns of a wrong one.
            found.update({key: [] for key in self.setup_py.keys()})  # noqa: SIM118 (not a dict)
        for key, entry in self.tool("setuptools", "dynamic", "optional-dependencies").items():
            found[key] = self._dynamic_lines(entry)
        for key, value in self._setup_cfg.get("options.extras_require", {}).items():
            found[key] = self._setup_cfg_lines(value)
        for entries in (self.tool("poetry", "extras"), self.described.get("optional-dependencies")):
            found.update({key: texts(lines) for key, lines in table(entries).items()})
        return {canonicalize_name(name): requirements for name, requirements in found.items()}

    @property
    def lists_its_extras(self) -> bool:
        dynamic = texts(self.described.get("dynamic"))
        return not self.setup_py.text and "optional-dependencies" not in dynamic

    @cached_property
    def _standard_groups(self) -> dict[str, Any]:
        # PDM also puts editable installs there, which the standard does not allow.
        return {
            name: [each for each in entries if not str(each).startswith("-e ")]
            for name, entries in table(self.pyproject, "dependency-groups").items()
            if isinstance(entries, list)
        }

    @cached_property
    def _tool_groups(self) -> dict[str, list[str]]:
        """The groups in the older tables of Poetry, PDM and uv."""
        found = [
            (n, self._poetry("group", n, "dependencies")) for n in self.tool("poetry", "group")
        ]
        found += [(n, texts(lines)) for n, lines in self.tool("pdm", "dev-dependencies").items()]
        found.append(("dev", self._poetry("dev-dependencies")))
        found.append(("dev", texts(self.tool("uv").get("dev-dependencies"))))
        groups: dict[str, list[str]] = {}
        for name, lines in found:
            if lines := [line for line in lines if not line.startswith("-e ")]:
                groups.setdefault(canonicalize_name(name), []).extend(lines)
        return groups

    @cached_property
    def groups(self) -> list[str]:
        """The names of the dependency groups."""
        return [
            *dict.fromkeys([*map(canonicalize_name, self._standard_groups), *self._tool_groups])
        ]

    def group(self, name: str) -> list[str]:
        """The requirements of a dependency group, with those of the groups that it includes."""
        standard: Iterable[Requirement] = ()
        if any(canonicalize_name(key) == name for key in self._standard_groups):
            from dependency_groups import DependencyGroupResolver

            try:
                standard = DependencyGroupResolver(self._standard_groups).resolve(name)
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                where = self.folder / "pyproject.toml"
                raise UsageError(f"The group {name} in {where} is not valid: {error}") from None
        return [*map(str, standard), *self._tool_groups.get(name, ())]

    def groups_within(self, name: str) -> set[str]:
        """A dependency group's name, and those of the groups that it includes at any depth."""
        found = [name]
        for each in found:
            for key, entries in self._standard_groups.items():
                if canonicalize_name(key) == each:
                    included = texts([entry.get("include-group") for entry in tables(entries)])
                    found += set(map(canonicalize_name, included)).difference(found)
        return set(found)

    @property
    def main_requirement_file(self) -> str | None:
        """The file that lists the dependencies, if the project's metadata does not."""
        found = (name for name in _MAIN_REQUIREMENT_FILES if (self.folder / name).is_file())
        return None if self.declares_dependencies else next(found, None)

    def requirement_files(self, names: Iterable[str]) -> list[str]:
        candidates = (pattern.format(name) for name in names for pattern in _REQUIREMENT_FILES)
        return [name for name in candidates if (self.folder / name).is_file()]

    def requires_python(self) -> str:
        declared = texts([self.described.get("requires-python")])
        declared += self.setup_argument("python_requires")
        poetry = _poetry_specifier(self.tool("poetry", "dependencies").get("python", ""))
        of_members = (member.requires_python() for member in self.members if not member.members)
        return ",".join(dict.fromkeys(filter(None, [next(iter(declared), poetry), *of_members])))

    def find_upward(self, name: str, root: Path) -> Path | None:
        """A file here or, as in a workspace, in a folder above."""
        folders = (
            each for each in (self.folder, *self.folder.parents) if each.is_relative_to(root)
        )
        return next((each / name for each in folders if (each / name).is_file()), None)


def nearest_project(start: Path, root: Path) -> Project:
    """The innermost folder from `start` up to `root` that is a project, or lists packages."""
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
        or any(any(project.folder.glob(pattern)) for pattern in _LISTS_OF_PACKAGES)
    )
    return next(described, None) or next(listed, None) or Project(root)
