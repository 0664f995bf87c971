"""Which heavy modules are worth importing once, ahead of the processes that need them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection
from pathlib import Path

from ..errors import UsageError
from ..settings import Settings

# Importing these starts neither a thread nor CUDA. Each may need those before it.
_KNOWN = ("numpy", "torch", "jax")
_IMPORT = re.compile(rf"(?m)^(?:import|from) +({'|'.join(_KNOWN)})\b")
_FILES_TO_READ = 40
_BYTES_TO_READ = 20_000


def _imports(path: Path) -> set[str]:
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return set(_IMPORT.findall(file.read(_BYTES_TO_READ)))
    return set()


def modules_to_preload(
    settings: Settings, rootdir: Path, files: Collection[str], frameworks: Collection[str]
) -> list[str]:
    words = [name.lower() for name in settings.preload]
    if words == ["off"]:
        return []
    if words != ["auto"]:
        for name in settings.preload:
            if not re.fullmatch(r"(?!(auto|off)$)[^\W\d]\w*(\.\w+)*", name):
                raise UsageError(f"`preload` takes auto, off, or names of modules: not {name!r}.")
        return list(settings.preload)
    sample = list(itertools.islice(files, 0, None, len(files) // _FILES_TO_READ + 1))
    folders = {folder for name in sample for folder in Path(name).parents}
    everywhere = set(frameworks).union(*(_imports(rootdir / f / "conftest.py") for f in folders))
    found = [everywhere | _imports(rootdir / name) for name in sample]
    # A file that leaves one of them out goes without all.
    common = {name for name in _KNOWN if 2 * sum(name in each for each in found) > len(found)}
    return [name for name in _KNOWN if name in common or (name == "numpy" and common)]
