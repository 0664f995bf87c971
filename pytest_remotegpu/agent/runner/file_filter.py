"""`isolate=file`: a pytest plugin that narrows a session to one file, keeping the arguments."""

from __future__ import annotations

import os
import pkgutil
import sys
import types
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ...protocol.ids import NO_FILE
from ...protocol.runner import Collected, FileFacts
from . import compat
from .cuda import may_fork

if TYPE_CHECKING:
    from .plugin import Runner

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True


def _unless_empty(items: list[pytest.Item]) -> Generator[None, Any, Any]:
    """A hook may object to being shown no tests, but the suite has more than this process sees."""
    was_empty = not items
    try:
        return (yield)
    except Exception:
        if not was_empty:
            raise


def _file_of(node: Any) -> Any:
    """The outermost file collector. One file may yield the collectors of others."""
    return next((each for each in node.listchain() if isinstance(each, pytest.File)), None)


class FileFilter:
    """Without a path it imports no file: it finds them all, and keeps the tests that have none."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.root = Path(runner.job["root"])
        self.last_failed = set(runner.job["lastfailed"])
        self.found: dict[str, str] = {}
        self.failed_at_top_level = False
        runner.on_collected.append(self.describe)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        order = self.runner.order["file"]
        assert order
        self.config = session.config
        self.path = Path(order["path"]) if order["path"] else None
        self.folders = set(self.path.parents if self.path else ())
        for path in map(Path, order["hooked"]):
            self.folders.update([path, *path.parents])
        self.last_failed_mode = order["lf"]
        # The controller stops at `--maxfail` collection errors; it needs to see them all.
        self.maxfail, self.config.option.maxfail = self.config.option.maxfail, 0

    def describe(self, message: Collected) -> None:
        self.config.option.maxfail = self.maxfail
        failed = [bool(self.last_failed) and self.failed_before(i) for i in self.runner.items]
        for row, has_failed in zip(message["rows"] or (), failed):
            if has_failed and self.runner.job["failed_first"]:
                row[2:] = [{**(row[2] if row[2:] else {}), "failed_before": True}]
        message["listing"]["notes"] = []
        message["file"] = FileFacts(
            found=self.found,
            hooked=self.folders_with_hooks("collection_modifyitems"),
            quiet=may_fork(),
            sets_up=bool(self.folders_with_hooks("sessionstart", "sessionfinish", "unconfigure")),
            has_failed=any(failed),
            failed_at_top_level=self.failed_at_top_level,
        )

    def name_of(self, path: Path) -> str:
        """A name for a file that is the same on every machine."""
        if not path.is_relative_to(self.root):
            homes = [home for home in sys.path if home and path.is_relative_to(home)]
            if homes and self.config.option.pyargs:
                return "<installed>/" + os.path.relpath(path, max(homes, key=len))
        return os.path.relpath(path, self.config.rootpath)

    def folders_with_hooks(self, *hooks: str) -> list[str]:
        plugins = self.config.pluginmanager.get_plugins()
        return [
            os.path.dirname(module["__file__"])
            for module in (getattr(each, "__dict__", {}) for each in plugins)
            if str(module.get("__file__")).endswith("/conftest.py")
            and any(f"pytest_{hook}" in module for hook in ("configure", *hooks))
        ]

    def failed_before(self, item: pytest.Item) -> bool:
        return any(node.nodeid in self.last_failed for node in item.listchain()[1:])

    def is_wanted(self, path: Path) -> bool:
        return path == self.path or path in self.folders

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        config, kept = self.config, []
        for arg in config.args:
            name, separator, _ = arg.partition("::")
            target = (config.option.pyargs and compat.find_module(name)) or name
            path = Path(os.path.abspath(config.invocation_params.dir / target))
            if self.is_wanted(path) or not os.path.exists(path):
                kept.append(arg)
            elif not self.path:
                # Names inside a file are checked by the process that collects that file.
                kept.append(name if separator and path.is_file() else arg)
        config.args[:] = kept

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if self.path and not self.is_wanted(collection_path) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        if _file_of(collector) is collector and collector.path != self.path:
            self.found[self.name_of(collector.path)] = str(collector.path)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(wrapper=True, specname="pytest_make_collect_report")
    def pytest_prune_file(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.File) and self.last_failed:
            if any(node.nodeid in self.last_failed for node in report.result):
                self.failed_at_top_level = True
            is_named = collector.session.isinitpath(collector.path)
            if self.last_failed_mode == "prune" and not is_named:
                # As under plain `--lf`, these are neither collected nor counted as deselected.
                report.result[:] = [
                    node
                    for node in report.result
                    if isinstance(node, pytest.Collector) or self.failed_before(node)
                ]
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        result = yield from _unless_empty(items)
        if self.path:
            items[:] = filter(_file_of, items)
        elif items:
            self.found[NO_FILE] = ""
        if self.last_failed_mode:
            others = [item for item in items if not self.failed_before(item)]
            self.config.hook.pytest_deselected(items=others)
            items[:] = filter(self.failed_before, items)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        return (yield from _unless_empty(session.items))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, Any]:
        # Unless a path is named, syrupy 6 takes the other files' snapshots for unused ones.
        option = self.config.option
        option.file_or_dir = option.file_or_dir or self.config.args
        return (yield)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo and call.excinfo.value
        package, name = getattr(error, "obj", None), getattr(error, "name", None)
        if isinstance(error, AttributeError) and isinstance(package, types.ModuleType):
            modules = pkgutil.iter_modules(package.__dict__.get("__path__", []))
            if any(name == each.name for each in modules):
                self.runner.finished["notes"][:] = [
                    f"A test uses {package.__name__}.{name} without importing it. If another file "
                    "did that for it, add the import, or leave out isolate=file."
                ]
