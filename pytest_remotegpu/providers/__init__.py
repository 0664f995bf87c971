"""Providers find, launch, list and destroy machines. They know nothing of tests."""

from __future__ import annotations

from collections.abc import Iterable

import pluggy

from .. import hookspecs
from ..errors import UsageError
from ..settings import Settings, suggestion
from .base import Launch, Provider, Route, Tunnel, Workload
from .builtin import Builtin

__all__ = ["Launch", "Provider", "Route", "Tunnel", "Workload", "load_provider"]


def load_provider(settings: Settings, plugins: Iterable[object] = ()) -> Provider:
    """`plugins` are pytest's, which may implement the provider hook too."""
    manager = pluggy.PluginManager("pytest")
    manager.add_hookspecs(hookspecs)
    manager.register(Builtin(settings.provider))
    manager.load_setuptools_entrypoints("pytest_remotegpu")
    for plugin in plugins:
        if hasattr(plugin, "pytest_remotegpu_providers") and not manager.is_registered(plugin):
            manager.register(_Adapter(plugin))
    found = manager.hook.pytest_remotegpu_providers()
    kinds: dict[str, type[Provider]] = {kind.name: kind for each in found[::-1] for kind in each}
    if settings.provider not in kinds:
        raise UsageError(
            f"There is no provider {settings.provider}.{suggestion(settings.provider, kinds)} "
            f"Installed: {', '.join(sorted(kinds))}."
        )
    return kinds[settings.provider](settings)


class _Adapter:
    """Registers the one hook of a pytest plugin, which need not be marked."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin

    @hookspecs.hookimpl
    def pytest_remotegpu_providers(self) -> list[type[Provider]]:
        return list(self._plugin.pytest_remotegpu_providers())  # type: ignore[attr-defined]
