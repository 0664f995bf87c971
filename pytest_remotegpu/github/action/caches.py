"""What the action carries from run to run: durations, host history and the baseline.

All go through GitHub's cache. That evicts entries once the repository's are too large in all, so
the baseline is also uploaded as an artifact, which `recover` downloads after a miss.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...paths import cache_folder
from ...results.model import Report
from ..api import ApiError, GitHub
from ..commands import command
from ..event import read_event
from .inputs import take_secret
from .plan import load_plan

# Regressions that keep a baseline from advancing. Tests are skipped and removed on purpose.
_REGRESSIONS = ("new_failures", "slower", "hungrier")


def _places(history: Path, pytest_cache: str) -> Iterator[tuple[Path, Path, str]]:
    """A folder in the cache, the folder that a run uses, and which files go between them."""
    yield history / "hosts", cache_folder(), "*"
    if pytest_cache:
        yield history / "durations", Path(pytest_cache, "v", "remotegpu"), "history-*"


def _copy(source: Path, target: Path, pattern: str) -> None:
    for path in filter(Path.is_file, source.glob(pattern)):
        copy = target / path.name
        # A link may have been committed, and could lead to any file of the runner.
        if path.is_symlink() or copy.is_symlink():
            continue
        # A self-hosted runner may have newer ones of its own.
        if not copy.exists() or copy.stat().st_mtime <= path.stat().st_mtime:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)


def unpack_history(history: Path, pytest_cache: str) -> None:
    if pytest_cache and not os.path.exists(pytest_cache):
        # As pytest would, so that the folder is not taken for uncommitted work.
        os.makedirs(pytest_cache)
        Path(pytest_cache, ".gitignore").write_text("*\n")
    for cached, used, pattern in _places(history, pytest_cache):
        _copy(cached, used, pattern)


def pack_history(history: Path, pytest_cache: str) -> bool:
    """Returns whether there is anything to save."""
    for cached, used, pattern in _places(history, pytest_cache):
        _copy(used, cached, pattern)
    return history.exists()


def recover() -> int:
    """The step after the cache's: download the baseline if that has found none."""
    plan = load_plan()
    if plan.baseline.exists():
        return 0
    github, branch = GitHub(take_secret("github-token")), read_event().default_branch
    try:
        data = github.latest_artifact(plan.baseline_artifact, branch, plan.baseline.name)
    except ApiError as error:
        text = (
            f"The cache has no baseline, and its copy among the artifacts cannot be read. {error}"
        )
        print(command("warning", f"{text} Every failure counts as new."))
        # The copy may be readable tomorrow, and this run must not replace it unchecked.
        plan.advances_baseline &= plan.accepts_regressions or not error.is_transient
    else:
        if data is None:
            print(command("notice", "There is no baseline yet, so every failure counts as new."))
        else:
            print("The cache has no baseline. Using its copy among the artifacts.")
            plan.baseline.write_bytes(data)
            plan.baseline_recovered = True
    plan.save()
    return 0


def can_be_baseline(report: Report) -> bool:
    """Whether the run is complete, and has only failures of a kind that a baseline can excuse."""
    flaws = [report.get(name) for name in ("problems", "stopped_early", "failed_otherwise")]
    unexcused = (report.get("regressions") or {}).get("unexcused")
    return report["exit_code"] in (0, 1) and not any(flaws) and not unexcused


def has_regressions(report: Report) -> bool:
    found = report.get("regressions") or {}
    return report["exit_code"] != 0 or any(found.get(kind) for kind in _REGRESSIONS)


def forget_fixed(baseline: Path, report: Report) -> bool:
    """Drop the fixed tests from a baseline that stays, and return whether there were any.

    Otherwise they could break again and count as known failures.
    """
    listed = (report.get("regressions") or {}).get("fixed") or ()
    # An earlier result without a model or a profile excuses a failure under any.
    fixed = {
        (each["nodeid"], model, profile)
        for each in listed
        for model in (each.get("model"), None)
        for profile in (each.get("profile"), None)
    }
    if not fixed:
        return False
    old = json.loads(baseline.read_bytes())
    old["tests"] = [
        each
        for each in old["tests"]
        if (each["nodeid"], each.get("model"), each.get("profile")) not in fixed
    ]
    baseline.write_text(json.dumps(old))
    return True


def note_bisection(baseline: Path, report: Report) -> bool:
    """Give a baseline that stays this run's bisection, or none. Returns whether it has changed.

    The next run then need not find the same commits again, for the tests that still fail.
    """
    if not baseline.exists():
        return False
    old = json.loads(baseline.read_bytes())
    if old.get("bisection") == report.get("bisection"):
        return False
    baseline.write_text(json.dumps({**old, "bisection": report.get("bisection")}))
    return True
