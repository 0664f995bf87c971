"""pytest's entry point. It is loaded in every run, so the rest is imported only when asked for."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import pytest

from . import hookspecs
from .options import PREFIX, SETTINGS, Setting

_MARKER = "remote_gpu(vram, count, capability, exclusive): what a test needs of a remote machine"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("remotegpu", "running on remote GPUs")
    group.addoption("--remote-gpu", action="store_true", help="run the tests on remote GPUs")
    _add_options(parser, SETTINGS.values())


def _add_options(parser: pytest.Parser, settings: Iterable[Setting[object]]) -> None:
    for setting in settings:
        parser.getgroup("remotegpu").addoption(setting.option, **setting.argument_spec())


def _add_options_of_providers(config: pytest.Config, parser: pytest.Parser) -> None:
    from . import registry

    registry.use_pytest_plugins(config.pluginmanager.get_plugins())
    declared = registry.all_settings()
    _add_options(parser, (declared[name] for name in declared if name not in SETTINGS))


def _ignore_options_of_providers(
    config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    """With the plugin off no provider is loaded, but `addopts` may hold their options."""
    if not any(str(arg).startswith((PREFIX, "@")) for arg in args):
        return
    early = config.known_args_namespace
    # argparse takes an unknown option for a path if it holds a space.
    words = [*parser.parse_known_and_unknown_args(args)[1], *map(str, early.file_or_dir)]
    for option in {word.partition("=")[0] for word in words if word.startswith(PREFIX)}:
        parser.getgroup("remotegpu").addoption(option)
    # The first parse took their values for paths, in which pytest would look for conftests.
    early.file_or_dir = parser.parse_known_args(args).file_or_dir


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, Any]:
    # Not in `pytest_configure`, by when coverage has begun and would measure this file.
    early_config.addinivalue_line("markers", _MARKER)
    early = early_config.known_args_namespace
    if early.remote_gpu:
        from .frontend.compat import quick_imports

        with quick_imports(early_config):
            from .frontend.early_config import hide_project, take_over

            hide_project(early_config)
            _add_options_of_providers(early_config, parser)
            take_over(early_config, parser, args)
    elif early.help:
        _add_options_of_providers(early_config, parser)
    else:
        _ignore_options_of_providers(early_config, parser, args)
    return (yield)
