"""Tables of plain text, which the terminal, the HTML page and the job summary each render.

`tables_of` gives those that end a run: the entries of a matrix compared, and the changes against
a baseline.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..core.model import Variant
from ..text import dollars, format_duration, one_line
from .diagnosis import WORDS
from .model import (
    NOT_RUN,
    OUTCOMES,
    Change,
    Entry,
    Report,
    is_own_result,
    is_whole_file,
    label,
    model_key,
    outcome_word,
    variant_of,
    variants_of,
)

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Table:
    """A table without rows is shown as a line of text: its title."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def make_table(
    title: str, headings: Iterable[str] = (), rows: Iterable[Iterable[str]] = ()
) -> Table:
    """Cells may hold untrusted text, which is made one safe line."""

    def cell(text: str) -> str:
        plain = text.isprintable() and len(text) < 1000 and "##[" not in text and text[:2] != "::"
        return text if plain else one_line(without_colour(text), 1000)

    return Table(cell(title), list(map(cell, headings)), [list(map(cell, row)) for row in rows])


def seconds(amount: float) -> str:
    return (
        format_duration(amount) if amount >= 100 else f"{amount:.{3 if 0 < amount < 0.1 else 2}f}s"
    )


def cost(report: Report, amount: float | None) -> str:
    """Dollars, or `$?` where the provider has no prices, since $0.00 would be false."""
    return dollars(amount or 0.0) if report.get("priced", True) else "$?"


def memory(megabytes: float | None) -> str:
    if megabytes is None:
        return ""
    return f"{megabytes / 1024:.1f} GB" if megabytes >= 10_240 else f"{megabytes:.0f} MB"


_TITLES = {
    "new_failures": "New failures",
    "unexcused": "Errors outside any test, which a baseline never excuses",
    "fixed": "Fixed",
    "still_failing": "Still failing",
    "newly_skipped": "Newly skipped",
    "gone": "Gone",
    "slower": "Slower",
    "hungrier": "More GPU memory",
}
_MEASURES = {"slower": (seconds, "allowing for the host"), "hungrier": (memory, "ratio")}


def tables_of(report: Report) -> list[Table]:
    """The matrix and regression tables of a run report."""
    regressions = report.get("regressions")
    return [*matrix_tables(report), *(regression_tables(regressions) if regressions else ())]


def _now(change: Change) -> str:
    kinds = ", ".join(change.get("new_kinds") or ())
    return f"{change.get('after') or 'absent'}{kinds and f' (new: {kinds})'}"


def regression_tables(regressions: Mapping[str, Any]) -> Iterator[Table]:
    """`regressions` is a run report's, or the result of `Comparison.changes`."""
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
            rows = [[label(each), each.get("before") or "absent", _now(each)] for each in changes]
        if any(each.get("diagnosis") for each in changes):
            headings.append("flaky or broken?")
            for row, each in zip(rows, changes, strict=True):
                row.append(WORDS.get(each.get("diagnosis"), "not tried again"))
        yield make_table(f"{_TITLES[name]} ({len(changes)})", headings, rows)
    if not listed:
        yield make_table(f"No changes against {regressions.get('baseline') or 'the baseline'}.")
    yield from map(make_table, regressions.get("notes") or ())


ByVariant = dict[Variant, list[Entry]]
_ALWAYS_COUNTED = ("passed", "failed")


def matrix_tables(report: Report) -> Iterator[Table]:
    by_variant = _by_variant(report)
    if by_variant:
        yield _overview(by_variant, report)
        yield from (table for table in (_machines(by_variant), _numbers(by_variant)) if table.rows)
        yield from _differences(by_variant)


def _key(variant: Variant) -> tuple[str, str]:
    return variant.profile, model_key(variant.model)


def _by_variant(report: Report) -> ByVariant:
    """The results of each matrix entry, in the order of the settings. An entry may have none."""
    by_key = {_key(variant): (variant, list[Entry]()) for variant in variants_of(report)}
    for entry in report["tests"]:
        if variant := variant_of(entry):
            by_key.setdefault(_key(variant), (variant, []))[1].append(entry)
    return dict(by_key.values()) if any(entries for _, entries in by_key.values()) else {}


