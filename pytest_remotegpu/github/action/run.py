"""The two steps that hold the provider's key: the run, and the sweep after it."""

from __future__ import annotations

import json
import os
import shlex
import time
from pathlib import Path

from ...cli import main
from ...cli.launcher import run_pytest
from ...errors import INCOMPLETE, USAGE, RemoteGpuError
from ...frontend.runreport import refusal_report
from ...results.entries import VERSION
from ...text import Masker, make_safe
from ..commands import command
from ..output import GitHubOutput
from ..summary import survivors_of
from . import caches
from .inputs import take_secret
from .plan import Plan, load_plan

_POLLS_OF_LAG = 4
_LONGEST_LAG_S = 60.0


def _hand_over_key(plan: Plan) -> str:
    key = take_secret("api-key")
    if key and plan.key_variable:
        os.environ[plan.key_variable] = key
    return key


def _refuse(plan: Plan, exit_code: int, reason: str) -> int:
    report = {"version": VERSION, **refusal_report(exit_code, make_safe(reason))}
    plan.report.write_text(json.dumps(report) + "\n")
    GitHubOutput(print).finish(report, Path.cwd())
    return exit_code


def _test(plan: Plan) -> int:
    mask = Masker([_hand_over_key(plan)])
    if plan.refusal:
        return _refuse(plan, USAGE, mask(plan.refusal))
    os.chdir(plan.directory)
    os.environ.update(plan.variables)
    try:
        caches.unpack_history(plan.history, plan.pytest_cache)
    except OSError as error:
        print(command("warning", f"Earlier durations are not used: {error}"))
    try:
        # In this very process, since the runner signals no other when the job is cancelled.
        return run_pytest(plan.args)
    except RemoteGpuError as error:
        return _refuse(plan, error.exit_code, mask(str(error)))


def run() -> int:
    plan = load_plan()
    if plan.skipped:
        return 0
    plan.exit_code = _test(plan)
    plan.save()
    report = plan.read_report()
    if plan.accepts_regressions and report and caches.can_be_baseline(report):
        return INCOMPLETE if survivors_of(report) else 0
    return plan.exit_code


def _left_nothing(plan: Plan) -> bool:
    if report := plan.read_report():
        return plan.exit_code is not None and all(each["gone"] for each in report["machines"])
    return plan.exit_code in (0, USAGE)  # A dry run, or one that never began.


def sweep() -> int:
    plan = load_plan()
    if plan.refusal:
        return 0
    _hand_over_key(plan)
    os.chdir(plan.rootdir)
    code = main(plan.sweep)
    if plan.exit_code is None:
        # The run was killed, and a machine that it had just asked for may not be listed yet.
        time.sleep(min(_POLLS_OF_LAG * plan.poll, _LONGEST_LAG_S))
        code = main(plan.sweep)
    if not code:
        return 0
    if _left_nothing(plan):
        print(command("warning", "The sweep failed, but the run had left no machine for it."))
        return 0
    text = f"Machines may still be billing. Run: remotegpu {shlex.join(plan.sweep)}"
    print(command("error", text, title="GPU tests"))
    return code
