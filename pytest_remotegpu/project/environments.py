"""Projects whose environment a tool owns: uv, Poetry, PDM, Pipenv, or a pylock.toml."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..settings import read_text
from . import locks
from .frameworks import TORCH_FAMILY
from .locks import Locked
from .metadata import Project, table, texts
from .selection import DEV_NAMES, TEST_NAMES, Part, Selection

# Finds a file of the project by its name, here or in a folder above, if the machines get it.
Finder = Callable[[str], Path | None]
# These tools install into the active environment, which would otherwise be the image's.
_NEW_VENV = "uv venv -q --allow-existing .venv && . .venv/bin/activate"


@dataclass
class Environment:
    tool: str
    # The file that describes it.
    file: Path
    command: str
    # Where `command` creates it, relative to the project.
    folder: str = ".venv"
    # Shell code that gives the tests its variables, where putting it on the PATH is not enough.
    activate: str = ""
    # What a machine gets of the lock file, and everything in that file.
    packages: list[Locked] = field(default_factory=list)
    locked: list[Locked] = field(default_factory=list)
    # Whether `command` installs the project too, and the selected parts that it leaves out.
    installs_project: bool = True
    uncovered: list[Part] = field(default_factory=list)
    is_conda: bool = False
    # The dependencies in a conda file. Those for pip may name a path, relative to that file.
    lines: list[str] = field(default_factory=list)


def relative_path(path: Path, project: Project) -> str:
    return Path(os.path.relpath(path, project.folder)).as_posix()


def find_workspace(project: Project, root: Path) -> Project | None:
    """The root of the uv workspace that a project is a member of."""
    above = (Project(each) for each in project.folder.parents if each.is_relative_to(root))
    return next((w for w in above if project.folder in (m.folder for m in w.members)), None)


def locked_environment(
    selection: Selection, workspace: Project | None, find: Finder, root: Path
) -> Environment | None:
    project = selection.project
    top = workspace or project

    def own(*names: str) -> Path | None:
        return next((p for p in map(find, names) if p and p.parent == project.folder), None)

    is_for_uv = bool(project.described or project.is_workspace)
    if is_for_uv and (lock := find("uv.lock")) and lock.parent == top.folder:
        return _uv(selection, top, lock, root)
    if project.pyproject and (lock := own("poetry.lock")):
        return _poetry(selection, lock)
    if project.pyproject and (lock := own("pdm.lock")):
        return _pdm(selection, lock)
    purposes = ("cuda", "gpu", *TEST_NAMES)
    names = [f"pylock.{name}.toml" for name in (*purposes, *DEV_NAMES)]
    if lock := own(*names[: len(purposes)], "pylock.toml", *names):
        return _pylock(selection, lock)
    if own("Pipfile") and (lock := own("Pipfile.lock")):
        return _pipenv(lock)
    # pip would take such a package from the index. A source for torch only picks a build.
    sources = set(map(canonicalize_name, project.tool("uv", "sources"))).difference(TORCH_FAMILY)
    if is_for_uv and (top.is_workspace or sources):
        return _uv(selection, top, None, root)
    return None


def _uv(selection: Selection, top: Project, file: Path | None, root: Path) -> Environment:
    lock = locks.read_lock(file) if file else {}
    packages, locked = locks.packages_of_uv_lock(lock, selection), locks.all_packages(lock)
    arguments = [f"--{kind}={name}" for kind, name in sorted(selection.parts)]
    arguments += [f"--no-group={name}" for name in selection.dropped_groups]
    arguments += ["--all-packages"] if selection.project.is_workspace else []
    # Like `uv run`, `uv sync` first brings the lock up to date. For that it reads every path
    # dependency, even one that is not selected.
    paths = (Path(os.path.normpath(top.folder / each.path)) for each in locked if each.path)
    if not all(path.is_relative_to(root) for path in paths):
        arguments.insert(0, "--frozen")
    return Environment(
        "uv",
        file or top.folder / "pyproject.toml",
        shlex.join(["uv", "sync", *arguments]),
        relative_path(top.folder / ".venv", selection.project),
        packages=packages,
        locked=locked,
    )


def _from_flat_lock(
    tool: str, file: Path, arguments: Sequence[str], selection: Selection
) -> Environment:
    lock = locks.read_lock(file)
    return Environment(
        tool,
        file,
        f"{_NEW_VENV} && {shlex.join([tool, *arguments])}",
        packages=locks.packages_of_flat_lock(lock, selection),
        locked=locks.all_packages(lock),
    )


def _poetry(selection: Selection, file: Path) -> Environment:
    arguments = ["install", *(f"--extras={name}" for name in selection.extras)]
    arguments += [f"--with={name}" for name in selection.groups]
    arguments += [] if selection.project.is_package else ["--no-root"]
    return _from_flat_lock("poetry", file, arguments, selection)


def _pdm(selection: Selection, file: Path) -> Environment:
    # PDM refuses a group that was not locked.
    groups = texts(table(locks.read_lock(file), "metadata").get("groups"))
    locked: set[str] = set(map(canonicalize_name, groups))
    covered = [part for part in selection.parts if part.name in locked]
    arguments = ["install", *(f"--group={part.name}" for part in covered)]
    environment = _from_flat_lock("pdm", file, arguments, selection)
    environment.uncovered = [part for part in selection.parts if part not in covered]
    return environment


def _pylock(selection: Selection, file: Path) -> Environment:
    lock = locks.read_lock(file)
    offered = {"extra": texts(lock.get("extras")), "group": texts(lock.get("dependency-groups"))}
    arguments = ["pip", "install", "--python=.venv", "-r", file.name]
    arguments += [f"--{kind}={name}" for kind, name in selection.parts if name in offered[kind]]
    environment = _from_flat_lock("uv", file, arguments, selection)
    environment.installs_project = False
    return environment


def _pipenv(file: Path) -> Environment:
    try:
        lock = json.loads(read_text(file, locks.LARGEST_LOCK))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    packages = [
        Locked(
            canonicalize_name(name),
            str(table(entry).get("version", "")).removeprefix("=="),
            path=str(table(entry).get("path", "")),
        )
        for section in ("default", "develop")
        for name, entry in table(lock, section).items()
    ]
    # `sync` alone would install a stale lock without a word.
    command = f"{_NEW_VENV} && pipenv verify && pipenv sync --dev"
    return Environment("pipenv", file, command, packages=packages, installs_project=False)
