"""The JSON run report. Its format is in docs/reports.md."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from ...core.fleet.machine import Machine, State
from ...core.model import Variant
from ...core.outputs import Origin, TestDone
from ...core.records import Report
from ...paths import write_whole
from ...protocol.items import Item
from ...protocol.journal import clip
from ...results import model
from ...results.failures import ways_of_failing

_LONGEST_MESSAGE = 1000
_LONGEST_DETAILS = 10_000
_FRAME = re.compile(r"(?m)^([^\s:]{1,300}\.py):(\d{1,7}): ")


def outcome_of(reports: Sequence[Report]) -> str:
    failed = [report for report in reports if report.outcome == "failed"]
    if failed:
        return "failed" if any(report.when == "call" for report in failed) else "error"
    for report in reports:
        if report.subtest is None and report.outcome != "rerun":
            if report.wasxfail is not None:
                return "xfailed" if report.outcome == "skipped" else "xpassed"
            if report.outcome == "skipped":
                return "skipped"
    return "passed"


def entry_for_test(
    nodeid: str,
    outcome: str,
    variant: Variant,
    seconds: float = 0.0,
    machine: Origin | None = None,
    **more: object,
) -> model.Entry:
    entry = {
        "nodeid": nodeid,
        "outcome": outcome,
        "duration_s": round(seconds, 3),
        "machine": machine and machine.name,
        "gpu": (machine and machine.gpu) or None,
        **{key: value for key, value in {**vars(variant), **more}.items() if value},
    }
    return cast(model.Entry, entry)


def entry_for_error(nodeid: str, is_whole_file: bool, variant: Variant, cause: str) -> model.Entry:
    """For a test that did not run, or a process that died outside any test."""
    message = cause.partition("\n")[0]
    return entry_for_test(
        nodeid, "error", variant, whole_file=is_whole_file, cause=cause, message=message
    )


def explanation(reports: Sequence[Report], item: Item | None, rootdir: Path) -> dict[str, Any]:
    """Why a test did not simply pass, and where."""
    report = next((each for each in reports if each.outcome == "failed"), None)
    if report is None:
        reasons = (each.skip[2] if each.skip else each.wasxfail for each in reports)
        return {"message": next(filter(None, reasons), "").removeprefix("Skipped: ")}
    details = (report.traceback or report.message or "").strip()
    errors = re.findall(r"(?m)^E +(.+)", details)
    message = report.crash[2] if report.crash else (errors or details.splitlines() or [""])[-1]
    places = [(path, int(line)) for path, line in _FRAME.findall(details[-_LONGEST_DETAILS:])]
    places += [report.crash[:2]] if report.crash else []
    location = [item.path, (item.line or 0) + 1] if item else None
    for path, line in places:
        whole = Path(os.path.abspath(path))
        if line and whole.is_relative_to(rootdir) and "-packages/" not in path:
            location = [whole.relative_to(rootdir).as_posix(), line]
    return {
        "message": clip(message, _LONGEST_MESSAGE),
        "details": clip(details, _LONGEST_DETAILS),
        "location": location,
    }


def entry_for_result(done: TestDone, rootdir: Path) -> model.Entry:
    result, reports = done.result, done.result.reports
    own = [report for report in reports if report.subtest is None]
    outcome, seconds = outcome_of(reports), sum(report.seconds for report in own)
    entry = entry_for_test(
        done.item.nodeid,
        outcome,
        done.origin.variant,
        seconds,
        done.origin,
        cold=result.cold,
        cpu_s=result.cpu_seconds,
        **ways_of_failing(reports),
        **{} if outcome == "passed" else explanation(reports, done.item, rootdir),
    )
    entry["call_s"] = next((each.seconds for each in reversed(own) if each.when == "call"), 0.0)
    if result.peak_memory_mb is not None:
        entry["peak_memory_mb"] = result.peak_memory_mb
    numbers = [pair for pair in reports[-1].properties if type(pair[1]) in (int, float)]
    if numbers or result.numbers:
        entry["numbers"] = dict([*numbers, *result.numbers])
    attempts = [each for each in done.earlier if not each.result.crowded]
    if len(attempts) < len(done.earlier):
        entry["ran_alone"] = True
    if attempts and outcome not in ("failed", "error"):
        entry["flaky"] = [
            {
                "machine": each.origin.name,
                "gpu": each.origin.gpu or None,
                "message": explanation(each.result.reports, each.item, rootdir)["message"],
            }
            for each in attempts
        ]
    return entry


def machine_entry(machine: Machine, cost: float, began: float, now: float) -> dict[str, Any]:
    variant = machine.kind.variant
    starts = sorted(machine.phases.items(), key=lambda phase: phase[1])
    ends = [start for _, start in starts[1:]] + [machine.gone_at or now]
    return {
        "id": machine.name,
        "provider": machine.provider,
        "instance": machine.id,
        "host": machine.offer.host,
        "shard": machine.slot,
        "gpu": machine.gpu or None,
        "model": variant.model or None,
        **({"profile": variant.profile} if variant.profile else {}),
        "started_s": round(machine.created_at - began, 3),
        "workers": machine.workers,
        "test_s": round(machine.test_seconds, 3),
        "price_per_hour": machine.offer.price_per_hour,
        "cost_usd": round(cost, 6),
        "fate": str(machine.end or ""),
        "gone": machine.state is State.GONE,
        "phases": {
            phase.value: round(max(0.0, end - start), 3)
            for (phase, start), end in zip(starts, ends, strict=True)
        },
    }


def refusal_report(exit_code: int, reason: str) -> model.Report:
    nothing = model.Report(cost_usd=0.0, duration_s=0.0, job={}, tests=[], machines=[])
    return {"exit_code": exit_code, "problems": [reason], **nothing}


def report_text(report: model.Report) -> str:
    return json.dumps({"version": model.version_of(report), **report}) + "\n"


def write_report(text: str, here: Path, path: str) -> None:
    write_whole(here / Path(path).expanduser(), text.encode())
