"""The installed providers, and what they declare: their settings and the variables of their keys.

A run needs every provider's declarations, to check the config and to keep all keys from the tests.
It needs the code of only one. So a built-in provider's package holds its declarations and imports
its class on demand. Other providers come through the hook in `hookspecs.py`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

from . import hookspecs
from .errors import UsageError
from .options import SETTINGS, Setting
from .text import suggestion

if TYPE_CHECKING:
    from .providers.base import Provider

# By name: the class, in the module or package of that name under `providers/`.
_BUILT_IN = {
    "vast": "VastProvider",
    "runpod": "RunpodProvider",
    "hf": "HuggingFaceProvider",
    "vast-serverless": "VastServerlessProvider",
    "nvidia": "NvidiaProvider",
    "slurm": "SlurmProvider",
    "ssh": "SshProvider",
    "local": "LocalProvider",
}
# Tests use this for downloads. It is withheld only where it is the key of the provider in use.
_ALSO_USED_BY_TESTS = ("HF_TOKEN",)

_pytest_plugins: list[object] = []


@dataclass(frozen=True)
class Entry:
    own_settings: Sequence[Setting[object]]
    key_variables: Sequence[str]
    load: Callable[[], type[Provider]]


def use_pytest_plugins(plugins: Iterable[object]) -> None:
    """From now on, providers that these plugins define count as installed."""
    _pytest_plugins[:] = plugins


def providers(plugins: Iterable[object] = ()) -> dict[str, Entry]:
    """By name. A plugin's provider replaces a built-in one of the same name."""
    classes = [*_from_entry_points(tuple(sys.path))[0]]
    for plugin in (*_pytest_plugins, *plugins):
        # A pytest plugin need not mark its hooks.
        classes += getattr(plugin, "pytest_remotegpu_providers", list)()
    return {**dict(_built_in()), **{each.name: _entry_of(each) for each in classes}}


def provider_class(name: str, plugins: Iterable[object] = ()) -> type[Provider]:
    known = providers(plugins)
    if name not in known:
        raise UsageError(
            f"There is no provider {name}.{suggestion(name, known)} "
            f"Installed: {', '.join(sorted(known))}.{load_failures()}"
        )
    return known[name].load()


def all_settings(preferred: str = "") -> dict[str, Setting[object]]:
    """The common settings, then the providers'. Of two with one name, `preferred`'s counts."""
    entries = sorted(providers().items(), key=lambda pair: pair[0] == preferred)
    own = {each.name: each for _, entry in entries for each in entry.own_settings}
    return {**SETTINGS, **own}


def key_variables() -> set[str]:
    """The variables that may hold some provider's key."""
    return {name for entry in providers().values() for name in entry.key_variables}


def withheld_variables() -> set[str]:
    """No test is ever given these, whichever provider is in use."""
    return key_variables().difference(_ALSO_USED_BY_TESTS)


def load_failures() -> str:
    """For the end of an error about an unknown name, which a broken package may explain."""
    return "".join(f" {failure}" for failure in _from_entry_points(tuple(sys.path))[1])


def check_declarations(provider: type[Provider]) -> None:
    """Raises TypeError for a mistake of the provider's author."""
    if isinstance(provider.key_variables, str):
        raise TypeError(f"{provider.__name__}.key_variables must be a tuple of names")
    for name in (each.name for each in provider.own_settings):
        if name in (*SETTINGS, "profiles") or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            raise TypeError(
                f"{provider.__name__} cannot declare the setting {name!r}. Choose a new name, "
                "in lower case and with dashes, that starts with the provider's"
            )


def _entry_of(provider: type[Provider]) -> Entry:
    return Entry(provider.own_settings, provider.key_variables, lambda: provider)


def _built_in() -> Iterator[tuple[str, Entry]]:
    for name, class_name in _BUILT_IN.items():
        module = importlib.import_module(f".providers.{name.replace('-', '_')}", __package__)
        declared = getattr(module, "OWN_SETTINGS", ()), getattr(module, "KEY_VARIABLES", ())
        yield name, Entry(*declared, functools.partial(getattr, module, class_name))


@functools.cache
def _from_entry_points(search_path: tuple[str, ...]) -> tuple[list[type[Provider]], list[str]]:
    """The classes, and the failures. One broken package must not stop `reap` on other providers."""
    classes: list[type[Provider]] = []
    failures = []
    for point in importlib.metadata.entry_points(group="pytest_remotegpu"):
        manager = pluggy.PluginManager("pytest")
        manager.add_hookspecs(hookspecs)
        try:
            manager.register(point.load())
            classes += (c for found in manager.hook.pytest_remotegpu_providers() for c in found)
        except Exception as error:
            failures.append(f"The provider module {point.value} cannot be loaded: {error!r}.")
    return classes, failures
