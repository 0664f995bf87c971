"""What a lock file would install on a machine."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from ..settings import read_toml
from .metadata import MACHINE, table, tables, texts
from .selection import Selection

LARGEST_LOCK = 50 << 20
_TESTS_AN_EXTRA = re.compile(
    r"""extra *(?P<operator>[=!]=) *['"](?P<name>[^'"]*)['"]"""
    r"""|['"](?P<member>[^'"]*)['"] +(?P<negation>not +)?in +(?:extras|dependency_groups)"""
)


@dataclass(frozen=True)
class Locked:
    name: str
    version: str
    # Where it comes from: an index's URL, or a path relative to the lock file. Or neither.
    index: str = ""
    path: str = ""


def read_lock(path: Path) -> dict[str, Any]:
    return read_toml(path, LARGEST_LOCK)


def _applies(marker: object, selected: Collection[str]) -> bool:
    """Evaluates a marker for a machine on which several extras and groups are selected at once."""

    def decide(found: re.Match[str]) -> str:
        is_selected = (found["name"] or found["member"]) in selected
        is_negated = found["operator"] == "!=" or bool(found["negation"])
        return f"os_name {'==' if is_selected != is_negated else '!='} 'posix'"

    try:
        return not marker or Marker(_TESTS_AN_EXTRA.sub(decide, str(marker))).evaluate(MACHINE)
    except (ValueError, LookupError):
        return True


def _locked(package: dict[str, Any]) -> Locked:
    """From an entry in the format of uv, Poetry, PDM or pylock.toml."""
    source = table(package, "source")
    paths = [source.get(key) for key in ("editable", "directory", "virtual", "path")]
    paths += [table(package, key).get("path") for key in ("directory", "archive")]
    paths += [
        package.get("path"),
        source.get("type") in ("directory", "file") and source.get("url"),
    ]
    indexes = texts([source.get("registry"), source.get("url"), package.get("index"), ""])
    name, version = canonicalize_name(str(package.get("name"))), str(package.get("version", ""))
    return Locked(name, version, indexes[0], texts([*paths, ""])[0])


def all_packages(lock: dict[str, Any]) -> list[Locked]:
    return list(map(_locked, tables(lock.get("package", lock.get("packages")))))


def packages_of_flat_lock(lock: dict[str, Any], selection: Selection) -> list[Locked]:
    """For Poetry, PDM and pylock.toml, where each entry has a marker that says when it applies."""
    selected = [part.name for part in selection.parts]
    found = []
    for package in tables(lock.get("package", lock.get("packages"))):
        marker = package.get("marker", package.get("markers"))
        # Poetry may have one for each group.
        if any(_applies(each, selected) for each in table(marker).values() or [marker]):
            found.append(_locked(package))
    return found


def packages_of_uv_lock(lock: dict[str, Any], selection: Selection) -> list[Locked]:
    """Follows the dependency graph from the project, since the lock covers every platform."""
    groups = [*selection.groups, *selection.default_groups]
    groups = [name for each in groups for name in selection.project.groups_within(each)]
    names = [project.name for project in selection.projects]
    # This is how uv's markers refer to extras and groups that conflict.
    selected = [
        f"{kind}-{len(name)}-{name}-{part}"
        for name in names
        for kind, parts in (("extra", selection.extras), ("group", groups))
        for part in parts
    ]
    by_name: dict[str, list[dict[str, Any]]] = {}
    for package in tables(lock.get("package")):
        by_name.setdefault(str(package.get("name")), []).append(package)

    def edges_in(sections: dict[str, Any], keys: Iterable[str]) -> list[dict[str, Any]]:
        return [edge for key in keys for edge in tables(sections.get(key))]

    edges = [{"name": name, "extra": selection.extras, "groups": groups} for name in names]
    edges += edges_in(table(lock, "manifest", "dependency-groups"), groups)
    found: dict[Locked, None] = {}
    seen = set()
    for edge in edges:
        if repr(edge) in seen or not _applies(edge.get("marker"), selected):
            continue
        seen.add(repr(edge))
        for package in by_name.get(str(edge.get("name")), ()):
            if all(
                edge.get(key, package.get(key)) == package.get(key) for key in ("version", "source")
            ):
                found[_locked(package)] = None
                edges += tables(package.get("dependencies"))
                edges += edges_in(table(package, "optional-dependencies"), texts(edge.get("extra")))
                edges += edges_in(table(package, "dev-dependencies"), texts(edge.get("groups")))
    return list(found)


def locked_cuda(packages: Iterable[Locked]) -> float | None:
    """The newest CUDA that these packages are built for."""
    found = []
    for package in packages:
        if local := re.search(r"\+cu(1\d)(\d)", package.version):
            found.append(float(f"{local[1]}.{local[2]}"))
        elif re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?|cuda-version", package.name):
            # A driver runs every minor release of its own major CUDA version.
            found += map(float, re.findall(r"^\d+", package.version))
    return max(found, default=None)
