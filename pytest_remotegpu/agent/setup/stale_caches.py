"""Deletes those of a kept machine's caches that their tools would use although they are stale."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...protocol.spec import Job
from .inputs import LISTS_PACKAGES, NATIVE, TEST_FILE, text_of

_PYTEST_CONFIGS = ("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini")


def _delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with contextlib.suppress(OSError):
            path.unlink()


def delete_stale_kernels(job: Job, changed: set[str], folders: Iterable[str]) -> None:
    def folder(variable: str, default: str) -> Path:
        return Path(job["root"], job["cwd"], os.path.expanduser(variables.get(variable) or default))

    variables = {**os.environ, **job["env"]}
    # After a build that has crashed, torch would wait for its lock for ever. On the user's own
    # host, the lock may be another process's.
    if not job["own_environment"]:
        _delete(folder("TORCH_EXTENSIONS_DIR", "~/.cache/torch_extensions").glob("**/lock"))
    # CuPy does not look at what a kernel includes, nor Numba at other modules that it calls.
    if any(NATIVE.search(name) or LISTS_PACKAGES.search(name) for name in changed):
        _delete(folder("CUPY_CACHE_DIR", "~/.cupy/kernel_cache").glob("*.cubin"))
    if any(name.endswith(".py") and not TEST_FILE.search(name) for name in changed):
        _delete(folder("NUMBA_CACHE_DIR", "~/.cache/numba").glob("*/*.nbi"))
        for name in folders:
            _delete(Path(job["root"], name).glob("__pycache__/*.nbi"))


def delete_bytecode(module: Path) -> None:
    """Python takes it for current if the source has the same size, and time in whole seconds."""
    _delete(module.parent.glob(f"__pycache__/{glob.escape(module.stem)}.*"))


def warning_filters(job: Job, tree: Path) -> list[str]:
    """A warning at compile time comes only once, so bytecode must go when these change."""
    options = re.findall(r"(?:-W|--pythonwarnings|filterwarnings)\0?[^\0]*", "\0".join(job["args"]))
    configs = (text_of(tree / (job["rootdir"] or "") / name) for name in _PYTEST_CONFIGS)
    return [*options, *configs, job["env"].get("PYTHONWARNINGS", "")]
