"""A pytest plugin that narrows a session to some of its files, keeping the user's arguments."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import pytest
from _pytest.main import search_pypath

from ...protocol.ids import NO_FILE
from ...protocol.journal import Record

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True


def _unless_empty(items: list[pytest.Item]) -> Generator[None, Any, Any]:
    """A hook may object to having no tests, but the suite has more than this process sees."""
    try:
        return (yield)
    except Exception:
        if items:
            raise


class Scope:
    """Collects only the files in `order["paths"]`; with none, it just finds every file."""

    def __init__(self, job: Record) -> None:
        self.root = Path(job["root"])
        self.last_failed = set(job["lastfailed"])
        self.found: dict[str, str] = {}
        self.failed_at_top_level = False

    def narrow_to(self, order: Record) -> None:
        self.paths = {Path(path) for path in order["paths"]}
        self.loose_tests = order["loose"]
        # Imported as in plain pytest, but their tests are another shard's.
        self.others = {Path(path) for path in order["others"]}
        self.folders = {folder for path in self.paths for folder in path.parents}
        for path in map(Path, order["hooked"]):
            self.folders.update([path, *path.parents])
        self.last_failed_mode = order["lf"]

    def name_of(self, path: Path, config: pytest.Config) -> str:
        """A name for a file that is the same on every machine."""
        if not path.is_relative_to(self.root):
            homes = [home for home in sys.path if home and path.is_relative_to(home)]
            if homes and config.option.pyargs:
                return "<installed>/" + os.path.relpath(path, max(homes, key=len))
        return os.path.relpath(path, config.rootpath)

    def folders_with_hooks(self, config: pytest.Config, *hooks: str) -> list[str]:
        modules = [getattr(each, "__dict__", {}) for each in config.pluginmanager.get_plugins()]
        return [
            os.path.dirname(module["__file__"])
            for module in modules
            if str(module.get("__file__")).endswith("/conftest.py")
            and any(f"pytest_{hook}" in module for hook in ("configure", *hooks))
        ]

    def count_own(self, nodes: Iterable[object]) -> int:
        return sum(isinstance(n, pytest.Item) and n.path not in self.others for n in nodes)

    def failed_before(self, item: pytest.Item) -> bool:
        return any(node.nodeid in self.last_failed for node in item.listchain()[1:])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config = session.config
        kept = []
        for arg in config.args:
            name, separator, _ = arg.partition("::")
            target = (config.option.pyargs and search_pypath(name)) or name
            path = Path(os.path.abspath(config.invocation_params.dir / target))
            if path in self.paths or path in self.folders or not os.path.exists(path):
                kept.append(arg)
            elif self.loose_tests:
                # Names inside a file are checked by the process that collects that file.
                kept.append(name if separator and path.is_file() else arg)
        config.args[:] = kept

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        wanted = collection_path in self.paths or collection_path in self.folders
        return None if wanted or self.loose_tests else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Any:
        if isinstance(collector, pytest.File) and collector.path not in self.paths:
            self.found[self.name_of(collector.path, collector.config)] = str(collector.path)
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(wrapper=True, specname="pytest_make_collect_report")
    def pytest_prune_file(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.File) and self.last_failed:
            if any(node.nodeid in self.last_failed for node in report.result):
                self.failed_at_top_level = True
            if self.last_failed_mode == "prune" and not collector.session.isinitpath(
                collector.path
            ):
                # As under plain `--lf`, these are neither collected nor counted as deselected.
                report.result[:] = [
                    node
                    for node in report.result
                    if isinstance(node, pytest.Collector) or self.failed_before(node)
                ]
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, Any, Any]:
        result = yield from _unless_empty(items)
        items[:] = [item for item in items if item.path not in self.others]
        if not self.loose_tests:
            items[:] = [item for item in items if item.getparent(pytest.File)]  # type: ignore[type-abstract]
        elif items:
            self.found[NO_FILE] = ""
        if self.last_failed_mode:
            config.hook.pytest_deselected(items=[i for i in items if not self.failed_before(i)])
            items[:] = filter(self.failed_before, items)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        return (yield from _unless_empty(session.items))
