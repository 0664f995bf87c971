"""Sorts pytest's command line into `Arguments`, and refuses the options that cannot work."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from ...errors import UsageError
from ...job.arguments import LOCAL_OPTIONS, Arguments, expand_files
from ...job.output_files import possible_outputs, take_known
from ...options import PREFIX, takes_value
from ...registry import all_settings, load_failures
from ...text import suggestion
from .. import compat
from ..console.keyboard import has_input

_HIDDEN_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_NUMPROCESSES, _DIST = r"-n|--numprocesses\b", r"--dist\b"
_NEEDS_PROJECT = "it runs no tests. Leave out --remote-gpu"
_IN_ORDER = "it needs the tests to run one after another. Use -x, then --lf or --ff"
_REFUSED = {
    "looponfail": ("--looponfail", "it would rent machines again and again. Use --lf"),
    "showfixtures": ("--fixtures", _NEEDS_PROJECT),
    "show_fixtures_per_test": ("--fixtures-per-test", _NEEDS_PROJECT),
    "markers": ("--markers", _NEEDS_PROJECT),
    "setuponly": ("--setup-only", _NEEDS_PROJECT),
    "setupplan": ("--setup-plan", _NEEDS_PROJECT),
    "stepwise": ("--stepwise", _IN_ORDER),
    "stepwise_skip": ("--stepwise-skip", _IN_ORDER),
    "stepwise_reset": ("--stepwise-reset", _IN_ORDER),
}


@dataclass(eq=False)
class Launched:
    """Registered as a plugin by `remotegpu run`, which has hidden these from pytest."""

    arguments: list[str]
    variables: dict[str, str]

    @staticmethod
    def hide_variables() -> dict[str, str]:
        """Take pytest's variables out of the environment, and return them."""
        saved = {name: os.environ.pop(name) for name in _HIDDEN_VARIABLES if name in os.environ}
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return saved


def started_as_module() -> bool:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name == "pytest.__main__"


def in_editor() -> bool:
    """Whether VS Code or PyCharm has started this. Both make the current folder importable."""
    return "vscode_pytest" in sys.modules or "_jb_runner_tools" in sys.modules


def _without_local(args: Sequence[str], unknown: Sequence[str]) -> Iterator[str]:
    remaining = iter(args)
    for arg in remaining:
        name = arg.partition("=")[0]
        if arg == "--":
            yield from (arg, *remaining)
        elif not (name in LOCAL_OPTIONS or name.startswith(PREFIX)) or arg in unknown:
            yield arg
        elif LOCAL_OPTIONS.get(name, takes_value(name)) and arg == name:
            next(remaining, None)


def _take(option: str, args: list[str]) -> str | None:
    """Remove an option of pytest-xdist's, which need not be installed, and return its value."""
    value, remaining = None, iter(args[:])
    args.clear()
    for arg in remaining:
        found = re.fullmatch(rf"(?:{option})(?:=?(\w+))?", arg)
        if found:
            value = found[1] or next(remaining, "")
        else:
            args.extend([arg, *remaining] if arg == "--" else [arg])
    return value


def _log_keys(config: pytest.Config) -> Iterator[str]:
    """The config's keys for pytest's log file, as options. pytest 8.0 has only the first."""
    for key in ("log_file", "log_file_mode"):
        with contextlib.suppress(ValueError):
            yield f"--{key.replace('_', '-')}={config.getini(key) or ''}"


def sort_arguments(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> Arguments:
    """Takes what nothing here knows out of `args`, which already include the `addopts`."""
    args[:] = expand_files(args)
    numprocesses, dist = _take(_NUMPROCESSES, args), _take(_DIST, args)
    here = config.invocation_params.dir
    outputs = take_known(args, list(_log_keys(config)), here, config.rootpath)
    known, strangers = parser.parse_known_and_unknown_args(args)
    # argparse takes an unknown option for a path if it holds a space.
    options = list(itertools.takewhile(lambda arg: arg != "--", args))
    spaced = [arg for arg in known.file_or_dir if arg in options and arg.startswith("-")]
    paths = [arg for arg in known.file_or_dir if arg not in spaced]
    strangers = [*strangers, *spaced]
    unknown = [arg for arg in strangers if arg.startswith("-")]
    outputs += possible_outputs(_without_local(args, unknown), paths, unknown, here)
    for stranger in strangers:
        if stranger in args:
            args.remove(stranger)
    launched = [
        each for each in config.invocation_params.plugins or () if isinstance(each, Launched)
    ]
    typed = launched[0].arguments if launched else config.invocation_params.args
    if launched:
        # Plugins are loaded by now, so the variables are harmless here.
        del os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
        os.environ.update(launched[0].variables)
    given = list(
        expand_files([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, typed)])
    )
    positional = [*paths, *(arg for arg in strangers if arg not in unknown)]
    is_typed = _take(_NUMPROCESSES, given) is not None
    _take(_DIST, given)
    forwarded = list(_without_local(given, unknown))
    return Arguments(
        forwarded,
        unknown,
        [*map(str, positional)],
        numprocesses,
        is_typed,
        dist or "",
        output_files=tuple(outputs),
    )


def debugger_option(config: pytest.Config) -> str:
    given = {"--pdb": "usepdb", "--trace": "trace"}
    return next((option for option in given if config.getoption(given[option], False)), "")


def refuse_what_cannot_work(config: pytest.Config, arguments: Arguments) -> None:
    for destination, (option, reason) in _REFUSED.items():
        if config.getoption(destination, False):
            raise UsageError(f"{option} cannot work with --remote-gpu: {reason}.")
    if option := debugger_option(config):
        compat.release_stdin(config)
        if not has_input():
            raise UsageError(
                f"{option} needs a terminal, and this run has no input. Run it in one, pipe the "
                "debugger's commands in, or use --tb=long --showlocals."
            )
    names = [arg.partition("=")[0] for arg in arguments.unknown]
    for name in names:
        if name.startswith("--remote-gpu"):
            known = ["--remote-gpu", *(each.option for each in all_settings().values())]
            hints = suggestion(name, known) + load_failures()
            raise UsageError(f"There is no option {name}.{hints}")
    if "--cov" in names and "--no-cov" not in names:
        raise UsageError(
            "--cov needs pytest-cov here too, to combine the machines' data. "
            "Install it, or add --no-cov."
        )
    measures = getattr(config.option, "cov_source", None) and not config.option.no_cov
    if measures and not compat.coverage_plugin(config):
        raise UsageError(
            "--cov does not work with this version of pytest-cov. "
            "Update pytest-remotegpu, or install an earlier pytest-cov on this computer."
        )
    _refuse_misled_rootdir(config, arguments)


def _refuse_misled_rootdir(config: pytest.Config, arguments: Arguments) -> None:
    """pytest looks for its config before any plugin loads, and takes such values for test paths."""
    here = config.invocation_params.dir
    if config.inipath and here.is_relative_to(config.rootpath):
        return
    typed = list(map(str, config.invocation_params.args))
    for option, value in itertools.pairwise(typed):
        has_value = "=" not in option and (takes_value(option) or option in arguments.unknown)
        elsewhere = not Path(os.path.abspath(value)).is_relative_to(here)
        if has_value and elsewhere and os.path.exists(value):
            raise UsageError(
                f"pytest took {value} for a test path, and so chose {config.rootpath} as its "
                f"rootdir. Write {option}={value}, or put test paths before {option}."
            )
