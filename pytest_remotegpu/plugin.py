"""pytest's entry point. It is loaded in every run, so the rest is imported only when asked for."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from . import hookspecs
from .options import SETTINGS, argument_spec

_MARKER = "remote_gpu(vram, count, capability, exclusive): what a test needs of a remote machine"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("remotegpu", "running on remote GPUs")
    group.addoption("--remote-gpu", action="store_true", help="run the tests on remote GPUs")
    for name in SETTINGS:
        group.addoption(f"--remote-gpu-{name}", **argument_spec(name))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, Any]:
    # Not in `pytest_configure`, by when coverage has begun and would measure this file.
    early_config.addinivalue_line("markers", _MARKER)
    if early_config.known_args_namespace.remote_gpu:
        from .frontend.early_config import take_over

        take_over(early_config, parser, args)
    return (yield)
