"""Detects what to install, and the command that does it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..settings import read_toml, suggestion
from .frameworks import LARGEST_LOCK
from .git import git
from .metadata import Project, parse_requirements, table, texts

_TEST_NAMES = ("test", "tests", "testing")
_DEV_NAMES = ("dev", "develop", "development")
_OTHER_LOCKS = (
    *("poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml"),
    *("pixi.lock", "conda-lock.yml", "environment.yml"),
)


@dataclass(frozen=True)
class Selection:
    """The parts of a project's declarations that its tests need."""

    project: Project
    extras: list[str]
    groups: list[str]
    files: list[str]

    def _grouped(self) -> Iterator[str]:
        for name in self.groups:
            yield from (*self.project.group(name), *self.project.other_tools_group(name))

    def requirements(self) -> list[Requirement]:
        project = self.project
        listed = [line for name in self.files for line in project.listed_in(name)]
        lines = [
            *project.dependencies(),
            *project.of_extras(self.extras),
            *self._grouped(),
            *listed,
        ]
        return list(parse_requirements(lines))

    def describe(self) -> str:
        parts = [f"extra {name}" for name in self.extras] + [
            f"group {name}" for name in self.groups
        ]
        own = [name for name in ("pyproject.toml", "setup.py") if self.project.text(name)]
        return ", ".join([*own, *parts, *self.files]) or "no project file was found"

    def pip_command(self, packages: Sequence[str], tool: str = "python -m pip install") -> str:
        project, before, arguments = self.project, "", []
        if project.is_package:
            if needed := _build_requirements(
                project, [*self.requirements(), *parse_requirements(packages)]
            ):
                # In isolation it would be built against another torch than the one that runs it.
                before = f"{tool} {shlex.join(needed)} && "
                arguments.append("--no-build-isolation")
            arguments += ["-e", f".[{','.join(self.extras)}]" if self.extras else "."]
        else:
            arguments += [*project.listed_dependencies(), *project.of_extras(self.extras)]
        if any("--hash" in line for name in self.files for line in project.listed_in(name)):
            # With one hash, pip demands them of everything in that command.
            listed = shlex.join(word for name in self.files for word in ("-r", name))
            before = f"{tool} {listed} && {before}"
        else:
            arguments += [word for name in self.files for word in ("-r", name)]
        arguments += dict.fromkeys([*self._grouped(), *packages])
        command = f"{tool} {shlex.join(arguments)}" if arguments else ""
        return (before + command).removesuffix(" && ")

    def uv_command(self, lock: Path, packages: Sequence[str]) -> str:
        arguments = [f"--extra={name}" for name in self.extras]
        arguments += [f"--group={name}" for name in self.groups if any(self.project.group(name))]
        arguments += ["--all-packages"] if self.project.is_workspace else []
        packages = [*(word for name in self.files for word in ("-r", name)), *packages]
        command = shlex.join(["uv", "sync", "--frozen", *arguments])
        if packages:
            environment = os.path.relpath(lock.with_name(".venv"), self.project.folder)
            command += (
                f" && {shlex.join(['uv', 'pip', 'install', f'--python={environment}', *packages])}"
            )
        return command


def _build_requirements(project: Project, at_run_time: Sequence[Requirement]) -> list[str]:
    """What must be installed first, if the project builds against torch; else nothing."""
    declared = texts(table(project.pyproject, "build-system").get("requires"))
    declared += project.setup_argument("setup_requires")
    names = {requirement.name for requirement in parse_requirements(declared)}
    if "torch" not in names and not re.search(
        r"cpp_extension|^import torch", project.setup_py, re.M
    ):
        return []
    torch = [f"torch{each.specifier}" for each in at_run_time if each.name == "torch"] or ["torch"]
    tools = [name for name in ("setuptools", "wheel", "ninja") if name not in names]
    return list(dict.fromkeys([*declared, *tools, *torch]))


def select(project: Project, wanted_extras: Sequence[str]) -> Selection:
    def has_group(name: str) -> bool:
        return any(project.group(name)) or bool(project.other_tools_group(name))

    asked: list[str] = [canonicalize_name(name) for name in wanted_extras]
    for name in asked:
        if name not in project.extras and not has_group(name) and project.lists_its_extras:
            known = [*project.extras, *table(project.pyproject, "dependency-groups")]
            raise UsageError(
                f"`extras` names {name}, which the project in {project.folder} does not have."
                f"{suggestion(name, known)} It has: {', '.join(known) or 'none'}."
            )
    # Development tools are many and slow to install, so they come only for want of a test list.
    for names in (_TEST_NAMES, _DEV_NAMES):
        extras = [name for name in names if name in project.extras]
        groups = [name for name in names if has_group(name)]
        files = [] if extras or groups else project.requirement_files(names)
        if extras or groups or files:
            break
    # A backend is chosen only if the user has chosen none, since backends exclude each other.
    backends = ("cuda", "gpu", "cuda12", "cu12", "cu128")
    if not any(re.match(r"cu|gpu|cpu|rocm|xpu", name) for name in asked):
        backend = next((name for name in backends if project.extras.get(name)), None)
        extras[:0] = filter(None, [backend])
        groups += [name for name in (f"test-{backend}",) if has_group(name)]
    groups += [name for name in asked if has_group(name) and name not in project.extras]
    extras += [name for name in asked if name not in groups]
    if not project.declares_dependencies and (project.folder / "requirements.txt").is_file():
        files.insert(0, "requirements.txt")
    return Selection(project, list(dict.fromkeys(extras)), list(dict.fromkeys(groups)), files)


def find_uv_lock(project: Project, root: Path) -> Path | None:
    """The lock file, if it covers this project and will reach the machines."""
    lock = project.find_upward("uv.lock", root)
    if not lock or git(lock.parent, "check-ignore", "-q", lock.name) is not None:
        return None
    if lock.parent == project.folder:
        return lock if project.described or project.is_workspace else None
    members = texts(table(read_toml(lock, LARGEST_LOCK), "manifest").get("members"))
    return lock if project.name in members else None


def ignored_files(project: Project, root: Path, uses_uv: bool) -> list[str]:
    """The lock files and sources that the detected install does not honour."""
    found = [name for name in _OTHER_LOCKS if project.find_upward(name, root)]
    if not uses_uv and project.find_upward("uv.lock", root):
        found.append("uv.lock (git ignores it, or it does not cover this project)")
    elif not uses_uv and {"sources", "index"} & set(table(project.pyproject, "tool", "uv")):
        found.append("[tool.uv]'s sources and indexes (there is no uv.lock)")
    return found
