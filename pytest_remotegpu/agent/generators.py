"""The scripts that an install may run, such as a generator of kernels, by the look of its files."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .journal import Record

TEST_FILE = re.compile(r"(^|/)(test_[^/]*|conftest\.py)$")
_RUNS_SCRIPTS = re.compile(r"(^|/)(setup\.py|(hatch|pdm)_build\.py|CMakeLists\.txt|meson\.build)$")
_MAKEFILE = re.compile(r"(^|/)(GNU)?[Mm]akefile$")
# A build reads `__init__.py` for the version, and its imports would bring in the whole package.
_SCRIPT = re.compile(r"(?<!__init__)\.(py|sh|cmake|mk)$")
_IMPORT = re.compile(r"\b(?:from +([\w.]+) +)?import +(\([^)]*|.*)|-m\W+([\w.]+)")
_RUNS_MAKE = re.compile(r"""(^|["'&;]|COMMAND) *make\b(?! sure)""", re.MULTILINE)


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
    # A path may be put together from parts.
    names, below = set(map(os.path.basename, named)), os.path.join(folder, "")
    nearby = {n for n in scripts if names and n.startswith(below) and os.path.basename(n) in names}
    return nearby | scripts.intersection(map(os.path.normpath, paths))


def install_scripts(job: Record, tree: Path, files: Iterable[str]) -> set[str]:
    """The build files, and what they or the install command name or import, however indirectly."""
    files = [name for name in files if not TEST_FILE.search(name)]
    scripts = set(filter(_SCRIPT.search, files))
    found = set(filter(_RUNS_SCRIPTS.search, files))
    unread = [("", job["install"] or ""), *((name, text_of(tree / name)) for name in found)]
    while unread:
        reader, text = unread.pop()
        used = _used_by(text, os.path.dirname(reader), job["project"] or "", scripts)
        if _RUNS_MAKE.search(text):
            used.update(filter(_MAKEFILE.search, files))
        unread += [(name, text_of(tree / name)) for name in used - found]
        found |= used
    return found
