"""The tables that compare the GPU models of a matrix run."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from .entries import (
    NOT_RUN,
    OUTCOMES,
    Entry,
    Report,
    card,
    is_own_result,
    is_whole_file,
    outcome_word,
)
from .table import Table, cost, make_table, memory, seconds

ByModel = dict[str, list[Entry]]
_ALWAYS_COUNTED = ("passed", "failed")


def matrix_tables(report: Report) -> Iterator[Table]:
    by_model = _by_model(report)
    if by_model:
        yield _overview(by_model, report)
        yield from (table for table in (_machines(by_model), _numbers(by_model)) if table.rows)
        yield from _differences(by_model)


def _by_model(report: Report) -> ByModel:
    """In the order asked for, and with the models that ran nothing."""
    asked = ((report.get("job") or {}).get("settings") or {}).get("matrix") or ()
    by_card: dict[str, tuple[str, list[Entry]]] = {card(name): (name, []) for name in asked}
    for entry in report["tests"]:
        if model := entry.get("model"):
            by_card.setdefault(card(model), (model, []))[1].append(entry)
    return dict(by_card.values()) if any(entries for _, entries in by_card.values()) else {}


def _times_by_machine(entries: Sequence[Entry]) -> dict[str, list[float]]:
    times = defaultdict(list)
    for entry in entries:
        if is_own_result(entry) and entry["outcome"] != "skipped":
            times[entry.get("machine") or ""].append(entry.get("duration_s") or 0.0)
    return times


def _range(times: Sequence[float]) -> list[str]:
    return [seconds(pick(times)) for pick in (min, fmean, max)] if times else []


def _overview(by_model: ByModel, report: Report) -> Table:
    machines = report.get("machines") or ()
    counts = {model: Counter(map(outcome_word, entries)) for model, entries in by_model.items()}
    words = [
        word
        for word in (*OUTCOMES, NOT_RUN)
        if word in _ALWAYS_COUNTED or any(each[word] for each in counts.values())
    ]
    rows = []
    for model, entries in by_model.items():
        totals = [sum(times) for times in _times_by_machine(entries).values()]
        peaks = [each["peak_memory_mb"] for each in entries if each.get("peak_memory_mb")]
        own = [each for each in machines if card(each.get("model")) == card(model)]
        rows.append(
            [
                model,
                *(str(counts[model][word]) for word in words),
                seconds(sum(totals)) if totals else "",
                " / ".join(_range(totals)),
                memory(max(peaks, default=None)),
                cost(report, sum(each.get("cost_usd") or 0.0 for each in own)),
            ]
        )
    measures = ("test time", "per machine: min / mean / max", "peak memory", "cost")
    return make_table("GPUs compared", ["GPU", *words, *measures], rows)


def _machines(by_model: ByModel) -> Table:
    rows = [
        [model, machine, str(len(times)), seconds(sum(times)), *_range(times)]
        for model, entries in by_model.items()
        for machine, times in _times_by_machine(entries).items()
    ]
    headings = ["GPU", "machine", "tests", "total", "min", "mean", "max"]
    return make_table("Test time per machine", headings, rows)


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def _in_reading_order(name: str) -> list[object]:
    """Batch size 8 before 16, whichever machine reported first."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _numbers(by_model: ByModel) -> Table:
    found: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for model, entries in by_model.items():
        for entry in entries:
            for name, value in (entry.get("numbers") or {}).items():
                found[entry["nodeid"], name][model] = _number(value)
    keys = sorted(found, key=lambda key: _in_reading_order(key[0]))
    rows = ([*key, *(found[key].get(model, "") for model in by_model)] for key in keys)
    return make_table("Numbers from the tests", ["test", "number", *by_model], rows)


def _differences(by_model: ByModel) -> Iterator[Table]:
    """A test that did not run, or that a model did not collect, has no outcome to differ."""
    words: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for model, entries in by_model.items():
        for entry in entries:
            words[entry["nodeid"]][model] = outcome_word(entry)
    files = {
        each["nodeid"] for entries in by_model.values() for each in entries if is_whole_file(each)
    }
    rows, compared = [], False
    for nodeid, found in words.items():
        file = nodeid.partition("::")[0]
        if nodeid not in files and file in files:
            found = {**words[file], **found}
        outcomes = [word for word in found.values() if word != NOT_RUN]
        compared |= len(outcomes) > 1
        if len(set(outcomes)) > 1:
            rows.append([nodeid, *(found.get(model, "") for model in by_model)])
    if rows:
        rows.sort(key=lambda row: _in_reading_order(row[0]))
        title = f"Tests whose outcome differs between GPUs ({len(rows)})"
        yield make_table(title, ["test", *by_model], rows)
    elif compared:
        yield make_table("No test's outcome differs between the GPUs that ran it.")
