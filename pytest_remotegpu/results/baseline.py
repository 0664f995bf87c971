"""An earlier run to compare with."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

from ..core.outputs import TestDone
from ..errors import UsageError
from ..values import gpu_matches
from .comparison import Comparison
from .failures import ways_of_failing
from .model import Entry, Report, dotted, is_own_result, parents
from .reading import read_results


class Baseline:
    def __init__(self, path: Path) -> None:
        self.path = path = Path(os.path.expanduser(path))
        self.notices: list[str] = []
        self.report: Report = {"tests": []}
        try:
            path.lstat()
        except FileNotFoundError:
            self.notices.append(f"The baseline {path} does not exist, so every failure is new.")
            return
        except OSError:
            pass  # `read_results` reports it.
        try:
            self.report = read_results(path)
        except UsageError as problem:
            raise UsageError(f"{problem} Mend or delete it, or leave out `baseline`.") from None
        if not self.report["tests"]:
            self.notices.append(f"The baseline {path} has no tests, so every failure is new.")

    @property
    def is_junit(self) -> bool:
        return "version" not in self.report

    def comparison(self, junit_prefix: str | None) -> Comparison:
        tests = self.report["tests"]
        if junit_prefix and self.is_junit:
            cut = (each["nodeid"].removeprefix(f"{junit_prefix}.") for each in tests)
            tests = [{**each, "nodeid": name} for each, name in zip(tests, cut, strict=True)]
        return Comparison({"tests": tests}, by_nodeid=not self.is_junit)

    def newness(self, junit_prefix: str | None) -> Callable[[TestDone], bool]:
        """Tells whether a failure is one that this baseline does not know."""
        comparison = self.comparison(junit_prefix)

        def is_new(done: TestDone) -> bool:
            entry = {"nodeid": done.item.nodeid, "outcome": "failed", "gpu": done.origin.gpu}
            entry |= {name: value for name, value in vars(done.origin.variant).items() if value}
            entry |= ways_of_failing(done.result.reports)
            return not comparison.is_known(cast(Entry, entry))

        return is_new

    def durations(self, files: Collection[str], model: str | None = None) -> dict[str, float]:
        """Seconds by node id, for the tests of these files. Times on `model` are preferred."""
        by_module = {dotted(name): name for name in files}
        ran = [each for each in self.report["tests"] if is_own_result(each)]
        if model:
            same = {
                gpu for gpu in {each.get("gpu") for each in ran} if gpu and gpu_matches(model, gpu)
            }
            ran.sort(key=lambda each: each.get("gpu") in same)
        durations = {}
        for entry in ran:
            nodeid = _nodeid(entry["nodeid"], by_module) if self.is_junit else entry["nodeid"]
            seconds = entry.get("duration_s")
            if nodeid.partition("::")[0] in files and seconds is not None and 0 <= seconds < 1e7:
                durations[nodeid] = seconds
        return durations


def _nodeid(junit_name: str, by_module: dict[str, str]) -> str:
    """The node id of a JUnit case, or empty if it is in none of the files.

    A class name joins folders, module and classes with dots, so the files' names must split it.
    """
    classname, _, name = junit_name.partition("::")
    for module in (classname, *reversed(parents(classname))):
        if module in by_module:
            classes = classname[len(module) :].replace(".", "::")
            return f"{by_module[module]}{classes}::{name}"
    return ""
