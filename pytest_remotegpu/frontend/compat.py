"""Every private name of pytest and its plugins that this side uses.

Each function says what happens if a later version no longer has that name. The test processes have
their own such module, `agent/runner/compat.py`.
"""

from __future__ import annotations

import contextlib
import fnmatch
import gc
import importlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import pytest

from ..errors import UsageError

T = TypeVar("T")


def _private(module: str, name: str) -> Any:
    with contextlib.suppress(AttributeError, ImportError):
        return getattr(importlib.import_module(f"_pytest.{module}"), name)
    return None


def _too_new(feature: str) -> UsageError:
    return UsageError(
        f"{feature} does not work with pytest {pytest.__version__}. "
        "Update pytest-remotegpu, or install an earlier pytest on this computer."
    )


@contextlib.contextmanager
def quick_imports(config: pytest.Config) -> Iterator[None]:
    """Imports skip the rewriting of asserts and the garbage collector. Otherwise just slower."""
    hook: Any = getattr(config.pluginmanager, "rewrite_hook", None)
    with contextlib.ExitStack() as stack:
        if hook in sys.meta_path:
            stack.callback(sys.meta_path.insert, sys.meta_path.index(hook), hook)
            sys.meta_path.remove(hook)
        if gc.isenabled():
            stack.callback(gc.enable)
            stack.callback(gc.freeze)
            gc.disable()
        yield


def read_config(args: Sequence[str]) -> pytest.Config:
    """The rootdir and config file that pytest finds, with no session. Otherwise a usage error."""
    get_config = _private("config", "get_config")
    if not (get_config and hasattr(pytest.Config, "_ensure_unconfigure")):
        raise _too_new("This command")
    config: pytest.Config = get_config()
    try:
        config.parse(list(args), addopts=False)
    except pytest.UsageError as error:
        # Options that it does not know make it fail, but only after it has read the file.
        if not hasattr(config, "inipath"):
            raise UsageError(str(error)) from None
    finally:
        config._ensure_unconfigure()
    return config


def configure(config: pytest.Config) -> None:
    """Call `pytest_configure` without starting a session. Otherwise a usage error."""
    if not hasattr(config, "_do_configure"):
        raise _too_new("`dry-run`")
    config._do_configure()


def accept_unknown_config_keys(config: pytest.Config) -> None:
    """Without this, pytest warns of the keys that a conftest.py declares, or refuses them."""
    config._validate_config_options = lambda: None  # type: ignore[method-assign]


def matches(pattern: str, path: Path) -> bool:
    """pytest's rule for `python_files` and `norecursedirs`. Otherwise only the name is matched."""
    if match := _private("pathlib", "fnmatch_ex"):
        return bool(match(pattern, path))
    return fnmatch.fnmatch(path.name, pattern)


def wrap_terminal_file(config: pytest.Config, wrap: Callable[[TextIO], T]) -> T | None:
    """Returns what pytest now writes to. Without it, the machines are shown as lines of a log."""
    writer: Any = config.get_terminal_writer()
    if not hasattr(writer, "_file"):
        return None
    writer._file = wrapped = wrap(writer._file)
    return wrapped


def junit_plugin(config: pytest.Config) -> Any:
    """Without it, `record_testsuite_property` has no effect."""
    key = _private("junitxml", "xml_key")
    return key and config.stash.get(key, None)


def drop_junit(config: pytest.Config) -> None:
    """Otherwise the file is written all the same."""
    if plugin := junit_plugin(config):
        config.option.xmlpath = None
        config.pluginmanager.unregister(plugin)
        del config.stash[_private("junitxml", "xml_key")]


def set_last_failed_status(plugin: Any, status: str) -> None:
    """Without this, the line `run-last-failure` is missing."""
    plugin._report_status = status


def store_json(cache: pytest.Cache, key: str, text: str) -> None:
    """`cache.set` indents, which takes seconds and much memory for a large suite's report."""
    if not hasattr(cache, "_getvaluepath"):
        cache.set(key, json.loads(text))
        return
    cache.set(key, {})
    with contextlib.suppress(OSError):
        cache._getvaluepath(key).write_text(text, "utf-8")


def coverage_plugin(config: pytest.Config) -> Any:
    """pytest-cov's plugin, if it is measuring. Otherwise `--cov` is a usage error."""
    plugin = config.pluginmanager.get_plugin("_cov")
    return plugin if getattr(plugin, "cov_controller", None) else None


def silence_coverage(measurer: Any) -> None:
    """Without this, coverage.py warns that this process has measured nothing."""
    measurer._warn_no_data = measurer._warn_unimported_source = False
    measurer.stop()
    with contextlib.suppress(AttributeError):
        measurer._collector.reset()


def release_stdin(config: pytest.Config) -> None:
    """pytest has put the null device in its place. Without this, a debugger needs `-s`."""
    with contextlib.suppress(AttributeError, TypeError):
        manager: Any = config.pluginmanager.get_plugin("capturemanager")
        manager.suspend_global_capture(in_=True)
