"""What a bisection has found, in words."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from ..text import abbreviate, count, dollars, format_duration
from .model import Bisection, Finding, label


def tests_of(finding: Finding) -> str:
    return abbreviate([label(each) for each in finding["tests"]])


def sentence(finding: Finding) -> str:
    tests = tests_of(finding)
    if finding["problem"] or not finding["commits"]:
        return f"No verdict{tests and f' on {tests}'}: {finding['problem'].rstrip('.')}."
    commit = finding["commits"][0]
    return f"{commit['id'][:7]} ({commit['author']}: {commit['subject']}) broke {tests}."


def remark_on(finding: Finding) -> str:
    """For a verdict that does not show the test passing before."""
    before = finding.get("before")
    if before in (None, "passed", "xpassed"):
        return ""
    state = "was not collected" if before == "absent" else f"was {before}"
    return f"Before this commit the test {state}, so the fault itself may be older."


def range_left(finding: Finding) -> str:
    suspects, listed = finding["suspects"], len(finding["commits"])
    which = f", of which these are the first and last {listed // 2}" if listed < suspects else ""
    return f"Still in question: {count(suspects, 'commit')}{which}" if suspects else ""


def totals(result: Bisection) -> str:
    parts = [count(result["steps"], "step"), format_duration(result["duration_s"])]
    if result["machines"]:
        cost = dollars(result["cost_usd"]) if result["priced"] else "cost unknown"
        parts = [f"{parts[0]} on {count(result['machines'], 'machine')}", parts[1], cost]
    return ", ".join(parts)


def _lines(finding: Finding) -> Iterator[str]:
    details = finding.get("details") or finding.get("message")
    if finding["problem"]:
        yield sentence(finding)
        yield from (f"{text}:" for text in [range_left(finding)] if text)
        yield from (f"  {c['id'][:7]} {c['subject']} ({c['author']})" for c in finding["commits"])
    else:
        commit = finding["commits"][0]
        yield f"{commit['id']} is the first bad commit"
        yield f"  Author:  {commit['author']}"
        yield f"  Subject: {commit['subject']}"
        yield f"  Fails:   {tests_of(finding)}"
        yield from (f"  {text}" for text in [remark_on(finding)] if text)
    if details:
        yield f"\n{textwrap.indent(details.rstrip(), '    ')}"


def as_lines(result: Bisection) -> Iterator[str]:
    for finding in result["findings"]:
        yield from _lines(finding)
        yield ""
    yield from result["problems"]
    is_clean = result["machines"] and not result["problems"]
    yield totals(result) + (", nothing left billing" if is_clean else "")
