"""The step after the run, however that ended: outputs, files, caches, comment and status."""

from __future__ import annotations

import contextlib
import shutil
from collections import Counter
from pathlib import Path

from ...cache.store import has_packs_since
from ...errors import INCOMPLETE
from ...frontend.run.runreport import refusal_report
from ...results.model import OUTCOMES, Report
from ...results.summary import Verdict, verdict
from ..api import LARGEST_COMMENT, ApiError, GitHub
from ..commands import add_summary, command, room_in_summary, set_outputs
from ..event import Event, read_event, variable
from ..summary import note, summary
from . import caches
from .inputs import take_secret
from .plan import Plan, load_plan
from .run import stop_run

_SKIPPED = Verdict("skipped", "Skipped", "GPU tests were skipped")
# The state of a commit status, by the tone of the verdict.
_STATES = {"passed": "success", "failed": "failure", "warning": "error"}
_KILLED = "The run was killed before it could end, as when a job is cancelled or times out."
_ACCEPTED = "This run is the new baseline, so its failures count as known from now on."
_HELD = (
    "The baseline stays as it was. To make it this run's, run the workflow with "
    "`accept-regressions: true`."
)


def _deliver(source: Path, copy: str) -> str:
    """Copy a result to where the user wants it. Returns its path; empty if the run wrote none."""
    try:
        if copy and source.exists():
            Path(copy).parent.mkdir(parents=True, exist_ok=True)
            return str(shutil.copyfile(source, copy))
        if copy:
            Path(copy).unlink(missing_ok=True)  # An older file would be taken for this run's.
    except OSError as error:
        print(command("warning", f"{copy} was not written: {error}"))
    return str(source) if source.exists() else ""


def _update_baseline(plan: Plan, report: Report) -> bool:
    """Returns whether it has changed."""
    if not plan.advances_baseline or not caches.can_be_baseline(report):
        return False
    if caches.has_regressions(report):
        if not plan.accepts_regressions:
            print(command("warning", _HELD, title="Regressions"))
            add_summary(note("Regressions", _HELD))
            has_forgotten = caches.forget_fixed(plan.baseline, report)
            return caches.note_bisection(plan.baseline, report) or has_forgotten
        add_summary(note("✅ Regressions accepted", _ACCEPTED))
    shutil.copyfile(plan.report, plan.baseline)
    return True


def _keep_baseline(plan: Plan, report: Report) -> None:
    """Tell the steps that save the baseline whether to, and where it is."""
    has_changed = _update_baseline(plan, report)
    if plan.advances_baseline and plan.baseline.exists():
        # Uploaded on every run, since artifacts expire however often they are read.
        folder = plan.folder / "baseline"
        folder.mkdir()
        shutil.copy(plan.baseline, folder)
        set_outputs(
            {
                "save-baseline": has_changed or plan.baseline_recovered,
                "baseline-artifact": plan.baseline_artifact,
                "baseline-folder": folder,
            }
        )


def _final_report(plan: Plan, event: Event) -> Report:
    """The run's own report; or, where the plugin could not finish, one that says so."""
    written = plan.read_report()
    if written and plan.exit_code is not None:
        return {**written, "exit_code": plan.exit_code}
    code = INCOMPLETE if plan.exit_code is None else plan.exit_code
    reason = _KILLED if plan.exit_code is None else "pytest did not start the run. See the log."
    report: Report = {**(written or refusal_report(code, reason)), "exit_code": code}
    report["problems"] = [reason, *(written["problems"] if written else ())]
    print(command("error", reason, title="GPU tests"))
    add_summary(summary(report, event, room_in_summary()))
    return report


def _conclude(plan: Plan, event: Event) -> tuple[str, Verdict]:
    """Set the outputs. Returns the text of the comment, and the verdict."""
    if plan.skipped or (plan.exit_code == 0 and not plan.report.exists()):
        reason = plan.refusal or "Nothing ran, as in a dry run."
        text = note(f"⏭️ {_SKIPPED.sentence}", reason)
        print(command("warning", reason, title=_SKIPPED.sentence))
        add_summary(text)
        report, result = refusal_report(0, reason), _SKIPPED
    else:
        report = _final_report(plan, event)
        text = summary(report, event, LARGEST_COMMENT, plan.title)
        result = verdict(report)
        _keep_baseline(plan, report)
    has_ended = plan.refusal or (plan.exit_code is not None and not plan.is_bisecting)
    cost_is_known = report.get("priced", True) and has_ended
    cost = report["cost_usd"] + (report["bisection"]["cost_usd"] if "bisection" in report else 0)
    outcomes = Counter(test["outcome"] for test in report["tests"])
    set_outputs(
        {
            "status": result.status,
            "exit-code": report["exit_code"],
            "total": outcomes.total(),
            **{name.replace("error", "errors"): outcomes[name] for name in OUTCOMES},
            "cost": f"{cost:.4f}" if cost_is_known else "",
            "junit": _deliver(plan.junit, plan.junit_copy),
            "report": _deliver(plan.report, plan.report_copy),
        }
    )
    return text, result


def set_status(plan: Plan, github: GitHub, state: str, description: str) -> None:
    """A workflow that a maintainer starts by hand has no check on the pull request of its own."""
    try:
        github.set_status(
            plan.status_on,
            state=state,
            description=description,
            context=f"GPU tests ({plan.title})",
            target_url=read_event().run_url,
        )
    except ApiError as error:
        print(command("warning", f"The commit status was not set. {error}"))


def finish() -> int:
    event, github = read_event(), GitHub(take_secret("github-token"))
    was_bisecting, was_running = load_plan().is_bisecting, stop_run()
    plan = load_plan()
    has_ended_late = was_running and not was_bisecting and plan.exit_code is not None
    if has_ended_late and (report := plan.read_report()):
        # The runner read the run step's summary when that step ended, before it was written.
        add_summary(summary(report, event, room_in_summary()))
    text, result = _conclude(plan, event)
    if not (plan.refusal or plan.untrusted_tree):
        with contextlib.suppress(OSError):
            set_outputs({"save-history": caches.pack_history(plan.history, plan.pytest_cache)})
    # A pull request's code that runs under another ref would write that ref's cache.
    if plan.store and not (plan.status_on or event.from_fork):
        set_outputs({"save-cache": has_packs_since(Path(plan.store), plan.prepared_at)})
    if plan.status_on:
        set_status(plan, github, _STATES[result.tone], result.sentence)
    if plan.comment_on:
        try:
            github.keep_comment(plan.comment_on, plan.identity, int(variable("RUN_ID")), text)
        except ApiError as error:
            is_read_only = event.from_fork and event.name == "pull_request"
            why = "A fork's pull request has a read-only token." if is_read_only else error
            print(command("warning", f"The comment was not written. {why}"))
    return 0
