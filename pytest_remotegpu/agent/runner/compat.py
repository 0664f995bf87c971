"""Every private name of pytest and its plugins that a test process uses.

Each function says what is lost if a later version no longer has that name. None of it can change
the outcome of a test.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import types
from collections.abc import Callable, Collection
from typing import IO, Any

import pytest

_CHANGED = (AttributeError, ImportError, KeyError, TypeError)


def _private(module: str, name: str) -> Any:
    with contextlib.suppress(*_CHANGED):
        return getattr(importlib.import_module("_pytest." + module), name)
    return None


def swap_terminal_file(config: pytest.Config, file: IO[str] | None) -> IO[str] | None:
    """Returns the file before. Without this, pytest's own lines reach the user a second time."""
    with contextlib.suppress(*_CHANGED, AssertionError):
        writer = config.get_terminal_writer()
        before, writer._file = writer._file, file or writer._file
        return before
    return None


def name_captured_stderr(config: pytest.Config, path: str) -> None:
    """Capture into a file that outlives a crash. Without this, a crash shows less output."""
    with contextlib.suppress(*_CHANGED):
        manager: Any = config.pluginmanager.get_plugin("capturemanager")
        if config.option.capture == "fd":
            captured = manager._global_capturing.err.tmpfile.fileno()
            with open(path, "w+b") as named:
                os.dup2(named.fileno(), captured, inheritable=False)


def junit_plugin(config: pytest.Config) -> Any:
    """Without it, `record_testsuite_property` has no effect."""
    key = _private("junitxml", "xml_key")
    return key and config.stash.get(key, None)


def forget_junit_plugin(config: pytest.Config) -> None:
    """For one that was unregistered already, which pytest would do again."""
    del config.stash[_private("junitxml", "xml_key")]


def render(longrepr: Any, colour: bool) -> str:
    """A failure as pytest would print it. Otherwise as `str` gives it, without colour."""
    buffer, writer_class = io.StringIO(), _private("_io", "TerminalWriter")
    if not writer_class:
        return str(longrepr)
    writer = writer_class(buffer)
    writer.hasmarkup = colour
    longrepr.toterminal(writer)
    return buffer.getvalue()


def is_subtest(report: pytest.TestReport) -> bool:
    """pytest has had the class since 9.0, and pytest-subtests before that, under another name."""
    return type(report).__name__.lower() == "subtestreport"


def benchmarks(config: pytest.Config) -> list[Any]:
    """What pytest-benchmark has measured so far. Without it, the run report has no such numbers."""
    return getattr(getattr(config, "_benchmarksession", None), "benchmarks", [])


def json_report_details(report: pytest.TestReport) -> Any:
    """Without them, pytest-json-report's file has no metadata, streams or logs."""
    return getattr(report, "_json_report_extra", None)


def coverage_data(config: pytest.Config) -> Any:
    """pytest-cov's data. Without it, the run warns that coverage is too low."""
    with contextlib.suppress(*_CHANGED):
        return config.pluginmanager.get_plugin("_cov").cov_controller.cov.get_data()  # type: ignore[union-attr]
    return None


def find_module(name: str) -> str | None:
    """The path of a `--pyargs` argument."""
    search = _private("main", "search_pypath")
    if not search:
        raise pytest.UsageError("With this pytest, --pyargs needs isolate=none.")
    return search(name)  # type: ignore[no-any-return]


# With `isolate=file`, pytest's start-up is paid for each file. These two narrow a search whose
# outcome is known. Without them, each process starts more slowly.


@functools.cache
def _fixtures_of(owner: object) -> list[str]:
    marker = _private("fixtures", "getfixturemarker") or id
    return [name for name in dir(owner) if marker(getattr(owner, name, None))]


def possible_fixtures(plugin: object) -> list[str]:
    """Stands in for `dir`. pytest's own plugins have thousands of names, and twenty fixtures."""
    owner = plugin if type(plugin) in (types.ModuleType, type) else type(plugin)
    module = vars(owner).get("__module__") or vars(owner).get("__name__")
    return _fixtures_of(owner) if str(module).startswith("_pytest.") else dir(plugin)


def _replace(patch: pytest.MonkeyPatch, module: str, name: str, value: Callable[..., Any]) -> None:
    with contextlib.suppress(*_CHANGED):
        patch.setattr(importlib.import_module("_pytest." + module), name, value, raising=False)


def narrow_fixture_search(patch: pytest.MonkeyPatch) -> None:
    _replace(patch, "fixtures", "dir", possible_fixtures)


def narrow_folder_listing(patch: pytest.MonkeyPatch, wanted: Collection[str]) -> None:
    scandir = _private("pathlib", "scandir")

    def list_wanted(*args: Any, **options: Any) -> list[Any]:
        return [entry for entry in scandir(*args, **options) if entry.path in wanted]

    for module in ("main", "python") if scandir else ():
        _replace(patch, module, "scandir", list_wanted)
