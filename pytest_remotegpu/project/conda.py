"""Projects whose environment is made of conda packages: by pixi, or from an environment.yml."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..settings import read_text, read_toml
from .environments import Environment, Finder, relative_path
from .locks import LARGEST_LOCK, Locked
from .metadata import Project, names_in, table, texts
from .selection import DEV_NAMES, TEST_NAMES, Selection, backend_rank

_PLATFORM = "linux-64"
_ENVIRONMENT_FILES = tuple(
    f"environment{variant}.{suffix}"
    for variant in ("-gpu", "_gpu", "-cuda", "_cuda", "-test", "_test", "", "-dev", "_dev")
    for suffix in ("yml", "yaml")
)
# A package's name, version and build: `conda-forge::numpy=1.26=py312*`, or `torch==2.9.1+cpu`.
_PACKAGE = re.compile(
    r"(?:[\w/.-]+::)?([A-Za-z][\w.-]*) *(?:==? *([\d.]+(?:\+\w+)?)?\*?(?:=(\S+))?)?"
)
_LOCKED_URL = re.compile(rf"/(?:{_PLATFORM}|noarch)/(\S+)-([^-\s]+)-([^-\s]+)\.(?:conda|tar\.bz2)")
_CATEGORY = re.compile(r"^ +category: *['\"]?([\w-]+)", re.M)
# conda's names for what the rest of this package knows by their names on the package index.
_RENAMED = {"pytorch": "torch", "pytorch-gpu": "torch", "pytorch-cuda": "cuda-version"}


def _package(name: str, version: str = "", build: str = "") -> Locked:
    name = canonicalize_name(name)
    if name in ("pytorch-cpu", "cpuonly") or (name == "pytorch" and "cpu" in build):
        return Locked("torch", f"{version}+cpu")
    return Locked(_RENAMED.get(name, name), version)


def _locked_in(text: str) -> list[Locked]:
    return [_package(*found) for found in _LOCKED_URL.findall(text)]


def _unlocked(listed: Iterable[Sequence[str]]) -> list[Locked]:
    """A package such as `cpuonly` decides which build a plain `pytorch` gets."""
    packages = [_package(*each) for each in listed]
    on_cpu = {package.name for package in packages if package.version.endswith("+cpu")}
    return [p for p in packages if p.name not in on_cpu or p.version.endswith("+cpu")]


class Pixi:
    """A pixi workspace: its manifest, and the features of each of its environments."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._project = Project(file.parent)
        self._in_pyproject = file.name == "pyproject.toml"
        self._manifest = self._project.tool("pixi") if self._in_pyproject else read_toml(file)
        self.environments: dict[str, list[str]] = {"default": []}
        for name, entry in table(self._manifest, "environments").items():
            self.environments[name] = texts(entry) or texts(table(entry).get("features"))

    @classmethod
    def find(cls, find: Finder) -> Pixi | None:
        if file := find("pixi.toml"):
            return cls(file)
        file = find("pyproject.toml")
        keys = Project(file.parent).tool("pixi").keys() if file else set()
        return cls(file) if file and keys & {"workspace", "project"} else None

    def _features(self, environment: str) -> list[dict[str, Any]]:
        names = self.environments[environment]
        features = [table(self._manifest, "feature", name) for name in names]
        if not table(self._manifest, "environments", environment).get("no-default-feature"):
            features.append(self._manifest)
        return features

    def dependencies(self, environment: str) -> Iterator[tuple[str, object]]:
        for feature in self._features(environment):
            for part in (
                feature,
                *(table(feature, "target", t) for t in (_PLATFORM, "linux", "unix")),
            ):
                yield from table(part, "dependencies").items()
                yield from table(part, "pypi-dependencies").items()
        # In a pyproject.toml, each extra and each group is a feature too.
        for name in (
            map(canonicalize_name, self.environments[environment]) if self._in_pyproject else ()
        ):
            lines = [*self._project.of_extras([name]), *self._project.group(name)]
            yield from ((package, "*") for package in names_in(lines))

    def _runs_on_linux(self, environment: str) -> bool:
        workspace = table(self._manifest, "workspace") or table(self._manifest, "project")
        listed = [texts(each.get("platforms")) for each in self._features(environment)]
        listed = list(filter(None, listed)) or [texts(workspace.get("platforms"))]
        return all(_PLATFORM in platforms for platforms in listed if platforms)

    def choose(self, asked: Sequence[str]) -> str:
        """The environment with the most of: what the user named, pytest, CUDA, and no more."""

        def rank(name: str) -> tuple[float, ...]:
            features = self.environments[name]
            packages = [package for package, _ in self.dependencies(name)]
            needs_cuda = any(
                "cuda" in table(f, "system-requirements") for f in self._features(name)
            )
            evidence = " ".join([name, *features, *packages, "cuda" if needs_cuda else ""])
            return (
                name in asked,
                len(set(asked).intersection(features)),
                "pytest" in packages or not set(TEST_NAMES).isdisjoint([name, *features]),
                backend_rank(evidence.lower()),
                name == "default",
                -len(packages),
            )

        usable = list(filter(self._runs_on_linux, self.environments))
        if not usable:
            raise UsageError(
                f"{self.file} has no environment for {_PLATFORM}, which the machines are. "
                f"Run `pixi workspace platform add {_PLATFORM}`, or set `install`."
            )
        return max(usable, key=rank)

    def knows(self, name: str) -> bool:
        return any(name in (each, *features) for each, features in self.environments.items())

    def environment(self, name: str, project: Project, lock: Path | None) -> Environment:
        text = read_text(lock, LARGEST_LOCK) if lock else ""
        section = re.search(rf"^  {re.escape(name)}:\n((?:   .*\n)*)", text, re.M)
        dependencies = list(self.dependencies(name))
        paths = [(package, table(spec).get("path")) for package, spec in dependencies]
        local = [Locked(package, "", path=str(path)) for package, path in paths if path]
        listed = _unlocked([(package, "") for package, _ in dependencies])
        option = shlex.quote(f"--environment={name}")
        activate = f'eval "$(pixi shell-hook --shell=bash {option})"'
        return Environment(
            "pixi",
            lock or self.file,
            f"pixi install {option}",
            relative_path(self.file.parent / ".pixi" / "envs" / name, project),
            activate,
            [*((section and _locked_in(section[1])) or listed), *local],
            installs_project=any(
                (self.file.parent / p.path).resolve() == project.folder for p in local
            ),
            is_conda=True,
        )


