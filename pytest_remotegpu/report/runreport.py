"""The JSON run report. Its format is in docs/reports.md."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from ..core.model import Machine, State
from ..core.records import Report

VERSION = 1
CACHE_KEY = "remotegpu/report"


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
    nodeid: str, outcome: str, seconds: float = 0.0, machine: Machine | None = None, **more: object
) -> dict[str, Any]:
    return {
        "nodeid": nodeid,
        "outcome": outcome,
        "duration_s": round(seconds, 3),
        "machine": machine and machine.name,
        "gpu": (machine and machine.gpu) or None,
        **more,
    }


def machine_entry(machine: Machine, provider: str, cost: float, now: float) -> dict[str, Any]:
    starts = sorted(machine.phases.items(), key=lambda phase: phase[1])
    ends = [start for _, start in starts[1:]] + [machine.gone_at or now]
    return {
        "id": machine.name,
        "provider": provider,
        "instance": machine.id,
        "host": machine.offer.host,
        "shard": machine.shard,
        "gpu": machine.gpu or None,
        "price_per_hour": machine.offer.price_per_hour,
        "cost_usd": round(cost, 6),
        "fate": machine.fate,
        "gone": machine.state is State.GONE,
        "phases": {
            name: round(max(0.0, end - start), 3)
            for (name, start), end in zip(starts, ends, strict=True)
        },
    }


def refusal_report(exit_code: int, reason: str) -> dict[str, Any]:
    nothing = {"cost_usd": 0.0, "duration_s": 0.0, "job": {}, "tests": [], "machines": []}
    return {"exit_code": exit_code, "problems": [reason], **nothing}


def write_report(report: dict[str, Any], config: pytest.Config, path: str | None) -> None:
    report = {"version": VERSION, **report}
    if cache := getattr(config, "cache", None):
        cache.set(CACHE_KEY, report)
    if path:
        target = config.invocation_params.dir / Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() and not target.is_file():
            target.write_text(json.dumps(report) + "\n")  # A pipe or a device.
            return
        draft = target.with_name(f"{target.name}.{os.getpid()}.draft")
        draft.write_text(json.dumps(report) + "\n")
        draft.replace(target)
