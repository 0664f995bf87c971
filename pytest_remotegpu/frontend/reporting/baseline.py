"""A run with a baseline: known failures stay failures, but do not decide the exit code."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Generator
from functools import cache
from typing import Any, cast

import pytest

from ...job.job import Job
from ...results import model
from ...results.baseline import Baseline
from ...results.diagnosis import add_diagnoses
from ...results.model import FAILING, Entry, Report, did_not_run, label, parents
from ..run.record import RunRecord

_SELECTING = ("-k", "-m", "--deselect", "--ignore", "--lf", "--last-failed")


class Regressions:
    """A pytest plugin.

    It takes the known failures out of pytest's count, and never overrules an exit code. So whatever
    else fails a run still does, such as `--cov-fail-under` or `--max-warnings`.
    """

    def __init__(self, config: pytest.Config, record: RunRecord) -> None:
        self._config = config
        self._record = record
        self._failed_reports: Counter[str] = Counter()
        self._baseline: Baseline | None = None
        self._counted: int | None = None

    def use(self, baseline: Baseline | None) -> None:
        self._baseline = baseline
        if baseline:
            prefix = getattr(self._config.option, "junitprefix", None)
            self._comparison = baseline.comparison(prefix)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not hasattr(report, "wasxfail"):
            self._failed_reports[report.nodeid] += 1

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        # Two tests can have one name, and then a new failure of either one counts.
        known = Counter(map(label, self._known()))
        failing = Counter(label(e) for e in self._record.entries if e["outcome"] in FAILING)
        excused = [name for name in known if known[name] == failing[name]]
        session.testsfailed -= sum(self._failed_reports[name] for name in excused)
        self._counted = session.testsfailed
        return result

    def failed_otherwise(self, session: pytest.Session) -> bool:
        """Whether a plugin has failed the run after its last test, as pytest-cov does."""
        return self._counted is not None and session.testsfailed > self._counted

    def _known(self) -> list[Entry]:
        entries = self._record.entries if self._baseline else []
        return [entry for entry in entries if self._comparison.is_known(entry)]

    def all_failures_are_known(self) -> bool:
        failures = self._baseline and sum(
            entry["outcome"] in FAILING and not did_not_run(entry) for entry in self._record.entries
        )
        return bool(failures) and failures == len(self._known())

    def add_to(self, report: Report, job: Job, whole_files: Collection[str]) -> None:
        baseline = self._baseline
        if baseline and report["tests"]:
            for entry in self._known():
                entry["known"] = True
            changes = self._comparison.changes(
                report, self._left_out(job, baseline.report, whole_files)
            )
            changes["notes"][:0] = baseline.notices
            changes["baseline"] = str(baseline.path)
            report["regressions"] = cast(model.Regressions, changes)
            add_diagnoses(report)

    def _left_out(
        self, job: Job, earlier: Report, whole_files: Collection[str]
    ) -> Callable[[Entry], bool]:
        """Whether this run's command line may be why an earlier test has no result."""
        args = job.arguments.forwarded
        narrowed = any(
            arg.startswith(_SELECTING) or arg in job.arguments.positional for arg in args
        )
        if not narrowed or args == (earlier.get("job") or {}).get("args"):
            return lambda entry: False

        @cache
        def is_partly_run(file_or_class: str) -> bool:
            modules = (file_or_class, *parents(file_or_class))
            names = (file_or_class, *(f"{each.replace('.', '/')}.py" for each in modules))
            file = next((n for n in names if os.path.isfile(self._config.rootpath / n)), None)
            return file is not None and file not in whole_files

        return lambda entry: is_partly_run(entry["nodeid"].partition("::")[0])
