"""Whether what a kept machine has installed or built may differ from the project as it is now."""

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

from .generators import TEST_FILE, text_of
from .journal import Record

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
_SETTINGS = ("install", "build", "project", "python", "pythons", "needs")
_READ_BY_BUILD_TOOLS = re.compile(r".*FLAGS|(CMAKE|SKBUILD|PIP|UV)_.*|CC|CXX|CUDA_HOME|.*ARCH_LIST")
_BUILD_FILES = ("setup.py", "CMakeLists.txt", "Makefile")
_SET_BY_EACH_RUN = ("PYTHONHASHSEED", "PYTHONUNBUFFERED", "COLUMNS", "BUILD_NUMBER")


def _commands(job: Record) -> str:
    return f"{job['install'] or ''}\n{job['build'] or ''}"


def recipe_of(job: Record, tree: Path) -> list[object]:
    """The settings that an install goes by, and the variables that it is likely to read."""
    words = set(re.findall(r"\w+", _commands(job)))
    for name in _BUILD_FILES:
        words.update(re.findall(r"\w+", text_of(tree / (job["project"] or "") / name)))
    variables = {
        name: value
        for name, value in job["env"].items()
        if name in words or _READ_BY_BUILD_TOOLS.fullmatch(name)
        if name not in (*_SET_BY_EACH_RUN, *job["secrets"])
    }
    return [*(job[key] for key in _SETTINGS), variables]


def call_for_an_install(changed: set[str], job: Record, python: str) -> bool:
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


def uninstall_copies(job: Record) -> None:
    """pip passes over a wheel of the version that it has, whatever is in it."""
    pythons = [os.path.join(job["root"], job["project"] or "", ".venv/bin/python")]
    # Even an install that failed has left the script that stands for its interpreter.
    with contextlib.suppress(OSError, IndexError):
        pythons.append(shlex.split(Path(job["home"], "bin/python").read_text(), True)[1])
    for info in {info for python in pythons for info in _copies(job, python)}:
        for path in _files_of(info):
            with contextlib.suppress(OSError):
                path.unlink()
                os.removedirs(path.parent)
        shutil.rmtree(info, ignore_errors=True)


def mend_kernel_caches(job: Record, changed: set[str], modules: Iterable[str]) -> None:
    """What frameworks compile during the tests outlasts a run too."""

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


def _copies(job: Record, python: str) -> Iterator[Path]:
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
