"""Hands the machines' coverage to the local pytest-cov, which combines and reports it."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from ...core.records import Covered
from .. import compat


def silence_local_coverage(config: pytest.Config) -> None:
    """This process runs none of the project, and should neither say so nor measure itself."""
    if plugin := compat.coverage_plugin(config):
        compat.silence_coverage(plugin.cov_controller.cov)


def coverage_summary(config: pytest.Config) -> str:
    """What pytest-cov has printed at the end of the session."""
    plugin, text = compat.coverage_plugin(config), io.StringIO()
    if plugin and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
        plugin.pytest_terminal_summary(type(reporter)(config, text))
    return text.getvalue()


class Coverage:
    def __init__(self, config: pytest.Config, root: Path) -> None:
        self._config = config
        self._root = root
        self._points: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)

    def add(self, record: Covered) -> None:
        self._points[record.path].update(record.points)

    def hand_over(self) -> None:
        from coverage import CoverageData

        options = compat.coverage_plugin(self._config).cov_controller.cov.config
        files: dict[str, Any] = {}
        for name, points in self._points.items():
            path = Path(os.path.realpath(self._root / name))
            # Reports print a file's lines, so a machine may name only the project's own sources.
            if (
                path.is_relative_to(self._root)
                and path.is_file()
                and path.suffix in (".py", ".pyw")
            ):
                key = os.path.relpath(path) if options.relative_files else str(path)
                arcs = {point for point in points if len(point) == 2}
                files[key] = arcs if options.branch else {point[0] for point in points - arcs}
        data = CoverageData(os.path.abspath(options.data_file), suffix=f"remotegpu.{os.getpid()}")
        (data.add_arcs if options.branch else data.add_lines)(files)
        data.touch_files(list(files))
        data.write()

    def withhold(self) -> None:
        """Figures for part of a suite would be false."""
        options = compat.coverage_plugin(self._config).options
        options.cov_report, options.cov_fail_under = {}, 0
