"""Lets a package export names without importing their modules until they are asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from typing import Any


def lazy_exports(package: str, names: Collection[str], *modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which finds each of `names` in one of `modules`."""

    def find(name: str) -> Any:
        for module in modules if name in names else ():
            if name in (found := vars(importlib.import_module(module, package))):
                return found[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
