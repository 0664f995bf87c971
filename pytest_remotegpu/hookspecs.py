"""The hook through which every provider is registered.

A package implements it in a module that it names under the entry point group
`pytest_remotegpu`. That group is loaded only when a provider is needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from .providers.base import Provider

hookspec = pluggy.HookspecMarker("pytest")
hookimpl = pluggy.HookimplMarker("pytest")


@hookspec
def pytest_remotegpu_providers() -> list[type[Provider]]:
    """Return provider classes. The `provider` setting picks one by its `name`."""
    raise NotImplementedError
