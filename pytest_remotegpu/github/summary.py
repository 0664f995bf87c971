"""A run report as a job summary or a comment.

Each block is one line of HTML, inside which GitHub reads no Markdown. Text from a machine is
untrusted, so it goes in `code` or `pre`, where GitHub makes no mentions, links or emoji of it.
"""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..accounts import command_for
from ..results.bisection import range_left, remark_on, tests_of, totals
from ..results.model import (
    Bisection,
    Commit,
    Entry,
    Finding,
    MachineEntry,
    Report,
    label,
    message_of,
)
from ..results.summary import failures_of, flaky_table, machine_label, verdict
from ..results.tables import Table, cost, tables_of
from ..text import count, format_duration
from .commands import plain
from .event import Event, variable

_WORST_FIRST = ("failed", "error", "passed", "skipped", "xfailed", "xpassed")
_ICONS = {"passed": "✅", "failed": "❌", "warning": "⚠️"}
# Rows per table, failures, and characters per failure. The first that fits is used.
_SIZES = ((200, 100, 6000), (100, 50, 3000), (30, 15, 2000), (10, 5, 1000), (3, 2, 300))
# Text in which GitHub finds no address, commit, issue, mention or emoji.
_HARMLESS = re.compile(r"(?!.*(www\.|[0-9a-f]{7}|gh-))([\w $?%.,()/+-]|: )*", re.I | re.ASCII)


def _tag(name: str, text: str, limit: int = 300) -> str:
    # A blank line would end the HTML block.
    escaped = html.escape(plain(text, limit).strip("\n")).replace("\n", "&#10;")
    return f"<{name}>{escaped}</{name}>"


def _words(text: str) -> str:
    """Untrusted text as prose where that is safe, and otherwise as code."""
    return text if len(text) < 300 and _HARMLESS.fullmatch(text) else _tag("code", text)


def _more(hidden: int) -> Iterator[str]:
    if hidden > 0:
        yield f"<p>And {hidden:,} more, in the run report.</p>"


def _table(table: Table, most: int) -> Iterator[str]:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_words(cell)}</{tag}>' for cell in cells)}</tr>"

    if not table.rows:
        yield f"<p>{_words(table.title)}</p>"
    else:
        yield f"<h4>{_words(table.title)}</h4>"
        body = "".join(row("td", cells) for cells in table.rows[:most])
        yield f"<table>{row('th', table.headings)}{body}</table>"
        yield from _more(len(table.rows) - most)


def _totals(report: Report, event: Event) -> str:
    outcomes = Counter(test["outcome"] for test in report["tests"])
    counted = [
        count(outcomes[name], name) if name == "error" else f"{outcomes[name]} {name}"
        for name in _WORST_FIRST
        if outcomes[name]
    ]
    parts = [f"<b>{', '.join(counted) or 'No results'}</b>"]
    if used := sum(bool(machine.get("instance")) for machine in report["machines"]):
        spent = cost(report, report["cost_usd"])
        parts += [count(used, "machine"), format_duration(report["duration_s"]), spent]
    if commit := event.head or (report.get("job") or {}).get("commit") or variable("SHA"):
        parts.append(_tag("code", commit[:7]))
    if event.run_url:
        parts.append(f'<a href="{html.escape(event.run_url)}">log</a>')
    return f"<p>{' · '.join(parts)}</p>"


def _failure(test: Entry, limit: int) -> str:
    kind = ("known " if test.get("known") else "") + (
        "error" if test["outcome"] == "error" else "failure"
    )
    gpu = f" on {_words(name)}" if (name := test.get("gpu")) and not test.get("model") else ""
    first_line = message_of(test).strip().partition("\n")[0]
    head = f"{_tag('code', label(test))}: {kind}{gpu}<br>{_tag('code', first_line, 200)}"
    body = _tag("pre", test.get("details") or message_of(test), limit)
    return f"<details><summary>{head}</summary>{body}</details>"


