"""Picks the extras, dependency groups and requirements files that the tests need on a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import UsageError
from ..text import suggestion
from .metadata import INCLUDES_A_FILE, Project, names_in, parse_requirements, tables, texts
from .tox import read_tox

TEST_NAMES = ("test", "tests", "testing")
DEV_NAMES = ("dev", "develop", "development")
# The usual names of a CUDA backend, the preferred first.
_BACKEND_NAMES = ("cuda", "gpu", "cuda12", "cu12", "cu128")
_NAMES_A_BACKEND = re.compile(r"cu(da|\d|$)|gpu|cpu|rocm|xpu")
_CUDA = re.compile(r"(?<![a-z])(cuda|cupy|gpu|nvidia|cu(?=\d))")
_NOT_CUDA = re.compile(r"(?<![a-z])(cpu|rocm|xpu|amd|intel|mps|metal|tpu|npu)(?![a-z])")
_CUDA_VERSION = re.compile(r"cu(?:da)?[-_]?(1\d)[-.]?(\d)?")
# That of the default images. It supports the most GPU generations.
_BEST_CUDA = 12.8


class Part(NamedTuple):
    """An optional part of a project."""

    kind: str  # "extra" or "group"
    name: str


@dataclass
class Selection:
    project: Project
    parts: list[Part] = field(default_factory=list)
    # Requirements files, relative to the project.
    files: list[str] = field(default_factory=list)
    # Requirements that only tox or `tests_require` lists.
    packages: list[str] = field(default_factory=list)
    uses_tox: bool = False
    # uv's default groups: those that it will install, and those that conflict with `parts`.
    default_groups: list[str] = field(default_factory=list)
    dropped_groups: list[str] = field(default_factory=list)

    @property
    def extras(self) -> list[str]:
        return [part.name for part in self.parts if part.kind == "extra"]

    @property
    def groups(self) -> list[str]:
        return [part.name for part in self.parts if part.kind == "group"]

    @property
    def projects(self) -> list[Project]:
        """From the root of a uv workspace, all members are installed."""
        return [self.project, *self.project.members]

    def lines_of(self, parts: Iterable[Part]) -> Iterator[str]:
        for kind, name in parts:
            for project in self.projects:
                yield from project.of_extras([name]) if kind == "extra" else project.group(name)

    def declared(self) -> list[str]:
        """The requirements in the project's own metadata, which is what a lock file covers."""
        own = (line for project in self.projects for line in project.dependencies())
        return [*own, *self.lines_of(self.parts)]

    def lines(self) -> list[str]:
        listed = (line for name in self.files for line in self.project.listed_in(name))
        return [*self.declared(), *listed, *self.packages]

    def requirements(self) -> list[Requirement]:
        return list(parse_requirements(self.lines()))

    def describe(self) -> list[str]:
        own = [name for name in ("pyproject.toml", "setup.py") if self.project.text(name)]
        parts = [f"{kind} {name}" for kind, name in sorted(self.parts)]
        return [*own, *parts, *self.files, *(["tox's settings"] if self.uses_tox else [])]

    def available(self) -> list[Part]:
        extras = (Part("extra", name) for each in self.projects for name in each.extras)
        groups = (Part("group", name) for each in self.projects for name in each.groups)
        return list(dict.fromkeys([*extras, *groups]))

    def named(self, names: Sequence[str]) -> list[Part]:
        available = self.available()
        wanted = (Part(kind, name) for kind in ("extra", "group") for name in names)
        return [part for part in wanted if part in available]


def select(project: Project, wanted_extras: Sequence[str], workspace: Project | None) -> Selection:
    """`workspace` is the root of the uv workspace that the project is a member of."""
    selection = Selection(project)
    asked = [_part_named(selection, canonicalize_name(name)) for name in wanted_extras]
    _add_test_dependencies(selection)
    conflicts = _conflicts(selection, workspace)
    # Earlier parts win a conflict.
    chosen: list[Part] = list(asked)

    def fits(part: Part) -> bool:
        own = _expanded(project, part)
        others = {each for other in chosen for each in _expanded(project, other)} - own
        return not any(own & conflict and others & conflict for conflict in conflicts)

    def take(parts: Iterable[Part]) -> list[Part]:
        start = len(chosen)
        for part in parts:
            if part not in chosen and fits(part):
                chosen.append(part)
        return chosen[start:]

    for_tests = take(selection.parts)
    backends = take(_cuda_backends(selection, conflicts))
    names = [part.name for part in chosen]
    if not backends and not any(map(_NAMES_A_BACKEND.match, names)):
        usable = (p for p in selection.named(_BACKEND_NAMES) if any(selection.lines_of([p])))
        backends = take(list(filter(fits, usable))[:1])
    for_tests += take(selection.named([f"test-{part.name}" for part in backends]))
    selection.parts = [*backends, *for_tests, *dict.fromkeys(asked)]

    defaults = _default_groups(selection)
    selection.default_groups = [part.name for part in take(defaults)]
    selection.dropped_groups = [part.name for part in defaults if part not in chosen]
    if main := project.main_requirement_file:
        selection.files.insert(0, main)
    return selection


