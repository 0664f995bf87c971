"""What of a run report calls for attention, for the summary and the annotations alike."""

from __future__ import annotations

from ..accounts import command_for
from ..results.entries import FAILING, Entry, Report, did_not_run, label


def failures_of(report: Report) -> list[Entry]:
    """New ones first. Tests that did not run are left to the report's `problems`."""
    failures = (t for t in report["tests"] if t["outcome"] in FAILING and not did_not_run(t))
    return sorted(failures, key=lambda test: (bool(test.get("known")), label(test)))


def survivors_of(report: Report) -> list[Entry]:
    """The machines that may still be billing."""
    return [m for m in report["machines"] if m.get("gone") is False and m["fate"] != "kept"]


def problems_of(report: Report) -> list[str]:
    problems = list(filter(None, report.get("problems", ())))
    if left := survivors_of(report):
        names = ", ".join(str(machine.get("instance") or machine["id"]) for machine in left)
        settings = (report.get("job") or {}).get("settings") or {}
        reap = command_for("reap", {**settings, "provider": left[0]["provider"]})
        problems.insert(
            0, f"Not confirmed destroyed, and maybe still billing: {names}. Run: {reap}"
        )
    return problems
