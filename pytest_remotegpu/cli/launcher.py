"""`remotegpu run`: pytest with `--remote-gpu`, shielded from what only the machines have.

pytest acts on `-p`, `required_plugins`, `minversion`, warning filters and installed plugins
before any plugin can stop it. Here they are hidden from the local pytest, and sent on unchanged.
"""

from __future__ import annotations

import importlib.util
import os
import shlex
from collections.abc import Iterator, Sequence

import pytest

from ..errors import UsageError
from ..job.arguments import Launched, expand_files

# The plugins that act on this side, and the options that call for them.
_LOCAL_PLUGINS = {
    "--cov": ("pytest_cov.plugin",),
    "-n": ("xdist.plugin",),
    "--numprocesses": ("xdist.plugin",),
    "--html": ("pytest_metadata.plugin", "pytest_html.plugin"),
    "--report-log": ("pytest_reportlog.plugin",),
}
_BLANKED = ("addopts=", "required_plugins=", "filterwarnings=", "minversion=")
_HIDDEN_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")


def _for_this_side(args: Sequence[str]) -> Iterator[str]:
    remaining = iter(args)
    for arg in remaining:
        if arg in ("-p", "-W", "--pythonwarnings"):
            arg += next(remaining, "")
        if arg.startswith("-pno:"):
            yield from ("-p", arg[2:])
        elif not arg.startswith(("-p", "-W", "--pythonwarnings")):
            yield arg


def local_arguments(given: Sequence[str]) -> tuple[pytest.Config, list[str]]:
    """The config that pytest finds, and what it gets here of its `addopts` and of `given`."""
    from _pytest.config import get_config

    args = list(_for_this_side(given))
    config = get_config()
    blanks = [f"--override-ini={each}" for each in _BLANKED if each != "addopts="]
    try:
        # Options that it does not know make it fail, but only after it has read the file.
        config.parse([*blanks, "--noconftest", *args], addopts=False)
    except pytest.UsageError as error:
        if not hasattr(config, "_inipath"):
            raise UsageError(str(error)) from None
    finally:
        config._ensure_unconfigure()
    try:
        addopts = list(config.getini("addopts"))
    except (pytest.UsageError, ValueError, AttributeError, AssertionError) as error:
        raise UsageError(f"pytest's config or its `addopts` cannot be read: {error}") from None
    return config, [*_for_this_side(list(expand_files(addopts))), *args]


def run_pytest(typed: list[str]) -> int:
    saved = {name: os.environ.pop(name) for name in _HIDDEN_VARIABLES if name in os.environ}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    try:
        given = list(expand_files([*shlex.split(saved.get("PYTEST_ADDOPTS", "")), *typed]))
    except ValueError as error:
        raise UsageError(f"PYTEST_ADDOPTS cannot be read: {error}.") from None
    local = local_arguments(given)[1]
    plugins = ["-p", "pytest_remotegpu.plugin"]
    for module in dict.fromkeys(
        module
        for option, modules in _LOCAL_PLUGINS.items()
        for arg in local
        if arg.startswith(option)
        for module in modules
    ):
        if importlib.util.find_spec(module.partition(".")[0]):
            plugins += ["-p", module]
    blanks = [f"--override-ini={each}" for each in _BLANKED]
    return int(pytest.main([*plugins, *blanks, "--remote-gpu", *local], [Launched(typed, saved)]))


def run_command(settings: list[str], command: tuple[str, ...]) -> int:
    """pytest only hosts the run: it has no terminal, no cache and none of the `addopts`."""
    saved = {name: os.environ.pop(name) for name in _HIDDEN_VARIABLES if name in os.environ}
    saved.pop("PYTEST_ADDOPTS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = ("pytest_remotegpu.plugin", "no:terminal", "no:capture", "no:cacheprovider")
    args = [word for plugin in plugins for word in ("-p", plugin)]
    args += [f"--override-ini={each}" for each in _BLANKED]
    return int(pytest.main([*args, "--remote-gpu", *settings], [Launched([], saved, command)]))
