"""The tables that close a run."""

from __future__ import annotations

from collections.abc import Iterator

from .entries import Entry, Report, label
from .matrix import matrix_tables
from .table import Table, make_table, memory, seconds

__all__ = ["Table", "regression_tables", "tables_of"]

_TITLES = {
    "new_failures": "New failures",
    "unexcused": "Errors outside any test, which a baseline never excuses",
    "fixed": "Fixed",
    "still_failing": "Still failing",
    "newly_skipped": "Newly skipped",
    "gone": "Gone",
    "slower": "Slower",
    "hungrier": "Hungrier for memory",
}
_MEASURES = {"slower": (seconds, "allowing for the host"), "hungrier": (memory, "ratio")}


def tables_of(report: Report) -> list[Table]:
    """The matrix and regression tables of a run report."""
    regressions = report.get("regressions")
    return [*matrix_tables(report), *(regression_tables(regressions) if regressions else ())]


def _now(change: Entry) -> str:
    kinds = ", ".join(change.get("new_kinds") or ())
    return f"{change.get('after') or 'absent'}{kinds and f' (new: {kinds})'}"


def regression_tables(regressions: Entry) -> Iterator[Table]:
    listed = {name: regressions[name] for name in _TITLES if regressions.get(name)}
    for name, changes in listed.items():
        headings = ["test", "before", "now"]
        if name in _MEASURES:
            show, heading = _MEASURES[name]
            headings.append(heading)
            rows = [
                [label(each), show(each["before"]), show(each["after"]), f"{each['ratio']:.1f}x"]
                for each in changes
            ]
        else:
            rows = [
                [label(each), str(each.get("before") or "absent"), _now(each)] for each in changes
            ]
        yield make_table(f"{_TITLES[name]} ({len(changes)})", headings, rows)
    if not listed:
        yield make_table(f"No changes against {regressions.get('baseline') or 'the baseline'}.")
    yield from map(make_table, regressions.get("notes") or ())