def _dependencies_in(text: str) -> list[str]:
    """The items under `dependencies` in an environment.yml, with those under its `pip`."""
    section = re.search(r"^dependencies:(.*\n?(?:[ #\]-].*\n?|\n)*)", text, re.M)
    body = re.sub(r"(^|\s)#.*", "", section[1] if section else "")
    is_inline = body.lstrip().startswith("[")
    items = re.findall(r"[^][{},\n]+" if is_inline else r"(?m)^ *- +(.*)", body)
    return [item.strip("\"' ") for item in items]


def _category_arguments(text: str) -> list[str]:
    """Of a conda-lock.yml, micromamba installs only the category `main` unless it is told."""
    locked = set(_CATEGORY.findall(text))
    wanted = [name for name in ("cuda", "gpu", *TEST_NAMES, *DEV_NAMES) if name in locked]
    return ["--category", "main", *wanted] if wanted else []


def _from_file(file: Path, project: Project) -> Environment:
    text = read_text(file, LARGEST_LOCK)
    items = _dependencies_in(text)
    listed = [found.groups("") for found in map(_PACKAGE.match, items) if found]
    packages = _locked_in(text) or _unlocked(listed)
    words = [
        "micromamba",
        "create",
        "--yes",
        "--prefix=./.venv",
        "-f",
        relative_path(file, project),
        *_category_arguments(text),
    ]
    return Environment(
        "micromamba",
        file,
        shlex.join(words),
        activate='eval "$(micromamba shell activate --shell=bash --prefix=./.venv)"',
        packages=packages,
        installs_project=False,
        is_conda=True,
        lines=items,
    )


def conda_environment(
    selection: Selection, pixi: Pixi | None, asked: Sequence[str], find: Finder
) -> Environment | None:
    """A lock file always counts.

    Many libraries that install with pip keep a conda file for their docs or notebooks. So one
    that is not locked counts only if it has what pip's files lack: the dependencies, or pytest.
    """
    project = selection.project
    if pixi and ((lock := find("pixi.lock")) or asked):
        return pixi.environment(pixi.choose(asked), project, lock)
    if lock := find("conda-lock.yml"):
        return _from_file(lock, project)
    candidates = [pixi.environment(pixi.choose(()), project, None)] if pixi else []
    candidates += [_from_file(file, project) for file in map(find, _ENVIRONMENT_FILES) if file]
    # setup.py may compute its requirements.
    has_dependencies = any(p.dependencies() for p in selection.projects) or (
        "install_requires" in project.setup_py.text or project.main_requirement_file
    )
    has_test_list = selection.parts or selection.packages or "pytest" in names_in(selection.lines())
    for environment in (each for each in candidates if each.packages):
        has_pytest = any(package.name == "pytest" for package in environment.packages)
        if not has_dependencies or (has_pytest and not has_test_list):
            return environment
    return None


def unused_conda_files(find: Finder) -> list[str]:
    return [name for name in ("pixi.toml", *_ENVIRONMENT_FILES) if find(name)]
