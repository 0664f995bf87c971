"""The plugins that run on this side only: the editors', and those of `local-plugins`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Iterator, Sequence
from types import ModuleType
from typing import Any

import pytest

from ...errors import UsageError
from ...job.arguments import Arguments
from ...protocol.items import Item
from ...protocol.spec import StandIns
from ...settings import Settings
from ..reporting.nodes import make_item

_VS_CODE = "vscode_pytest"
# PyCharm's has one name if it is installed, and another if PyCharm has brought its own copy.
_PYCHARM = {"pytest-teamcity", "teamcity.pytest_plugin"}
_WITHOUT_VALUE = ("store_true", "store_false", "store_const", "append_const", "count")


class _Declared:
    """Stands in for pytest's parser and its groups, to learn what a plugin declares."""

    def __init__(self) -> None:
        # Each with whether it takes a value.
        self.options: dict[str, bool] = {}
        self.keys: list[str] = []

    def getgroup(self, *args: object, **more: object) -> _Declared:
        return self

    def addoption(self, *names: str, action: object = "store", **more: object) -> None:
        self.options.update(dict.fromkeys(names, action not in _WITHOUT_VALUE))

    _addoption = addoption

    def addini(self, name: str, *args: object, **more: object) -> None:
        self.keys.append(name)


def _module_of(plugin: object) -> str:
    return plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__


class LocalPlugins:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._manager = manager = config.pluginmanager
        wanted = {_VS_CODE, *_PYCHARM, *settings.local_plugins}
        loaded = {
            name: _module_of(plugin)
            for name, plugin in manager.list_name_plugin()
            if plugin and (name in wanted or getattr(plugin, "__name__", None) in wanted)
        }
        for name, module in loaded.items():
            if module.partition(".")[0] in ("_pytest", "pytest_remotegpu"):
                raise UsageError(f"`local-plugins` names {name}, which no run can do without.")
        if _VS_CODE in loaded and (settings.matrix or settings.matrix_profiles):
            raise UsageError(
                "VS Code shows one result for each test, and a matrix has several. "
                "Move the matrix into a profile, and leave that out of the editor's arguments."
            )
        self._modules = set(loaded.values())
        self.are_loaded = bool(loaded)
        # PyCharm finds tests by itself, and its plugin may be loaded outside it.
        self.may_discover = bool(loaded.keys() - _PYCHARM)
        # It keeps the first report of a test, and would take a failed attempt for a skip.
        self.take_reruns = _VS_CODE not in loaded
        self._names = sorted({*settings.local_plugins, *loaded, *self._modules})
        self._declared = _Declared()
        for declare in manager.hook.pytest_addoption.get_hookimpls():
            if _module_of(declare.plugin) in self._modules:
                given = {"parser": self._declared, "pluginmanager": manager}
                declare.function(*(given[name] for name in declare.argnames))

    def hook(self, name: str) -> Any:
        """Calls these plugins only, and the objects that they have registered."""
        others = (p for p in self._manager.get_plugins() if _module_of(p) not in self._modules)
        return self._manager.subset_hook_caller(name, [*others])

    def kept_here(self, arguments: Arguments) -> Arguments:
        options = {name: has for name, has in self._declared.options.items() if name[:2] == "--"}
        stand_ins = StandIns(plugins=self._names, options=options, keys=self._declared.keys)
        forwarded = list(self._without_theirs(arguments.forwarded))
        return dataclasses.replace(
            arguments, forwarded=forwarded, stand_ins=stand_ins if self._names else None
        )

    def _without_theirs(self, args: Sequence[str]) -> Iterator[str]:
        options, remaining = self._declared.options, list(reversed(args))
        while remaining:
            arg = remaining.pop()
            following = remaining[-1] if remaining else "-"
            if arg == "--":
                yield from (arg, *reversed(remaining))
                return
            if arg == "-p":
                has_value = is_theirs = following in self._names
            else:
                has_value = bool(options.get(arg)) and not following.startswith("-")
                loads_one = arg.startswith("-p") and arg[2:] in self._names
                is_theirs = loads_one or arg.partition("=")[0] in options
            if not is_theirs:
                yield arg
            elif has_value:
                remaining.pop()


class RemoteError(Exception):
    """Stands for an exception of which a machine has sent only the text."""

    # Editors would show this module's name before each message.
    __module__ = "builtins"


class LocalHooks:
    """A pytest plugin that calls those hooks of the local plugins which `Replay` leaves out.

    Other plugins would act on them: run the test, reorder the suite, or start a debugger.
    """

    def __init__(self, session: pytest.Session, plugins: LocalPlugins) -> None:
        self._session, self._plugins = session, plugins
        self._items: dict[str, pytest.Item] = {}
        self._errors: set[str] = set()
        self._run_test = plugins.hook("pytest_runtest_protocol")
        self._show_exception = plugins.hook("pytest_exception_interact")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except pytest.UsageError as error:
            self.pytest_collectreport(pytest.CollectReport("", "failed", str(error), []))
            raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = {item.nodeid: item for item in session.items}
        collected = self._plugins.hook("pytest_itemcollected")
        for item in session.items:
            collected(item=item)
        # A copy, since the machines have settled what runs.
        modify = self._plugins.hook("pytest_collection_modifyitems")
        modify(session=session, config=session.config, items=session.items[:])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str, location: tuple[str, int | None, str]) -> None:
        # A later collection may have tests that the first had not.
        if nodeid not in self._items and "::" in nodeid:
            self._items[nodeid] = make_item(self._session, Item(nodeid, *location))
        if item := self._items.get(nodeid):
            self._run_test(item=item, nextitem=None)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.failed or hasattr(report, "wasxfail"):
            return
        crash = getattr(report.longrepr, "reprcrash", None)
        text = crash.message if crash else report.longreprtext
        if self._session.config.option.collectonly:
            # Without a machine, each file has the same error.
            if text in self._errors:
                return
            self._errors.add(text)

        def fail() -> None:
            is_assertion = text.startswith(("assert ", "AssertionError"))
            raise AssertionError(text) if is_assertion else RemoteError(text)

        call = pytest.CallInfo.from_call(fail, report.when)
        for node in self._nodes_of(report.nodeid):
            self._show_exception(node=node, call=call, report=report)

    pytest_collectreport = pytest_runtest_logreport

    def _nodes_of(self, nodeid: str) -> list[pytest.Item]:
        """The error of a whole file is that of the tests in it which the editor has asked for."""
        if item := self._items.get(nodeid):
            return [item]
        config, asked = self._session.config, []
        for arg in () if config.option.collectonly else config.args:
            path, _, name = arg.partition("::")
            file = os.path.relpath(path, config.rootpath).replace(os.sep, "/")
            if name and nodeid in ("", ".", file):
                asked.append(f"{file}::{name}")
        return [make_item(self._session, Item(each)) for each in asked or [nodeid or "."]]
