"""A pytest plugin that hands pytest-cov's measurements to the daemon."""

from __future__ import annotations

import pytest

from ...protocol.runner import Finished
from . import compat


class CoverageReader:
    def __init__(self, finished: Finished) -> None:
        self.finished = finished

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (data := compat.coverage_data(session.config)) is not None:
            points = data.arcs if data.has_arcs() else data.lines
            self.finished["coverage"] = {path: points(path) or [] for path in data.measured_files()}
        elif not self.finished["stop"]:
            self.finished["notes"].append("Coverage is too low: pytest-cov has given no data.")
