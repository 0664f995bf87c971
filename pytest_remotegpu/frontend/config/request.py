"""Reads from pytest's config what a job needs to know."""

from __future__ import annotations

import pytest

from ...job.arguments import Arguments
from ...job.request import PytestOptions, Request
from ..outputs.reporters import overrides_for_reporters
from .arguments import debugger_option, in_editor, started_as_module
from .files import list_test_files
from .snapshots import inline_snapshot_flags, updates_snapshots


def _streams_output(config: pytest.Config) -> bool:
    return bool(
        getattr(config.option, "capture", "no") in ("no", "tee-sys")
        or getattr(config.option, "setupshow", False)
        or getattr(config.option, "log_cli_level", None) is not None
        or (config.pluginmanager.has_plugin("logging") and config.getini("log_cli"))
    )


def _shows_passed_output(config: pytest.Config) -> bool:
    option = config.option
    return bool(
        set(getattr(option, "reportchars", "")) & set("PXaA")
        or (getattr(option, "xmlpath", None) and config.getini("junit_logging") != "no")
        or overrides_for_reporters(option)
    )


def _options(config: pytest.Config, arguments: Arguments, colour: bool) -> PytestOptions:
    # An option is absent if its plugin is switched off.
    option = config.option
    seed = getattr(option, "randomly_seed", None)
    return PytestOptions(
        maxfail=option.maxfail or 0,
        collect_only=option.collectonly,
        despite_collection_errors=option.continue_on_collection_errors,
        pyargs=option.pyargs,
        keyword=option.keyword,
        only_failed=getattr(option, "lf", False),
        failed_first=getattr(option, "failedfirst", False),
        none_without_failures=getattr(option, "last_failed_no_failures", None) == "none",
        junit_path=getattr(option, "xmlpath", None),
        junit_prefix=getattr(option, "junitprefix", None),
        coverage=bool(getattr(option, "cov_source", None) and not option.no_cov),
        seed=seed if isinstance(seed, int) else None,
        started_as_module=started_as_module() or in_editor(),
        colour=colour,
        is_verbose=getattr(option, "verbose", 0) > 0,
        streams_output=_streams_output(config),
        passed_output=_shows_passed_output(config) or bool(arguments.stand_ins),
        reporters=overrides_for_reporters(option),
        debugger=debugger_option(config),
        updates_snapshots=updates_snapshots(config, arguments),
        inline_snapshot=inline_snapshot_flags(config, arguments),
        test_patterns=tuple(config.getini("python_files")),
    )


def make_request(config: pytest.Config, arguments: Arguments, colour: bool = False) -> Request:
    return Request(
        arguments,
        config.invocation_params.dir,
        config.rootpath,
        config.inipath,
        list_test_files(config, arguments),
        _options(config, arguments, colour),
        getattr(config, "cache", None),
    )
