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

from ...protocol.runner import ALL_TAKEN, PROCESS_VARIABLE
from .cuda import may_fork

# No module reads these while it is imported.
_HARMLESS = ("PYTEST_", "COVERAGE_", "COV_CORE_", "REMOTE_GPU_", "CUDA_VISIBLE_DEVICES")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_HARMLESS)}


def _file_of(module: object) -> str:
    """A lazy module may do anything when it is asked for an attribute."""
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) and os.path.isabs(file) else ""
    return ""


def _is_the_projects(file: str, root: str) -> bool:
    """Its code must be imported where pytest and coverage can see it."""
    is_installed = "-packages/" in file or file.startswith(os.path.dirname(os.__file__) + "/")
    return not is_installed and os.path.realpath(file).startswith(root + "/")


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
            if spec and spec.origin and not _is_the_projects(spec.origin, root):
                hidden.load(name)
        loaded.update(sys.modules.keys() - before)
        files = (_file_of(sys.modules[name]) for name in loaded)
        is_safe = may_fork() and not any(_is_the_projects(file, root) for file in files if file)
    except BaseException:
        is_safe = False
    if not (is_safe and hidden.packages):
        os._exit(0)
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Each process would, and so have further native code.
    with contextlib.suppress(OSError):
        libraries.update(_libraries())
    # What they clean up belongs to all the processes, and not to the first that ends.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    hidden.hide(loaded)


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
            warnings.simplefilter("always")
            importlib.import_module(name)
        self.packages[package] = {}
        self.warned.setdefault(package, []).extend(caught)

    def hide(self, loaded: set[str]) -> None:
        # Filters may go by the module's name.
        self.module_names = {_file_of(module): name for name, module in [*sys.modules.items()]}
        self.brought_along = {name for name in loaded if "." not in name}
        self.path = set(sys.path)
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

    def is_shadowed(self) -> bool:
        """Whether a folder that is new on the path has its own form of a module that was loaded."""
        folders = [folder for folder in sys.path if folder not in self.path]
        specs = (PathFinder.find_spec(name, folders) for name in self.brought_along)
        return any(spec and spec.origin for spec in specs)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        if _environment() != self.environment or self.is_shadowed():
            os._exit(0)
        while stand_in.__name__ in self.packages:
            package = next(iter(self.packages))
            if sys.modules.get(package, stand_in) is not stand_in:
                os._exit(0)  # A mock has taken its place.
            sys.modules.update(self.packages.pop(package))
            _reseed(package)
            for each in self.warned[package]:
                where = (each.filename, each.lineno, self.module_names.get(each.filename, package))
                warnings.warn_explicit(each.message, each.category, *where)
        if not self.packages:
            sys.meta_path.remove(self)
            open(os.path.join(os.environ[PROCESS_VARIABLE], ALL_TAKEN), "w").close()


def _reseed(package: str) -> None:
    """Or every process would draw the same random numbers."""
    if package == "numpy" and "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    elif package == "torch" and hasattr(sys.modules["torch"], "default_generator"):
        sys.modules["torch"].default_generator.seed()
