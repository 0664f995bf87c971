"""Imports heavy modules in the fork server, and hides them until a test process asks for them.

A process gets such a module only if importing it afresh would have come to the same. Otherwise it
ends, and its file is collected again without them.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import importlib.util
import os
import sys
import warnings
import weakref
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .gpu import may_fork
from .process import ALL_TAKEN, PROCESS_VARIABLE

# No module reads these while it is imported.
_HARMLESS = ("PYTEST_", "COVERAGE_", "COV_CORE_", "REMOTE_GPU_", "CUDA_VISIBLE_DEVICES")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_HARMLESS)}


def preload(names: list[str], root: str) -> None:
    hidden = _Hidden()
    # What a plugin has imported, every process has anyway.
    names = [name for name in names if name.partition(".")[0] not in sys.modules]
    # Exit handlers run last to first, so this one runs after all that need those modules.
    atexit.register(_skip_teardown, loaded := set[str](), libraries := set[str]())
    before = set(sys.modules)
    try:
        for name in names:
            spec = importlib.util.find_spec(name.partition(".")[0])
            # The project's own code must be imported where pytest and coverage can see it.
            origin = os.path.realpath(spec.origin) if spec and spec.origin else root + "/"
            if "-packages/" in origin or not origin.startswith(root + "/"):
                hidden.load(name)
        is_safe = may_fork()
    except BaseException:
        is_safe = False
    if not (is_safe and hidden.packages):
        os._exit(0)
    loaded.update(sys.modules.keys() - before)
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Each process would, and so have further native code.
    with contextlib.suppress(OSError):
        libraries.update(_libraries())
    # What they clean up belongs to all the processes, and not to the first that ends.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    hidden.hide()


def _libraries() -> set[str]:
    with open("/proc/self/maps", errors="replace") as file:
        paths = {line.split(None, 5)[-1] for line in file if " r-xp " in line}
    return {path for path in paths if "/lib-dynload/" not in path}


def _skip_teardown(names: set[str], libraries: set[str]) -> None:
    """Taking torch apart at exit takes longer than pytest does over a small file."""
    modules = [sys.modules.pop(name) for name in names if name in sys.modules]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    # With any further native code, such as CUDA or an extension, all destructors run as usual.
    with contextlib.suppress(OSError, AttributeError):
        if _libraries() == libraries:
            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)


class _Hidden:
    """The finder and the loader of the preloaded packages."""

    def __init__(self) -> None:
        # In the order of loading, since each may need those before it.
        self.packages: dict[str, dict[str, ModuleType]] = {}
        self.warned: dict[str, list[warnings.WarningMessage]] = {}

    def load(self, name: str) -> None:
        package = name.partition(".")[0]
        with warnings.catch_warnings(record=True) as caught:
            importlib.import_module(name)
        self.packages[package] = {}
        self.warned.setdefault(package, []).extend(caught)

    def hide(self) -> None:
        for name in list(sys.modules):
            if name.partition(".")[0] in self.packages:
                self.packages[name.partition(".")[0]][name] = sys.modules.pop(name)
        self.environment = _environment()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.packages:
            return None
        spec = PathFinder.find_spec(name)
        if not spec or spec.origin != self.packages[name][name].__file__:
            os._exit(0)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        if _environment() != self.environment:
            os._exit(0)
        while stand_in.__name__ in self.packages:
            package = next(iter(self.packages))
            if sys.modules.get(package, stand_in) is not stand_in:
                os._exit(0)  # A mock has taken its place.
            sys.modules.update(self.packages.pop(package))
            _reseed(package)
            for each in self.warned[package]:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        if not self.packages:
            sys.meta_path.remove(self)
            open(os.path.join(os.environ[PROCESS_VARIABLE], ALL_TAKEN), "w").close()


def _reseed(package: str) -> None:
    """Or every process would draw the same random numbers."""
    if package == "numpy" and "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    elif package == "torch" and hasattr(sys.modules["torch"], "default_generator"):
        sys.modules["torch"].default_generator.seed()
