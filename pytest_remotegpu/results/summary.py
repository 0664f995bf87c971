"""A finished run in brief: its verdict, where the time and the dollars went, and what failed."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.fleet.machine import BOOT_PHASES, SETUP_PHASES, EndReason, Phase
from ..core.model import Variant
from ..text import count, dollars, format_duration, one_line
from .bisection import sentence
from .model import (
    FAILING,
    NOT_RUN,
    OUTCOMES,
    Entry,
    MachineEntry,
    Report,
    did_not_run,
    label,
    message_of,
    outcome_word,
)
from .tables import Table, cost, make_table, seconds, tables_of

KINDS = ("boot", "install", "tests", "idle", "lost")
_INSTALLING = {phase.value for phase in SETUP_PHASES}
_BOOTING = {phase.value for phase in BOOT_PHASES}
_SLOWEST = 10


class Verdict(NamedTuple):
    """What an exit code means, in the words of each place that shows it."""

    # The action's output `status`.
    status: str
    # The heading in the terminal and on the HTML page.
    title: str
    # The heading of a job summary or a pull request's comment.
    sentence: str
    # passed, failed or warning. It chooses a colour or an icon.
    tone: str = "warning"


_VERDICTS = {
    0: Verdict("passed", "Passed", "GPU tests passed", "passed"),
    1: Verdict("failed", "Failed", "GPU tests failed", "failed"),
    2: Verdict("interrupted", "Interrupted", "GPU tests were interrupted"),
    3: Verdict("incomplete", "Incomplete", "GPU tests are incomplete"),
    4: Verdict("refused", "Refused", "GPU tests could not start"),
    5: Verdict("empty", "No tests", "No GPU tests were collected"),
}


@dataclass(frozen=True)
class Stretch:
    """A part of a machine's life. `kind` is one of `KINDS`."""

    kind: str
    phase: str
    seconds: float


def verdict(report: Report) -> Verdict:
    """A JUnit file has no exit code, so its verdict comes from its tests."""
    code = report.get("exit_code")
    has_failures = bool(failures_of(report))
    if code is None:
        code = int(any(each["outcome"] in FAILING for each in report["tests"]))
    if code == 0 and has_failures:
        return _VERDICTS[0]._replace(sentence="GPU tests have no new failures")
    if code == 2 and has_failures and not report.get("problems"):
        return _VERDICTS[2]._replace(sentence="GPU tests could not be collected", tone="failed")
    other = Verdict("incomplete", "Failed", f"GPU tests ended with exit code {int(code)}", "failed")
    return _VERDICTS.get(code, other)


def failures_of(report: Report) -> list[Entry]:
    """The failed tests, new ones first. Tests that did not run are in the report's `problems`."""
    failures = (t for t in report["tests"] if t["outcome"] in FAILING and not did_not_run(t))
    return sorted(failures, key=lambda test: (bool(test.get("known")), label(test)))


def outcome_counts(report: Report) -> dict[str, int]:
    counts = Counter(map(outcome_word, report["tests"]))
    return {word: counts[word] for word in (*OUTCOMES, NOT_RUN) if counts[word]}


def _stretches(machine: MachineEntry, test_s: float, gave_results: bool) -> Iterator[Stretch]:
    """A machine's life in order. Idle time is put after the tests, since only its sum is known."""
    reason = EndReason.from_report(machine.get("fate"))
    lost = reason is not None and reason.is_failure
    for phase, length in (machine.get("phases") or {}).items():
        if lost and (phase == Phase.ENDING.value or not gave_results):
            yield Stretch("lost", phase, length)
        elif phase == Phase.TESTING.value:
            busy = min(length, test_s / max(1, machine.get("workers") or 1))
            yield Stretch("tests", phase, busy)
            yield Stretch("lost" if lost else "idle", "no test running", length - busy)
        elif phase == Phase.COLLECTING.value:
            yield Stretch("tests", phase, length)
        else:
            kind = "boot" if phase in _BOOTING else "install" if phase in _INSTALLING else "idle"
            yield Stretch(kind, phase, length)


def timelines(report: Report) -> list[tuple[MachineEntry, int, list[Stretch]]]:
    """Each machine, the number of its results, and how it spent its life."""
    results: Counter[str | None] = Counter()
    time: dict[str | None, float] = {}
    for entry in report["tests"]:
        name = entry.get("machine")
        results[name] += 1
        time[name] = time.get(name, 0.0) + (entry.get("duration_s") or 0.0)
    found = []
    for machine in report.get("machines") or ():
        name = machine["id"]
        stretches = _stretches(machine, machine.get("test_s") or time.get(name, 0.0), name in time)
        found.append((machine, results[name], [each for each in stretches if each.seconds > 0]))
    return found


