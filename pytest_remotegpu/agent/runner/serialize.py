"""Turns pytest's objects into plain data, inside a test process."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import math
import warnings
from typing import Any

import pytest

from ...protocol.events import Report, Warned
from ...protocol.items import Extra, Row
from ...protocol.journal import clip
from ...protocol.spec import Job
from . import compat
from .markers import read_marker

# These keep a record within its limit, whatever a test does.
MOST_PARTS = 1000
_LONGEST_ID = 100_000
UNREADABLE = "A plugin has made a report that cannot be read"
_USUAL_STATUS = {
    ("", "", ""),
    ("passed", ".", "PASSED"),
    ("failed", "F", "FAILED"),
    ("error", "E", "ERROR"),
    ("skipped", "s", "SKIPPED"),
    ("xfailed", "x", "XFAIL"),
    ("xpassed", "X", "XPASS"),
}


def text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _property_value(value: object) -> object:
    if type(value) is float and math.isfinite(value):
        return value
    if type(value) is bool or (type(value) is int and abs(value) < 1 << 63):
        return value
    return text_of(value)


def _integer(value: object) -> int:
    return value if type(value) is int and 0 <= value < 1 << 31 else 0


def report_data(report: Any, job: Job, status: Any) -> Report:
    """A test or collect report. One that a plugin has made unreadable becomes a failure."""
    is_collecting = isinstance(report, pytest.CollectReport)
    when = report.when if report.when in ("setup", "teardown") else "call"
    data = Report(when="collect" if is_collecting else when)
    try:
        _fill(data, report, job["colour"], status)
        if report.when == "???":
            data["no_phase"] = True
        if job["reporters"]:
            from .reporters import add_reporter_data

            add_reporter_data(data, report)
    except Exception as error:
        data = Report(when=data["when"], outcome="failed", message=f"{UNREADABLE}: {error!r}")
    return data


def _fill(data: Report, report: Any, colour: bool, status: Any) -> None:
    # Plugins that retry have words of their own for an attempt that does not count.
    is_usual = report.outcome in ("passed", "failed", "skipped")
    data["outcome"] = report.outcome if is_usual else "rerun"
    longrepr = report.longrepr
    if isinstance(longrepr, tuple) and len(longrepr) == 3:
        data["skip"] = [text_of(longrepr[0]), _integer(longrepr[1]), text_of(longrepr[2])]
        # The only keywords that a reporter reads: they decide how skips are folded.
        keywords = getattr(report, "keywords", ())
        data["keywords"] = [each for each in ("skip", "pytestmark") if each in keywords]
    elif hasattr(longrepr, "toterminal"):
        data["traceback"] = compat.render(longrepr, False)
        if colour:
            data["coloured"] = compat.render(longrepr, True)
        if crash := getattr(longrepr, "reprcrash", None):
            data["crash"] = [text_of(crash.path), _integer(crash.lineno), text_of(crash.message)]
    elif longrepr is not None:
        data["message"] = text_of(longrepr)
    if report.sections:
        data["sections"] = [
            [text_of(title), text_of(text)] for title, text in report.sections[:MOST_PARTS]
        ]
    if data["when"] == "collect":
        return
    # A test that mocks the clock can take any time at all.
    data["ms"] = round(report.duration * 1000) if 0 < (report.duration or 0) < 1e7 else 0
    if hasattr(report, "wasxfail"):
        data["wasxfail"] = text_of(report.wasxfail)
    if report.user_properties and report.when == "teardown":
        data["properties"] = [
            [text_of(k), _property_value(v)] for k, v in report.user_properties[:MOST_PARTS]
        ]
    if compat.is_subtest(report):
        data["subtest"] = text_of(report.head_line)
    if status:
        category, letter, word = status
        words = (category, letter, word[0] if isinstance(word, tuple) else word)
        if words not in _USUAL_STATUS or "subtest" in data:
            data["status"] = [text_of(each) for each in words]


def has_outcome(reports: list[Report]) -> bool:
    own = (each for each in reports if "subtest" not in each and each["outcome"] != "rerun")
    return any(each["when"] == "call" or each["outcome"] != "passed" for each in own)


def benchmark_numbers(benchmarks: list[Any]) -> list[list[Any]]:
    """Those of the last that pytest-benchmark has completed."""
    return [
        [f"benchmark {name} (s)", getattr(benchmark.stats, name)]
        for benchmark in [*filter(None, benchmarks)][-1:]
        for name in ("min", "median", "mean")
    ]


def final_reports(reports: list[Report], keep_passed_output: bool) -> list[Report]:
    """Drop what a rerun superseded, and output that is repeated or that nobody will show."""
    attempts: list[list[Report]] = [[]]
    for report in reports:
        if report["when"] == "setup":
            attempts.append([])
        attempts[-1].append(report)
    reports = []
    for attempt in attempts:
        superseded = attempt is not attempts[-1] and [r for r in attempt if r["outcome"] == "rerun"]
        reports += superseded or attempt
    wanted = keep_passed_output or any(each["outcome"] != "passed" for each in reports)
    earlier: list[Any] = []
    for report in reports:
        sections = report.pop("sections", [])
        if not wanted:
            continue
        # Each phase's report repeats the sections of the phases before it.
        if earlier and sections[: len(earlier)] == earlier:
            report["repeats"] = len(earlier)
        if sections[report.get("repeats", 0) :]:
            report["sections"] = sections[report.get("repeats", 0) :]
        earlier = sections
    return reports


def warning_data(warning: warnings.WarningMessage, when: str, nodeid: str) -> Warned:
    path, line = text_of(warning.filename), _integer(warning.lineno)
    return Warned(
        message=text_of(warning.message),
        category=text_of(getattr(warning.category, "__name__", "Warning")),
        path=path,
        line=line,
        source=text_of(warning.line or linecache.getline(path, line)),
        when=when if when in ("config", "collect") else "runtest",
        nodeid=text_of(nodeid),
    )


def item_row(item: pytest.Item, ties: list[str] | None, with_tree: bool) -> Row:
    path, line, domain = item.location
    nodeid, domain = (text_of(text)[:_LONGEST_ID] for text in (item.nodeid, domain))
    file, _, name = nodeid.partition("::")
    base, bracket, parameters = name.partition("[")
    extra = Extra()
    if path != file:
        extra["path"] = text_of(path)
    if domain != base.replace("::", ".") + bracket + parameters:
        extra["domain"] = domain
    if ties:
        extra["ties"] = ties
    # One that cannot be read fails its test when that is set up. A skip needs no GPU.
    with contextlib.suppress(ValueError):
        if (needs := read_marker(item)) and not item.get_closest_marker("skip"):
            extra["needs"] = list(needs)
    if with_tree:
        extra["tree"] = [[text_of(node), _doc(node)] for node in item.listchain()[1:]]
    line = line if type(line) is int and -2 <= line < 1 << 31 else None
    return [nodeid, line, clip(extra, _LONGEST_ID)] if extra else [nodeid, line]


def _doc(node: Any) -> str:
    target = getattr(node, "obj", None) if node.config.option.verbose > 0 else None
    return (target and inspect.getdoc(target)) or ""
