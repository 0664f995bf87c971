"""With `isolate=file`: a pytest plugin that spares each process work whose outcome is known."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from . import compat
from .file_filter import FileFilter

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True


class Shortcuts:
    def __init__(self, files: FileFilter) -> None:
        self.files = files

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, Any]:
        """Comes before the fork, so it is done once for all processes."""
        for plugin in early_config.pluginmanager.get_plugins():
            compat.possible_fixtures(plugin)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, Any, Any]:
        with pytest.MonkeyPatch.context() as patch:
            compat.narrow_fixture_search(patch)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Or each of a folder's files would cost every other one's process a hook call."""
        files = self.files
        if not (files.path and isinstance(collector, pytest.Directory)):
            return (yield)
        with pytest.MonkeyPatch.context() as patch:
            compat.narrow_folder_listing(patch, set(map(str, [files.path, *files.folders])))
            return (yield)
