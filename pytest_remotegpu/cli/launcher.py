"""`remotegpu run`: pytest with `--remote-gpu`, shielded from what only the machines have.

pytest acts on `-p`, `required_plugins`, `minversion`, `pythonpath`, warning filters and installed
plugins before any plugin can stop it. Here they are hidden from the local pytest, and sent on
unchanged. So nothing of the project is imported, whatever its config says.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import pytest

from .. import values
from ..errors import UsageError
from ..frontend import compat
from ..frontend.config.arguments import Launched
from ..job.arguments import expand_files
from ..registry import all_settings

# The plugins that act on this side, and the options that call for them.
_LOCAL_PLUGINS = {
    "--cov": ("pytest_cov.plugin",),
    "-n": ("xdist.plugin",),
    "--numprocesses": ("xdist.plugin",),
    "--html": ("pytest_metadata.plugin", "pytest_html.plugin"),
    "--json-report": ("pytest_jsonreport.plugin",),
    "--report-log": ("pytest_reportlog.plugin",),
}
_BLANKED = ("required_plugins", "filterwarnings", "minversion")


def _for_this_side(args: Sequence[str]) -> Iterator[str]:
    remaining = iter(args)
    for arg in remaining:
        if arg in ("-p", "-W", "--pythonwarnings"):
            arg += next(remaining, "")
        # Without one of our own plugins, the local pytest would run the tests itself.
        if arg.startswith("-pno:") and "remotegpu" not in arg:
            yield from ("-p", arg[2:])
        elif not arg.startswith(("-p", "-W", "--pythonwarnings")):
            yield arg


def with_last_options(args: Sequence[str], options: Iterable[str]) -> list[str]:
    """Add options where they outrank those in `args`: at the end, or else before `--`."""
    end = args.index("--") if "--" in args else len(args)
    return [*args[:end], *options, *args[end:]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"pytest's arguments cannot be read: {message}.")


def split_settings(args: Sequence[str], *more: str) -> tuple[argparse.Namespace, list[str]]:
    """Our options, for `load_settings`, and the other arguments.

    Each of `more` is a further option to take out, in all its spellings with spaces between them.
    """
    parser = _Parser(add_help=False, allow_abbrev=False)
    for spellings in more:
        parser.add_argument(*spellings.split())
    for setting in all_settings().values():
        parser.add_argument(setting.option, **setting.argument_spec())
    return parser.parse_known_args(args)


def _blanked(args: Sequence[str], *more_keys: str) -> list[str]:
    return with_last_options(args, (f"--override-ini={key}=" for key in (*_BLANKED, *more_keys)))


def _find_config(args: Sequence[str]) -> pytest.Config:
    saved = Launched.hide_variables()
    # In pytest 8.0 that plugin reads `pythonpath`, and fails on a blank if there is no config file.
    harmless = ["--noconftest", "-p", "no:python_path", *_blanked(args, "pythonpath")]
    try:
        return compat.read_config(harmless)
    finally:
        del os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
        os.environ.update(saved)


@dataclass(frozen=True)
class LocalArguments:
    """The config that pytest finds here, and the arguments that the local pytest may act on."""

    config: pytest.Config
    # From the config's `addopts`, PYTEST_ADDOPTS and the command line, with `@files` expanded.
    args: list[str]


def local_arguments(typed: Sequence[str]) -> LocalArguments:
    try:
        added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
    except ValueError as error:
        raise UsageError(f"PYTEST_ADDOPTS cannot be read: {error}.") from None
    args = list(_for_this_side(list(expand_files([*added, *typed]))))
    config = _find_config(args)
    try:
        addopts = list(config.getini("addopts"))
    except (pytest.UsageError, ValueError, AttributeError, AssertionError) as error:
        raise UsageError(f"pytest's config or its `addopts` cannot be read: {error}") from None
    return LocalArguments(config, [*_for_this_side(list(expand_files(addopts))), *args])


def _launch(args: Sequence[str], has_config_file: bool, launched: Launched) -> int:
    blanked = _blanked(args, "addopts", *(["pythonpath"] if has_config_file else []))
    return int(pytest.main(["-p", "pytest_remotegpu.plugin", "--remote-gpu", *blanked], [launched]))


def _named_local_plugins(typed: Sequence[str]) -> tuple[str, ...]:
    """Not those of a config file, which must not make this side import anything."""
    setting = all_settings()["local-plugins"]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(setting.option, action="append", nargs="?", const="", dest="names")
    names = parser.parse_known_args(typed)[0].names or os.environ.get(setting.variable, "")
    return values.names(names)


def run_pytest(typed: list[str], local: Sequence[str] | None = None) -> int:
    """The machines get `typed`. So does the local pytest, unless `local` is given.

    `local` must name a config file with `-c`. Then the project's own is left to the machines.
    """
    has_config_file = True
    if local is None:
        found = local_arguments(typed)
        named = [f"-p{name}" for name in _named_local_plugins(typed)]
        local, has_config_file = [*named, *found.args], found.config.inipath is not None
    modules = dict.fromkeys(
        module
        for option, modules in _LOCAL_PLUGINS.items()
        if any(arg.startswith(option) for arg in local)
        for module in modules
        if importlib.util.find_spec(module.partition(".")[0])
    )
    plugins = [word for module in modules for word in ("-p", module)]
    return _launch([*plugins, *local], has_config_file, Launched(typed, Launched.hide_variables()))


def pytest_location() -> tuple[Path, Path | None]:
    """The rootdir and the config file that pytest finds from the current folder."""
    config = _find_config([])
    return config.rootpath, config.inipath
