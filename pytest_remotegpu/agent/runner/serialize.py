"""Turns pytest's objects into plain data, inside a test process."""

from __future__ import annotations

import contextlib
import inspect
import io
import linecache
import math
import os
import warnings
from typing import Any

import pytest
from _pytest._io import TerminalWriter

from ...protocol.journal import Record
from ...protocol.requirements import read_marker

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


def _render(longrepr: Any, colour: bool) -> str:
    buffer = io.StringIO()
    writer = TerminalWriter(buffer)
    writer.hasmarkup = colour
    longrepr.toterminal(writer)
    return buffer.getvalue()


def report_data(report: Any, colour: bool, status: Any = None) -> Record:
    """A test or collect report. Tracebacks travel as the text that pytest would print."""
    # Plugins that retry have words of their own for an attempt that does not count.
    known = report.outcome in ("passed", "failed", "skipped")
    data: Record = {"when": report.when, "outcome": report.outcome if known else "rerun"}
    longrepr = report.longrepr
    if isinstance(longrepr, tuple):
        data["skip"] = [str(longrepr[0]), longrepr[1], str(longrepr[2])]
        # The only keywords that a reporter reads: they decide how skips are folded.
        data["keywords"] = [
            k for k in ("skip", "pytestmark") if k in getattr(report, "keywords", ())
        ]
    elif hasattr(longrepr, "toterminal"):
        data["traceback"] = _render(longrepr, False)
        if colour:
            data["coloured"] = _render(longrepr, True)
        crash = getattr(longrepr, "reprcrash", None)
        if crash:
            data["crash"] = [str(crash.path), crash.lineno, crash.message]
    elif longrepr is not None:
        data["message"] = text_of(longrepr)
    if report.sections:
        data["sections"] = [[text_of(title), text_of(text)] for title, text in report.sections]
    if report.when == "collect":
        data["nodeid"] = report.nodeid
        return data
    data["ms"] = max(0, round(report.duration * 1000))
    if hasattr(report, "wasxfail"):
        data["wasxfail"] = text_of(report.wasxfail)
    if report.user_properties and report.when == "teardown":
        data["properties"] = [[text_of(k), _property_value(v)] for k, v in report.user_properties]
    if type(report).__name__.lower() == "subtestreport":
        data["subtest"] = report.head_line
    if status:
        category, letter, word = status
        words = (category, letter, word[0] if isinstance(word, tuple) else word)
        if words not in _USUAL_STATUS or "subtest" in data:
            data["status"] = [text_of(each) for each in words]
    return data


def final_reports(reports: list[Record], keep_passed_output: bool) -> list[Record]:
    """Drop what a rerun superseded, and output that is repeated or that nobody will show."""
    attempts: list[list[Record]] = [[]]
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


def warning_data(warning: warnings.WarningMessage, when: str, nodeid: str) -> Record:
    return {
        "message": text_of(warning.message),
        "category": warning.category.__name__,
        "path": os.fspath(warning.filename),
        "line": warning.lineno or 0,
        "source": warning.line or linecache.getline(warning.filename, warning.lineno or 0),
        "when": when,
        "nodeid": nodeid,
    }


def item_row(item: pytest.Item, with_tree: bool) -> list[Any]:
    """`[id, line]`, then a table of whatever does not follow from the id."""
    path, line, domain = item.location
    file, _, name = item.nodeid.partition("::")
    base, bracket, parameters = name.partition("[")
    extra: Record = {}
    if path != file:
        extra["path"] = path
    if domain != base.replace("::", ".") + bracket + parameters:
        extra["domain"] = domain
    groups = {
        text_of(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
        for mark in item.iter_markers("xdist_group")
    }
    if groups:
        extra["group"] = "_".join(sorted(groups))
    # One that cannot be read fails its test when that is set up. A skip needs no card.
    with contextlib.suppress(ValueError):
        if not item.get_closest_marker("skip") and (needs := read_marker(item)):
            extra["needs"] = needs
    if with_tree:
        extra["tree"] = [[str(node), _doc(node)] for node in item.listchain()[1:]]
    return [item.nodeid, line, extra] if extra else [item.nodeid, line]


def _doc(node: Any) -> str:
    target = getattr(node, "obj", None) if node.config.option.verbose > 0 else None
    return (target and inspect.getdoc(target)) or ""
