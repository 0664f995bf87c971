"""The step after the run, however that ended: outputs, files, caches and the comment."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter
from pathlib import Path

from ...errors import INCOMPLETE
from ...frontend.runreport import refusal_report
from ...results.entries import OUTCOMES, Report
from ...results.summary import verdict
from .. import api as comment
from ..commands import add_summary, command, room_in_summary, set_outputs
from ..event import Event, read_event
from ..summary import note, summary
from . import caches
from .inputs import take_secret
from .plan import Plan, load_plan

_KILLED = "The run was killed before it could end, as when a job is cancelled or times out."
_ACCEPTED = "This run is the new baseline, so its failures count as known from now on."
_HELD = (
    "The baseline stays as it was. To make it this run's, run the workflow with "
    "`accept-regressions: true`."
)


def _deliver(source: Path, copy: str) -> str:
    """Returns the path to hand on; empty if the run wrote no such file."""
    try:
        if copy and source.exists():
            Path(copy).parent.mkdir(parents=True, exist_ok=True)
            return str(shutil.copyfile(source, copy))
        if copy:
            Path(copy).unlink(missing_ok=True)  # It would pass for this run's.
    except OSError as error:
        print(command("warning", f"{copy} was not written: {error}"))
    return str(source) if source.exists() else ""


def _tend_baseline(plan: Plan, report: Report) -> bool:
    """Returns whether it has changed."""
    if not plan.advances_baseline or not caches.can_be_baseline(report):
        return False
    if caches.has_regressions(report):
        if not plan.accepts_regressions:
            print(command("warning", _HELD, title="Regressions"))
            add_summary(note("Regressions", _HELD))
            return caches.forget_fixed(plan.baseline, report)
        add_summary(note("✅ Regressions accepted", _ACCEPTED))
    shutil.copyfile(plan.report, plan.baseline)
    return True


def _final_report(plan: Plan, event: Event) -> Report:
    """The run's own report; or, where the plugin could not finish, one that says so."""
    written = plan.read_report()
    if written and plan.exit_code is not None:
        return {**written, "exit_code": plan.exit_code}
    code = INCOMPLETE if plan.exit_code is None else plan.exit_code
    reason = _KILLED if plan.exit_code is None else "pytest did not start the run. See the log."
    report = {**(written or refusal_report(code, reason)), "exit_code": code}
    report["problems"] = [reason, *(written["problems"] if written else ())]
    print(command("error", reason, title="GPU tests"))
    add_summary(summary(report, event, room_in_summary()))
    return report


def _conclude(plan: Plan, event: Event) -> str:
    """Sets the outputs, and returns the text of the comment."""
    if plan.skipped or (plan.exit_code == 0 and not plan.report.exists()):
        reason = plan.refusal or "Nothing ran, as in a dry run."
        text = note("⏭️ GPU tests were skipped", reason)
        print(command("warning", reason, title="GPU tests were skipped"))
        add_summary(text)
        report, status = refusal_report(0, reason), "skipped"
    else:
        report = dict(_final_report(plan, event))
        text = summary(report, event, comment.ROOM, plan.title)
        status = verdict(report).status
    cost_is_known = report.get("priced", True) and (plan.refusal or plan.exit_code is not None)
    outcomes = Counter(test["outcome"] for test in report["tests"])
    set_outputs(
        {
            "status": status,
            "exit-code": report["exit_code"],
            "total": outcomes.total(),
            **{name.replace("error", "errors"): outcomes[name] for name in OUTCOMES},
            "cost": f"{report['cost_usd']:.4f}" if cost_is_known else "",
            "junit": _deliver(plan.junit, plan.junit_copy),
            "report": _deliver(plan.report, plan.report_copy),
            "save-baseline": status != "skipped" and _tend_baseline(plan, report),
        }
    )
    return text


def finish() -> int:
    plan, event = load_plan(), read_event()
    text = _conclude(plan, event)
    if not plan.refusal:
        with contextlib.suppress(OSError):
            set_outputs({"save-history": caches.pack_history(plan.history, plan.pytest_cache)})
    if plan.comments and event.pull_request:
        comments = comment.Comments(take_secret("github-token"), event.pull_request)
        try:
            comments.keep(plan.identity, int(os.environ["GITHUB_RUN_ID"]), text)
        except comment.CommentFailed as error:
            why = "A fork's pull request has a read-only token." if event.from_fork else error
            print(command("warning", f"The comment was not written. {why}"))
    return 0
