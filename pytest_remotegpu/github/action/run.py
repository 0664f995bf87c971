"""The steps that rent and destroy: the run, and the sweep after it."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ...cli import main
from ...cli.launcher import run_pytest
from ...confinement import confine
from ...errors import INCOMPLETE, USAGE, RemoteGpuError
from ...frontend.run.runreport import refusal_report
from ...results.model import VERSION, Report
from ...text import Masker, make_safe
from ..commands import command
from ..output import GitHubOutput
from ..summary import survivors_of
from . import caches
from .inputs import take_secret
from .plan import Plan, load_plan

# A provider may list a new machine this many polls late.
_POLLS_OF_LAG = 4
_LONGEST_LAG_S = 60.0
# GitHub ends a cancelled job after 5 minutes, which must leave time for the sweep.
_WAIT_FOR_RUN_S = 60.0
_TOO_LATE = "too-late-to-run"


def _running(plan: Plan) -> filelock.BaseFileLock:
    """The lock that the run's process holds. While it does, `plan.pid` cannot be another's."""
    return filelock.FileLock(plan.folder / "run.lock")


@contextlib.contextmanager
def may_rent(plan: Plan) -> Iterator[bool]:
    """Makes this process the one that `stop_run` ends. Gives False if that has come already."""
    with _running(plan):
        plan.pid = os.getpid()
        plan.save()
        yield not (plan.folder / _TOO_LATE).exists()


def stop_run() -> bool:
    """End the run's process if its step has ended without it, and return whether it had.

    In a container job the runner signals the `docker exec` client, which passes nothing on. The run
    would go on, take the machines that the sweep destroys for lost, and rent others.
    """

    def has_ended(timeout: float) -> bool:
        with contextlib.suppress(filelock.Timeout), _running(plan).acquire(timeout):
            return True
        return False

    # For a process that is still starting, and has not saved its id yet.
    (load_plan().folder / _TOO_LATE).touch()
    plan = load_plan()
    if plan.pid is None or has_ended(0):
        return False
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.kill(plan.pid, number)
        if has_ended(_WAIT_FOR_RUN_S):
            break
    return True


def set_environment(plan: Plan) -> str:
    """Returns the key, which goes into the provider's own variable."""
    plan.apply_variables()
    key = take_secret("api-key")
    if key and plan.key_variable:
        os.environ[plan.key_variable] = key
    return key


def _refuse(plan: Plan, exit_code: int, reason: str) -> int:
    report: Report = {"version": VERSION, **refusal_report(exit_code, make_safe(reason))}
    plan.report.write_text(json.dumps(report) + "\n")
    GitHubOutput(print).finish(report, Path.cwd())
    return exit_code


def _test(plan: Plan) -> int:
    mask = Masker([set_environment(plan)])
    if plan.refusal:
        return _refuse(plan, USAGE, mask(plan.refusal))
    os.chdir(plan.directory)
    if plan.untrusted_tree:
        confine(Path(plan.untrusted_tree), plan.settings_file)
    try:
        caches.unpack_history(plan.history, plan.pytest_cache)
    except OSError as error:
        print(command("warning", f"Earlier durations are not used: {error}"))
    try:
        # In this process, since the runner signals no other when the job is cancelled.
        return run_pytest(plan.args, plan.local_args)
    except RemoteGpuError as error:
        return _refuse(plan, error.exit_code, mask(str(error)))


def run() -> int:
    plan = load_plan()
    if plan.skipped:
        return 0
    with may_rent(plan) as may:
        if not may:
            return INCOMPLETE
        plan.exit_code = _test(plan)
        plan.save()
    report = plan.read_report()
    if plan.accepts_regressions and report and caches.can_be_baseline(report):
        return INCOMPLETE if survivors_of(report) else 0
    return plan.exit_code


def _left_nothing(plan: Plan) -> bool:
    if plan.is_bisecting:
        return False
    if report := plan.read_report():
        return plan.exit_code is not None and all(each["gone"] for each in report["machines"])
    return plan.exit_code in (0, USAGE)  # A dry run, or one that never began.


def sweep() -> int:
    stop_run()
    plan = load_plan()
    if plan.refusal or plan.pid is None:
        return 0
    set_environment(plan)
    os.chdir(plan.rootdir)
    code = main(plan.sweep)
    if plan.exit_code is None or plan.is_bisecting:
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
