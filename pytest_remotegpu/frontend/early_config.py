"""The first moment of a remote run, before pytest would load the project's conftests."""

from __future__ import annotations

import os
import sys

import pytest

from . import compat
from .config.arguments import in_editor, sort_arguments, started_as_module


def hide_project(config: pytest.Config) -> None:
    """The project's folders must not shadow what we are about to import."""
    shadows = {str(path) for path in config.getini("pythonpath")}
    if started_as_module() or in_editor():
        shadows.add(os.getcwd())
    sys.path[:] = [entry for entry in sys.path if entry not in shadows]


def _switch_off_django(config: pytest.Config) -> None:
    """pytest-django would import the project's settings and apps. Its options stay known."""
    for hook in config.hook.pytest_load_initial_conftests.get_hookimpls():
        # That hook is being called already, so blocking the plugin comes too late for it.
        if hook.plugin_name == "django":
            hook.function = lambda *_: None  # type: ignore[misc]
    config.pluginmanager.set_blocked("django")


def take_over(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    early = config.known_args_namespace
    early.noconftest = True
    arguments = sort_arguments(config, parser, args)

    # The machines check these; here they may name conftests' keys and the project's modules.
    compat.accept_unknown_config_keys(config)
    config.getini("filterwarnings").clear()
    early.pythonwarnings = []
    _switch_off_django(config)
    # Only where xdist would start workers, since some plugins take even -n0 for a sign of them.
    if hasattr(early, "numprocesses") and (early.numprocesses or getattr(early, "tx", None)):
        early.numprocesses, early.dist, early.distload = 0, "no", False
        args.insert(args.index("--") if "--" in args else len(args), "-n0")
    if getattr(early, "cov_source", None):
        # pytest-cov would import a module's parents to find it, and nothing is measured here.
        early.cov_source = [
            source if source is True or os.path.isdir(source) else "pytest_remotegpu_nothing"
            for source in early.cov_source
        ]
    if not early.help and not early.version:
        from .outputs.reporters import adapt_reporters
        from .session import RemoteSession

        adapt_reporters(config)
        config.pluginmanager.register(RemoteSession(config, arguments), "remotegpu-session")
