"""A pytest plugin that spares each test process work whose outcome is known beforehand.

Both shortcuts only narrow a search. With a pytest that searches otherwise, they do nothing.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Generator
from typing import Any

import pytest
from _pytest import fixtures, main, python
from _pytest.pathlib import scandir

from .file_filter import Scope

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True


@functools.cache
def _fixtures_of(owner: object) -> list[str]:
    return [name for name in dir(owner) if fixtures.getfixturemarker(getattr(owner, name, None))]


def _names_that_may_be_fixtures(plugin: object) -> list[str]:
    """Stands in for `dir`. pytest's own plugins have thousands of names, and twenty fixtures."""
    owner = plugin if type(plugin) in (types.ModuleType, type) else type(plugin)
    module = vars(owner).get("__module__") or vars(owner).get("__name__")
    return _fixtures_of(owner) if str(module).startswith("_pytest.") else dir(plugin)


class Shortcuts:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, Any]:
        """Comes before the fork, so it is done once for all processes."""
        for plugin in early_config.pluginmanager.get_plugins():
            _names_that_may_be_fixtures(plugin)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, Any, Any]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fixtures, "dir", _names_that_may_be_fixtures, raising=False)
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """Or each of a folder's files would cost every other one's process a hook call."""
        scope = self.scope
        if scope.loose_tests or not isinstance(collector, pytest.Directory):
            return (yield)
        wanted = set(map(str, scope.paths | scope.folders))

        def list_wanted(*args: Any, **options: Any) -> list[Any]:
            return [entry for entry in scandir(*args, **options) if entry.path in wanted]

        with pytest.MonkeyPatch.context() as patch:
            for module in (main, python):
                patch.setattr(module, "scandir", list_wanted, raising=False)
            return (yield)