def _machines(report: Report) -> Iterator[Table]:
    rows = [
        [
            machine_label(machine),
            machine.get("gpu") or "",
            cost(report, machine["price_per_hour"]),
            format_duration(sum(machine["phases"].values())),
            cost(report, machine["cost_usd"]),
            machine["fate"] or "",
        ]
        for machine in report["machines"]
    ]
    if rows:
        title = f"Machines on {report['machines'][0]['provider']}"
        yield Table(title, ["Machine", "GPU", "Per hour", "Time", "Cost", "Ended"], rows)


def _commit(commit: Commit) -> str:
    url = f"{variable('SERVER_URL')}/{variable('REPOSITORY')}/commit/{commit['id']}"
    link = f'<a href="{html.escape(url)}">{_tag("code", commit["id"][:7])}</a>'
    return f"{link} {_words(commit['subject'])} ({_words(commit['author'])})"


def _finding(finding: Finding) -> Iterator[str]:
    tests, commits = _tag("code", tests_of(finding), 1000), finding["commits"]
    if finding["problem"]:
        yield f"<p>No verdict on {tests}: {_words(finding['problem'])}</p>"
        if commits:
            items = "".join(f"<li>{_commit(each)}</li>" for each in commits)
            yield f"<details><summary>{range_left(finding)}</summary><ul>{items}</ul></details>"
    else:
        remark = _words(remark_on(finding))
        yield f"<p><b>First bad commit:</b> {_commit(commits[0])}<br>It broke {tests}. {remark}</p>"


def bisection_summary(result: Bisection, most: int = _SIZES[0][1]) -> str:
    findings = sorted(result["findings"], key=lambda each: bool(each["problem"]))
    cost = totals(result) if result["steps"] else "Nothing was rented for this"
    blocks = (
        "<h4>Which commit?</h4>",
        *(_tag("pre", problem) for problem in result["problems"]),
        *(block for each in findings[:most] for block in _finding(each)),
        *_more(len(findings) - most),
        f"<p>{cost}.</p>",
    )
    return "\n\n".join(blocks)


def summary(report: Report, event: Event, room: int, title: str = "") -> str:
    """As much as fits in `room` bytes, and nothing if even the verdict does not."""
    failures = failures_of(report)
    flaky = flaky_table(report)
    tables = [*([flaky] if flaky.rows else []), *tables_of(report), *_machines(report)]
    problems = problems_of(report)
    named = f" ({_words(title)})" if title else ""
    heading = verdict(report)
    head = [f"<h3>{_ICONS[heading.tone]} {heading.sentence}{named}</h3>", _totals(report, event)]

    def blocks(rows: int, shown: int, limit: int) -> Iterator[str]:
        yield from head
        yield from (_tag("pre", problem, limit) for problem in problems[:shown])
        if bisection := report.get("bisection"):
            yield bisection_summary(bisection, shown)
        if failures:
            yield "<h4>Failures</h4>"
            yield from (_failure(test, limit) for test in failures[:shown])
            yield from _more(len(failures) - shown)
        for table in tables:
            yield from _table(table, rows)

    drafts = ("\n\n".join(each) for each in (*(blocks(*size) for size in _SIZES), head))
    return next((draft for draft in drafts if len(draft.encode()) <= room), "")


def note(heading: str, text: str) -> str:
    """A summary that has no report behind it."""
    return f"<h3>{heading}</h3>\n\n{_tag('pre', text, 2000)}"


def survivors_of(report: Report) -> list[MachineEntry]:
    """The machines that may still be billing."""
    return [m for m in report["machines"] if m.get("gone") is False and m["fate"] != "kept"]


def problems_of(report: Report) -> list[str]:
    """Why the run is incomplete. Machines that may still be billing come first."""
    problems = list(filter(None, report.get("problems", ())))
    if left := survivors_of(report):
        names = ", ".join(str(machine.get("instance") or machine["id"]) for machine in left)
        settings = (report.get("job") or {}).get("settings") or {}
        reap = command_for("reap", {**settings, "provider": left[0]["provider"]})
        problems.insert(
            0, f"Not confirmed destroyed, and maybe still billing: {names}. Run: {reap}"
        )
    return problems
