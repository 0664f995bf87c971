"""Faults of a detected install that show in the project's files, before a machine is rented."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from ..errors import UsageError
from ..settings import Settings
from ..text import abbreviate
from .environments import Environment
from .frameworks import TORCH_FAMILY
from .metadata import INCLUDES_A_FILE, Project, names_in, parse_requirements, tables, texts
from .selection import Selection
from .worktree import is_uploaded

# A line of a requirements file that installs from a path: `-e ../lib[x]`, `lib @ file:///lib`.
_LOCAL_REQUIREMENT = re.compile(
    r"\s*(?:(?:-e|--editable|-f|--find-links)[ =]*|[\w.\[\],-]+\s*@\s*)?"
    r"(?:file:(?://)?|(?=\.\.?/|\.\.\s*$|/|\{root:uri\}))([^\s\[;#]+)"
)
_PROJECT_FOLDER = re.compile(r"^/?(\$\{PROJECT_ROOT\}|\{root:uri\})")
_CPU_INDEX = re.compile(r"/cpu/?$")
_MAIN_INDEX_FOR_CPUS = re.compile(r"\s*(-i|--index-url)[ =]*\S+/cpu/?\s*(#|$)")


def _included_files(project: Project, name: str, depth: int = 0) -> Iterator[Path]:
    yield project.folder / name
    for line in project.text(name).split("\n") if depth < 10 else ():
        found = INCLUDES_A_FILE.match(re.sub(r"^\s*(-c|--constraint)", "-r", line))
        if found and "://" not in found[1]:
            yield from _included_files(
                project, os.path.join(os.path.dirname(name), found[1]), depth + 1
            )


def _paths_in(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        found = _LOCAL_REQUIREMENT.match(line) or INCLUDES_A_FILE.match(line)
        if found and "://" not in found[1]:
            yield _PROJECT_FOLDER.sub(".", unquote(found[1]))


def _constraints(selection: Selection) -> Iterator[Requirement]:
    """What the requirements files, with their constraints files, say of the selected packages."""
    project, names = selection.project, names_in(selection.lines())
    for file in (file for name in selection.files for file in _included_files(project, name)):
        found = parse_requirements(project.text(str(file)).split("\n"))
        yield from (each for each in found if each.name in names)


def _local_paths(
    selection: Selection, environment: Environment | None
) -> Iterator[tuple[Path, str]]:
    """Each path that the install reads: the folder that it is relative to, and the path."""
    project = selection.project
    for name in selection.files:
        for file in _included_files(project, name):
            yield project.folder, os.path.relpath(file, project.folder)
    yield from ((project.folder, path) for path in _paths_in(selection.lines()))
    if not environment:
        return
    paths = [package.path for package in environment.packages if package.path]
    paths += _paths_in(environment.lines)
    yield from ((environment.file.parent, path) for path in paths)
    if environment.tool == "uv" and "--frozen" not in environment.command:
        for each in (*selection.projects, Project(environment.file.parent)):
            sources = (s for entry in each.tool("uv", "sources").values() for s in tables(entry))
            yield from ((each.folder, path) for path in texts([s.get("path") for s in sources]))


def check_local_paths(
    selection: Selection, environment: Environment | None, root: Path, settings: Settings
) -> Iterator[str]:
    """Raises if the install needs a path that the machines do not get. Yields warnings."""
    for folder, written in dict.fromkeys(_local_paths(selection, environment)):
        path = Path(os.path.normpath(folder / written))
        if os.path.isabs(written):
            # The image or a shared file system may have it.
            yield f"The install reads {written}, which is not sent. Use a relative path."
        elif not path.is_relative_to(root):
            raise UsageError(
                f"The install needs {path}, and the machines get only {root}. Set `root` to "
                f"{os.path.commonpath([path, root])}, with `exclude` for what else is there; "
                "or set `install`."
            )
        elif path != root and path.exists() and not is_uploaded(path, root, settings):
            name = path.relative_to(root).as_posix()
            raise UsageError(
                f"The install needs {name}, which is ignored by git or in `exclude`. "
                f'Add include = ["{name}"] to [tool.remotegpu], or set `install`.'
            )


def cpu_builds(selection: Selection, environment: Environment | None, downloads: bool) -> list[str]:
    """The packages of the torch family that would be CPU builds, each as `name==version`.

    `downloads` says that pip will not find a suitable torch in the image.
    """
    builds: dict[str, dict[str, bool]] = {}
    for package in environment.packages if environment else ():
        is_cpu = "+cpu" in package.version or bool(_CPU_INDEX.search(package.index))
        version = package.version.partition("+")[0]
        builds.setdefault(package.name, {})[f"=={version}" if version else ""] = is_cpu
    only_cpu = downloads and any(map(_MAIN_INDEX_FOR_CPUS.match, selection.lines()))
    for each in (*_constraints(selection), *selection.requirements()):
        if only_cpu or re.search(r"(\+|%2B)cpu", str(each)):
            builds[each.name] = {str(each.specifier).replace("+cpu", ""): True}
    return [
        name + next(iter(found))
        for name, found in builds.items()
        if name in TORCH_FAMILY and all(found.values())
    ]


def refuse_cpu_torch(builds: Sequence[str], environment: Environment | None) -> None:
    where = environment.file.name if environment else "The requirements"
    if environment and environment.is_conda:
        remedy = "Add an environment with the CUDA build (`extras` chooses among pixi's)"
    else:
        listed = ", ".join(f'"{build}"' for build in builds)
        remedy = f"To swap in the CUDA build, add with = [{listed}] to [tool.remotegpu]"
    raise UsageError(
        f"{where} would install a CPU-only build of torch, which cannot use the GPU. {remedy}. "
        "To test without a GPU, empty `check`."
    )


def _outdated(selection: Selection, environment: Environment) -> Iterator[str]:
    top = Project(environment.file.parent)
    exempt = {project.name for project in selection.projects}
    exempt.update(names_in(texts(top.tool("uv").get("override-dependencies"))))
    exempt.update(names_in(texts(top.tool("uv").get("exclude-dependencies"))))
    exempt.update(map(canonicalize_name, top.tool("pdm", "resolution", "overrides")))
    exempt.update(names_in(selection.lines_of(environment.uncovered)))
    for each in parse_requirements(selection.declared()):
        versions = [package.version for package in environment.locked if package.name == each.name]
        try:
            is_met = any(not v or each.specifier.contains(v, prereleases=True) for v in versions)
        except InvalidVersion:
            continue
        # A lock may be for other platforms, or leave the project's extras out.
        may_be_absent = each.marker or not environment.installs_project
        if not (is_met or each.name in exempt or (may_be_absent and not versions)):
            yield f"{each.name}{each.specifier} (locked: {', '.join(versions) or 'nothing'})"


def check_lock(selection: Selection, environment: Environment) -> Iterator[str]:
    """Warns of a lock that no longer meets the requirements. Raises if no machine could mend it."""
    if environment.locked and (outdated := list(dict.fromkeys(_outdated(selection, environment)))):
        fact = f"{environment.file.name} is out of date: the project needs {abbreviate(outdated)}."
        is_pylock = environment.file.name.startswith("pylock")
        remedy = "Export it again." if is_pylock else f"Run `{environment.tool} lock`."
        if environment.tool == "poetry" or "--frozen" in environment.command:
            raise UsageError(f"{fact} {remedy}")
        yield f"{fact} The machines install what it needs. {remedy}"
