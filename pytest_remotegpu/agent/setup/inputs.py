"""Tells which files and settings a kept machine's `install` and `build` depend on.

Three sources add up. Some files are known by their names. Scripts are found by following what a
command names and imports. And while a step runs, the file system notes each file that it reads.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ...protocol.spec import Job

LISTS_PACKAGES = re.compile(
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|Pipfile|environment\.ya?ml|pixi\.toml|uv\.toml"
    r"|pylock\..*toml|conda-lock\.yml|\.python-version)$"
    r"|(requirements|constraints|reqs).*\.(txt|in)$|\.lock$"
)
NATIVE = re.compile(
    r"(^|/)(MANIFEST\.in|CMakeLists\.txt|CMakePresets\.json|Cargo\.toml"
    r"|(GNU)?[Mm]akefile(\.\w+)?|configure(\.ac)?|meson[._].*|SCons.*|BUILD(\.bazel)?"
    r"|(hatch_|pdm_|_?)build(_backend)?\.py|csrc/.*)$"
    r"|\.(cmake|mk|bzl|ninja|patch|cuh?|ptx|cl|[ch](c|h|pp|ppm|xx|\+\+|ip)?|[CH]|in[cl]|[it]pp"
    r"|t(cc|xx)|def|i|px[di]|pyx|rs|go|zig|[fF](9[05]|0[38])?|proto|fbs|td|asm|[sS])"
    r"(\.(in|j2|jinja2?|te?mpl(ate)?|tpl|tp|src))?$"
)
TEST_FILE = re.compile(r"(^|/)(test_[^/]*|conftest\.py)$")
_TEST_FOLDER = re.compile(r"(^|/)(tests?|testing)/")
# A build reads these only for the package's metadata.
_DESCRIBES = re.compile(
    r"(?i)(^|/)((readme|licen[cs]e|copying|notice|authors|changes|changelog|history|news)"
    r"(\.(md|rst|txt))?|\.gitignore)$"
)
_READ_BY_BUILD_TOOLS = re.compile(r".*FLAGS|(CMAKE|SKBUILD|PIP|UV)_.*|CC|CXX|CUDA_HOME|.*ARCH_LIST")
_SET_BY_EACH_RUN = ("PYTHONHASHSEED", "PYTHONUNBUFFERED", "COLUMNS", "BUILD_NUMBER")
_RUNS_SCRIPTS = re.compile(r"(^|/)(setup\.py|(hatch|pdm)_build\.py|CMakeLists\.txt|meson\.build)$")
_MAKEFILE = re.compile(r"(^|/)(GNU)?[Mm]akefile$")
# A build reads `__init__.py` for the version, and its imports would bring in the whole package.
_SCRIPT = re.compile(r"(?<!__init__)\.(py|sh|cmake|mk)$")
_IMPORT = re.compile(r"\b(?:from +([\w.]+) +)?import +(\([^)]*|.*)|-m\W+([\w.]+)")
_RUNS_MAKE = re.compile(r"""(^|["'&;|(]|COMMAND) *make\b(?! sure)""", re.MULTILINE)
# An access time that no read can have given a file.
_UNREAD_NS = 10**18


def text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _imported(text: str) -> Iterator[str]:
    for package, names, run in _IMPORT.findall(text):
        inside = (f"{package}.{name}" for name in re.findall(r"[\w.]+", names))
        yield from (name.strip(".").replace(".", "/") + ".py" for name in (package, run, *inside))


def _used_by(text: str, folder: str, project: str, scripts: set[str]) -> set[str]:
    named = [word.lstrip("/") for word in re.findall(r"[\w./-]+", text) if _SCRIPT.search(word)]
    bases = (folder, project)
    paths = (os.path.join(base, name) for name in (*named, *_imported(text)) for base in bases)
    # A path may be joined from parts in code, so a script's base name is enough.
    names, below = set(map(os.path.basename, named)), os.path.join(folder, "")
    nearby = {n for n in scripts if names and n.startswith(below) and os.path.basename(n) in names}
    return nearby | scripts.intersection(map(os.path.normpath, paths))


def scripts_of(command: str | None, job: Job, tree: Path, files: Iterable[str]) -> set[str]:
    """The build files, and what they or the command name or import, however indirectly."""
    if not command:
        return set()
    files = [name for name in files if not TEST_FILE.search(name)]
    scripts = set(filter(_SCRIPT.search, files))
    found = set(filter(_RUNS_SCRIPTS.search, files))
    unread = [("", command), *((name, text_of(tree / name)) for name in found)]
    while unread:
        reader, text = unread.pop()
        used = _used_by(text, os.path.dirname(reader), job["project"] or "", scripts)
        if _RUNS_MAKE.search(text):
            used.update(filter(_MAKEFILE.search, files))
        unread += [(name, text_of(tree / name)) for name in used - found]
        found |= used
    named = set(re.findall(r"[\w.-]+", command))
    return found | {name for name in files if os.path.basename(name) in named}


def recipe_of(job: Job, tree: Path, scripts: Iterable[str]) -> list[object]:
    """The settings that determine an install, and the variables that it is likely to read."""
    names = [os.path.join(job["project"] or "", "Makefile"), *scripts]
    texts = [job["install"] or "", job["build"] or "", *(text_of(tree / name) for name in names)]
    words = set(re.findall(r"\w+", "\n".join(texts)))
    variables = {
        name: value
        for name, value in job["env"].items()
        if name in words or _READ_BY_BUILD_TOOLS.fullmatch(name)
        if name not in (*_SET_BY_EACH_RUN, *job["secrets"])
    }
    interpreter = [job["python"], job["pythons"]]
    return [job["install"], job["build"], job["project"], *interpreter, job["needs"], variables]


def _is_data(name: str) -> bool:
    return not (name.endswith((".py", ".pyi")) or _DESCRIBES.search(name))


def mark_unread(root: Path, files: Iterable[str]) -> None:
    for name in files:
        with contextlib.suppress(OSError):
            path = os.path.join(root, name)
            os.utime(path, ns=(_UNREAD_NS, os.lstat(path).st_mtime_ns), follow_symlinks=False)


def _was_read(path: str) -> bool:
    return not os.path.lexists(path) or os.lstat(path).st_atime_ns != _UNREAD_NS


def _records_reads(folder: Path) -> bool:
    """Not on NFS, nor on a disk that is mounted with `noatime`."""
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b".")
        mark_unread(folder, [probe.name])
        Path(probe.name).read_bytes()
        return _was_read(probe.name)