def spending(report: Report) -> dict[str, dict[str, float]]:
    """Machine-seconds and dollars by kind. A machine's cost is spread evenly over its life."""
    spent = {kind: {"seconds": 0.0, "cost_usd": 0.0} for kind in KINDS}
    for machine, _, stretches in timelines(report):
        paid, life = machine.get("cost_usd") or 0.0, sum(each.seconds for each in stretches)
        for stretch in stretches:
            spent[stretch.kind]["seconds"] += stretch.seconds
            spent[stretch.kind]["cost_usd"] += paid * stretch.seconds / life
        spent["idle"]["cost_usd"] += 0.0 if life else paid
    return spent


def summarise(report: Report) -> dict[str, Any]:
    """What `remotegpu report --json` prints: the report, and what follows from it."""
    spent = {
        kind: {name: round(amount, 6) for name, amount in amounts.items()}
        for kind, amounts in spending(report).items()
    }
    return {"version": 1, **report, "outcomes": outcome_counts(report), "spent": spent}


def headline(report: Report) -> str:
    counts = outcome_counts(report)
    parts = [", ".join(f"{number} {word}" for word, number in counts.items()) or "no results"]
    if report.get("exit_code") is not None:
        machines = count(len(report.get("machines") or ()), "machine")
        took, paid = (
            format_duration(report.get("duration_s") or 0),
            cost(report, report.get("cost_usd")),
        )
        parts += [f"{machines}, {took}, {paid}", f"exit code {report['exit_code']}"]
    return f"{verdict(report).title}: {'; '.join(parts)}"


def machine_label(machine: MachineEntry) -> str:
    return Variant(profile=machine.get("profile") or "").name(machine["id"])


def _machine_table(report: Report) -> Table:
    rows = []
    for machine, results, stretches in timelines(report):
        times = [sum(each.seconds for each in stretches if each.kind == kind) for kind in KINDS]
        rows.append(
            [
                machine_label(machine),
                machine.get("gpu") or "",
                str(results),
                *(format_duration(time) if time else "" for time in times),
                cost(report, machine.get("cost_usd")),
                one_line(machine.get("fate") or ""),
            ]
        )
    spent = spending(report).values()
    if len(rows) > 1:
        rows.append(["all", "", "", *(format_duration(each["seconds"]) for each in spent), "", ""])
    if report.get("cost_usd"):
        costs = (dollars(each["cost_usd"]) for each in spent)
        rows.append(["cost", "", "", *costs, dollars(report["cost_usd"]), ""])
    return make_table("Machines", ["machine", "GPU", "results", *KINDS, "cost", "ended"], rows)


def flaky_table(report: Report) -> Table:
    rows = [
        [
            label(entry),
            " ".join(filter(None, (attempt.get("machine"), attempt.get("gpu")))),
            one_line(attempt.get("message") or ""),
        ]
        for entry in report["tests"]
        for attempt in entry.get("flaky") or ()
    ]
    return make_table("Flaky: passed on a rerun", ["test", "failed on", "message"], rows)


def summary_tables(report: Report) -> Iterator[Table]:
    tests = report["tests"]
    yield make_table(headline(report))
    yield from map(make_table, report.get("problems") or ())
    failures = [
        [
            label(each),
            outcome_word(each),
            each.get("machine") or "",
            one_line(message_of(each), 120),
        ]
        for each in tests
        if each["outcome"] in FAILING
    ]
    slowest = [
        [label(each), seconds(each["duration_s"]), each.get("machine") or ""]
        for each in heapq.nlargest(_SLOWEST, tests, key=lambda each: each.get("duration_s") or 0)
        if each.get("duration_s")
    ]
    tables = (
        _machine_table(report),
        make_table("Slowest tests", ["test", "time", "machine"], slowest),
        make_table(
            f"Failures ({len(failures)})", ["test", "outcome", "machine", "message"], failures
        ),
        flaky_table(report),
    )
    yield from (table for table in tables if table.rows)
    yield from tables_of(report)
    if bisection := report.get("bisection"):
        yield from (make_table(sentence(each)) for each in bisection["findings"])