def _nouns(by_variant: ByVariant) -> tuple[str, str]:
    """What differs between the entries: as a column's heading, and in the plural."""
    if not any(variant.profile for variant in by_variant):
        return "GPU", "GPUs"
    if not any(variant.model for variant in by_variant):
        return "profile", "profiles"
    return "profile, GPU", "profiles and GPUs"


def _times_by_machine(entries: Sequence[Entry]) -> dict[str, list[float]]:
    times = defaultdict(list)
    for entry in entries:
        if is_own_result(entry) and entry["outcome"] != "skipped":
            times[entry.get("machine") or ""].append(entry.get("duration_s") or 0.0)
    return times


def _range(times: Sequence[float]) -> list[str]:
    return [seconds(pick(times)) for pick in (min, fmean, max)] if times else []


def _overview(by_variant: ByVariant, report: Report) -> Table:
    machines = report.get("machines") or ()
    counts = {
        variant: Counter(map(outcome_word, entries)) for variant, entries in by_variant.items()
    }
    words = [
        word
        for word in (*OUTCOMES, NOT_RUN)
        if word in _ALWAYS_COUNTED or any(each[word] for each in counts.values())
    ]
    rows = []
    for variant, entries in by_variant.items():
        totals = [sum(times) for times in _times_by_machine(entries).values()]
        peaks = [each["peak_memory_mb"] for each in entries if each.get("peak_memory_mb")]
        own = [each for each in machines if _key(variant_of(each)) == _key(variant)]
        rows.append(
            [
                str(variant),
                *(str(counts[variant][word]) for word in words),
                seconds(sum(totals)) if totals else "",
                " / ".join(_range(totals)),
                memory(max(peaks, default=None)),
                cost(report, sum(each.get("cost_usd") or 0.0 for each in own)),
            ]
        )
    measures = ("test time", "per machine: min / mean / max", "peak memory", "cost")
    heading, plural = _nouns(by_variant)
    return make_table(
        f"{plural[0].upper()}{plural[1:]} compared", [heading, *words, *measures], rows
    )


def _machines(by_variant: ByVariant) -> Table:
    rows = [
        [str(variant), machine, str(len(times)), seconds(sum(times)), *_range(times)]
        for variant, entries in by_variant.items()
        for machine, times in _times_by_machine(entries).items()
    ]
    headings = [_nouns(by_variant)[0], "machine", "tests", "total", "min", "mean", "max"]
    return make_table("Test time per machine", headings, rows)


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def _in_reading_order(name: str) -> list[object]:
    """A sort key that compares numbers by value, so that batch size 8 comes before 16."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _numbers(by_variant: ByVariant) -> Table:
    found: defaultdict[tuple[str, str], dict[Variant, str]] = defaultdict(dict)
    for variant, entries in by_variant.items():
        for entry in entries:
            for name, value in (entry.get("numbers") or {}).items():
                found[entry["nodeid"], name][variant] = _number(value)
    keys = sorted(found, key=lambda key: _in_reading_order(key[0]))
    rows = ([*key, *(found[key].get(variant, "") for variant in by_variant)] for key in keys)
    return make_table("Numbers from the tests", ["test", "number", *map(str, by_variant)], rows)


def _differences(by_variant: ByVariant) -> Iterator[Table]:
    """The tests whose outcome depends on the matrix entry, among the entries that ran them."""
    words: defaultdict[str, dict[Variant, str]] = defaultdict(dict)
    for variant, entries in by_variant.items():
        for entry in entries:
            words[entry["nodeid"]][variant] = outcome_word(entry)
    files = {
        each["nodeid"] for entries in by_variant.values() for each in entries if is_whole_file(each)
    }
    rows, compared, plural = [], False, _nouns(by_variant)[1]
    for nodeid, found in words.items():
        file = nodeid.partition("::")[0]
        if nodeid not in files and file in files:
            found = {**words[file], **found}
        outcomes = [word for word in found.values() if word != NOT_RUN]
        compared |= len(outcomes) > 1
        if len(set(outcomes)) > 1:
            rows.append([nodeid, *(found.get(variant, "") for variant in by_variant)])
    if rows:
        rows.sort(key=lambda row: _in_reading_order(row[0]))
        title = f"Tests whose outcome differs between {plural} ({len(rows)})"
        yield make_table(title, ["test", *map(str, by_variant)], rows)
    elif compared:
        yield make_table(f"No test's outcome differs between the {plural} that ran it.")
