"""Decides whether a kept machine must install again, because an input of its install changed."""

from __future__ import annotations

import contextlib
import csv
import glob
import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from ...protocol.spec import Job

_AFFECTS_THE_INSTALL = re.compile(
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|MANIFEST\.in|Pipfile|environment\.ya?ml|pixi\.toml"
    r"|uv\.toml|pylock\..*toml|\.python-version|CMakeLists\.txt|CMakePresets\.json|Cargo\.toml"
    r"|(GNU)?[Mm]akefile(\.\w+)?|configure(\.ac)?|meson[._].*|SCons.*|BUILD(\.bazel)?"
    r"|(hatch_|pdm_|_?)build(_backend)?\.py|csrc/.*)$"
    r"|(requirements|constraints|reqs).*\.(txt|in)$"
    r"|\.(lock|cmake|mk|bzl|ninja|patch|cuh?|ptx|cl|[ch](c|h|pp|ppm|xx|\+\+|ip)?|[CH]|in[cl]|[it]pp"
    r"|t(cc|xx)|def|i|px[di]|pyx|rs|go|zig|[fF](9[05]|0[38])?|proto|fbs|td|asm|[sS])"
    r"(\.(in|j2|jinja2?|te?mpl(ate)?|tpl|tp|src))?$"
)
_READ_BY_BUILD_TOOLS = re.compile(r".*FLAGS|(CMAKE|SKBUILD|PIP|UV)_.*|CC|CXX|CUDA_HOME|.*ARCH_LIST")
_BUILD_FILES = ("setup.py", "CMakeLists.txt", "Makefile")
_SET_BY_EACH_RUN = ("PYTHONHASHSEED", "PYTHONUNBUFFERED", "COLUMNS", "BUILD_NUMBER")


def _commands(job: Job) -> str:
    return f"{job['install'] or ''}\n{job['build'] or ''}"


def recipe_of(job: Job, tree: Path) -> list[object]:
    """The settings that determine an install, and the variables that it is likely to read."""
    words = set(re.findall(r"\w+", _commands(job)))
    for name in _BUILD_FILES:
        words.update(re.findall(r"\w+", text_of(tree / (job["project"] or "") / name)))
    variables = {
        name: value
        for name, value in job["env"].items()
        if name in words or _READ_BY_BUILD_TOOLS.fullmatch(name)
        if name not in (*_SET_BY_EACH_RUN, *job["secrets"])
    }
    interpreter = [job["python"], job["pythons"]]
    return [job["install"], job["build"], job["project"], *interpreter, job["needs"], variables]


def needs_reinstall(changed: set[str], job: Job, python: str) -> bool:
    # A script that a command names is a build file too.
    named = set(re.findall(r"[\w.-]+", _commands(job)))
    if any(_AFFECTS_THE_INSTALL.search(n) or os.path.basename(n) in named for n in changed):
        return True
    # Cython and mypyc compile modules, and Python then prefers the binary.
    modules = (os.path.join(job["root"], n[:-3]) for n in changed if n.endswith(".py"))
    if any(glob.glob(glob.escape(module) + ".*so") for module in modules):
        return True
    # Unless the install is editable, an edited module would be tested in its old form.
    copies = [*_copies(job, python)]
    if not (copies or re.search(r"setup\.py +install|\.whl|--target", job["install"] or "")):
        return False
    folders = {path.parent.name for info in copies for path in _files_of(info)}
    return any(not TEST_FILE.search(n) or Path(n).parent.name in folders for n in changed)


def uninstall_copies(job: Job) -> None:
    """Removes non-editable installs of the project: pip skips a wheel whose version it has."""
    pythons = [os.path.join(job["root"], job["project"] or "", ".venv/bin/python")]
    # The `python` shim names the interpreter, and exists even if the last install failed.
    with contextlib.suppress(OSError, IndexError):
        pythons.append(shlex.split(Path(job["home"], "bin/python").read_text(), True)[1])
    for info in {info for python in pythons for info in _copies(job, python)}:
        for path in _files_of(info):
            with contextlib.suppress(OSError):
                path.unlink()
                os.removedirs(path.parent)
        shutil.rmtree(info, ignore_errors=True)


def invalidate_kernel_caches(job: Job, changed: set[str], modules: Iterable[str]) -> None:
    """Deletes the cached kernels that a framework would use although their source has changed."""

    def folder(variable: str, default: str) -> Path:
        return Path(job["root"], job["cwd"], os.path.expanduser(variables.get(variable) or default))

    variables = {**os.environ, **job["env"]}
    # After a build that was cut short, torch would wait for its lock for ever.
    stale = [*folder("TORCH_EXTENSIONS_DIR", "~/.cache/torch_extensions").glob("**/lock")]
    # CuPy does not look at what a kernel includes, nor Numba at other modules that it calls.
    if any(map(_AFFECTS_THE_INSTALL.search, changed)):
        stale += folder("CUPY_CACHE_DIR", "~/.cupy/kernel_cache").glob("*.cubin")
    if any(name.endswith(".py") and not TEST_FILE.search(name) for name in changed):
        stale += folder("NUMBA_CACHE_DIR", "~/.cache/numba").glob("*/*.nbi")
        for name in set(map(os.path.dirname, modules)):
            stale += Path(job["root"], name).glob("__pycache__/*.nbi")
    for path in stale:
        with contextlib.suppress(OSError):
            path.unlink()


def _copies(job: Job, python: str) -> Iterator[Path]:
    """The `.dist-info` folders of what was installed from the project, and not as editable."""
    prefix = os.path.dirname(os.path.dirname(python))
    for folder in (prefix, f"{prefix}/local", os.path.expanduser("~/.local")):
        for path in Path(folder).glob("lib*/python*/*-packages/*.dist-info/direct_url.json"):
            origin = json.loads(path.read_text())
            is_ours = f"{job['root']}/" in unquote(origin["url"]) + "/"
            if is_ours and not origin.get("dir_info", {}).get("editable"):
                yield path.parent


def _files_of(info: Path) -> list[Path]:
    with contextlib.suppress(OSError), open(info / "RECORD", newline="") as file:
        return [info.parent / row[0] for row in csv.reader(file) if row]
    return []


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
    # A path may be joined from parts in code, so a script's base name is enough.
    names, below = set(map(os.path.basename, named)), os.path.join(folder, "")
    nearby = {n for n in scripts if names and n.startswith(below) and os.path.basename(n) in names}
    return nearby | scripts.intersection(map(os.path.normpath, paths))


def install_scripts(job: Job, tree: Path, files: Iterable[str]) -> set[str]:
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