def _part_named(selection: Selection, name: str) -> Part:
    if found := selection.named([name]):
        return found[0]
    if not selection.project.lists_its_extras:
        return Part("extra", name)
    known = [part.name for part in selection.available()]
    raise UsageError(
        f"`extras` names {name}, which the project in {selection.project.folder} does not have."
        f"{suggestion(name, known)} It has: {', '.join(known) or 'none'}."
    )


def _add_test_dependencies(selection: Selection) -> None:
    project = selection.project
    # Development tools are many and slow to install, so they are the second choice.
    for names in (TEST_NAMES, DEV_NAMES):
        selection.parts = selection.named(names)
        selection.files = [] if selection.parts else project.requirement_files(names)
        if selection.parts or selection.files:
            # setup.py may compute an extra, whose content is then unknown.
            is_unknown = not all(any(selection.lines_of([part])) for part in selection.parts)
            if names == TEST_NAMES or is_unknown or "pytest" in names_in(selection.lines()):
                return
            break

    tox = read_tox(project)
    selection.uses_tox = bool(tox.deps or tox.extras or tox.groups)
    if selection.uses_tox:
        selection.parts += [part for part in selection.named(tox.extras) if part.kind == "extra"]
        selection.parts += [part for part in selection.named(tox.groups) if part.kind == "group"]
        selection.files += [m[1] for m in map(INCLUDES_A_FILE.match, tox.deps) if m]
        selection.packages = [str(each) for each in parse_requirements(tox.deps)]
        return
    selection.packages = list(map(str, parse_requirements(project.setup_argument("tests_require"))))
    if not selection.packages:
        lists = {part: names_in(selection.lines_of([part])) for part in selection.available()}
        with_pytest = [part for part, names in lists.items() if "pytest" in names]
        selection.parts += sorted(with_pytest, key=lambda part: len(lists[part]))[:1]


def _expanded(project: Project, part: Part) -> set[Part]:
    if part.kind == "extra":
        return {part}
    return {Part("group", name) for name in project.groups_within(part.name)}


def _conflicts(selection: Selection, workspace: Project | None) -> list[set[Part]]:
    """The sets in `[tool.uv] conflicts`. At most one part of each can be installed."""
    found = []
    names = {project.name for project in selection.projects}
    for project in filter(None, [*selection.projects, workspace]):
        declared = project.tool("uv").get("conflicts")
        for conflict in declared if isinstance(declared, list) else ():
            parts = {
                Part(kind, canonicalize_name(str(entry[kind])))
                for entry in tables(conflict)
                for kind in ("extra", "group")
                if kind in entry and canonicalize_name(entry.get("package", project.name)) in names
            }
            found.append(parts.intersection(selection.available()))
    return found


def _evidence(selection: Selection, part: Part) -> str:
    """The text that tells which hardware a part is for: its name, packages and their indexes."""
    words = [part.name, *selection.lines_of([part])]
    for project in selection.projects:
        urls = {i.get("name"): str(i.get("url")) for i in tables(project.tool("uv").get("index"))}
        for sources in project.tool("uv", "sources").values():
            for source in tables(sources):
                if canonicalize_name(str(source.get(part.kind))) == part.name:
                    words.append(urls.get(source.get("index")) or str(source.get("index")))
    return " ".join(words).lower()


def _cuda_backends(selection: Selection, conflicts: list[set[Part]]) -> Iterator[Part]:
    """The parts of each conflict among hardware backends that may use CUDA, the best first."""
    for conflict in conflicts:
        evidence = {part: _evidence(selection, part) for part in sorted(conflict)}
        ranks = {part: backend_rank(text) for part, text in evidence.items()}
        if any(_CUDA.search(text) or _NOT_CUDA.search(text) for text in evidence.values()):
            yield from sorted(filter(ranks.get, ranks), key=lambda part: -ranks[part])


def backend_rank(evidence: str) -> float:
    """How well a backend suits the machines, from its description: 0 is not at all."""
    if not _CUDA.search(evidence):
        return 0 if _NOT_CUDA.search(evidence) else 1
    found = _CUDA_VERSION.search(evidence)
    version = float(f"{found[1]}.{found[2] or 8}") if found else _BEST_CUDA
    # An older CUDA lacks the newest GPUs, and a newer one needs a newer driver.
    rank = 100 - version if version >= _BEST_CUDA else version
    return rank / 10 if _NOT_CUDA.search(evidence) else rank


def _default_groups(selection: Selection) -> list[Part]:
    found = []
    for project in selection.projects:
        declared = project.tool("uv").get("default-groups", ["dev"])
        names = project.groups if declared == "all" else map(canonicalize_name, texts(declared))
        found += [Part("group", name) for name in names if name in project.groups]
    return list(dict.fromkeys(found))