def files_read(root: Path, files: Iterable[str]) -> set[str]:
    """Since `mark_unread`. If the file system does not tell, all but the modules may have been."""
    if not _records_reads(root.parent):
        return set(filter(_is_data, files))
    read = {name for name in files if _was_read(os.path.join(root, name))}
    # A setup.py may import the whole package, only for its version.
    imported = tuple(name[:-11] for name in read if name.endswith("/__init__.py"))
    return {
        name
        for name in read
        if _is_data(name) or (name.endswith(".py") and not name.startswith(imported))
    }


def like_those_read(added: Iterable[str], read: Iterable[str]) -> set[str]:
    """New files that a step would probably find by a pattern, such as one more template."""

    def kind(name: str) -> tuple[str, str]:
        return os.path.dirname(name), os.path.splitext(name)[1]

    kinds = {kind(name) for name in read if _is_data(name) and not LISTS_PACKAGES.search(name)}
    return {name for name in added if kind(name) in kinds}


def top_packages(names: Iterable[str], files: Collection[str]) -> set[str]:
    """Those that are the `__init__.py` of a top package. An editable install has a list of them."""
    return {
        name
        for name in names
        if name.endswith("/__init__.py") and not _TEST_FOLDER.search(name)
        if os.path.normpath(f"{name}/../../__init__.py") not in files
    }


def data_outside_tests(names: Iterable[str]) -> set[str]:
    """A build may go by the mere presence of such a file."""
    return {name for name in names if _is_data(name) and not _TEST_FOLDER.search(name)}
