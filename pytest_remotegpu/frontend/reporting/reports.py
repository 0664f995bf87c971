"""pytest's own objects, built from validated records and nothing else."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

import pytest

from ...core.records import Report, Warned
from ...protocol.items import Item
from ..outputs.reporters import reporter_attributes


@dataclass
class Crash:
    """Where a test has failed, under the names that pytest's reporters read."""

    path: str
    lineno: int
    message: str

    def __str__(self) -> str:
        first_line = self.message.partition("\n")[0]
        return f"{self.path}:{self.lineno}: {first_line}".strip()


class Traceback:
    """A failure as the machine's pytest rendered it."""

    def __init__(self, text: str, coloured: str | None, crash: tuple[str, int, str] | None) -> None:
        self._text = text
        self._coloured = coloured
        if crash:
            self.reprcrash = Crash(*crash)

    def toterminal(self, writer: Any) -> None:
        text = self._coloured if writer.hasmarkup and self._coloured else self._text
        # pytest escapes all of a text that the terminal can't encode, its line ends too.
        for part in re.split("(\n)", text):
            writer.write(part)

    def __str__(self) -> str:
        return self._text.strip()


class SubtestReport(pytest.TestReport):
    """Ours, because the local pytest may be older than the machine's."""

    subtest: str

    @property
    def head_line(self) -> str:
        return self.subtest


def _longrepr(report: Report) -> Any:
    if report.skip:
        return report.skip
    if report.traceback is not None:
        return Traceback(report.traceback, report.coloured, report.crash)
    return report.message


def collect_report(report: Report) -> pytest.CollectReport:
    outcome: Any = report.outcome
    return pytest.CollectReport(report.nodeid, outcome, _longrepr(report), [], report.sections)


def phase_report(
    test: Item, report: Report, machine: list[tuple[str, object]]
) -> pytest.TestReport:
    if report.crash and not report.crash[0]:
        # The daemon does not know where the test is that has killed its process.
        report = report._replace(crash=(test.path, (test.line or 0) + 1, report.crash[2]))
    when = "???" if report.no_phase else report.when
    extra: dict[str, Any] = {"when": when, "outcome": report.outcome}
    extra.update(reporter_attributes(report))
    for name in ("wasxfail", "subtest"):
        if getattr(report, name) is not None:
            extra[name] = getattr(report, name)
    if report.status:
        extra["remote_status"] = report.status
    return (pytest.TestReport if report.subtest is None else SubtestReport)(
        nodeid=test.nodeid,
        location=(test.path, test.line, test.domain),
        keywords=dict.fromkeys(report.keywords, 1),
        longrepr=_longrepr(report),
        sections=report.sections,
        duration=report.seconds,
        user_properties=[*report.properties, *machine] if report.when == "teardown" else None,
        **extra,
    )


def warning_message(warned: Warned) -> warnings.WarningMessage:
    category: type[Warning] = type(warned.category, (Warning,), {})
    # With `line=None`, Python would read that line from a local file of the machine's choosing.
    return warnings.WarningMessage(
        category(warned.message), category, warned.path, warned.line, line=warned.source
    )
