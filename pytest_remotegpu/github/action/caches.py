"""What the action carries from run to run in GitHub's cache: history and the baseline."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...paths import cache_folder
from ...results.entries import Report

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
    """Returns whether there is any."""
    for cached, used, pattern in _places(history, pytest_cache):
        _copy(used, cached, pattern)
    return history.exists()


def can_be_baseline(report: Report) -> bool:
    """Whether the run is whole, and has failed in nothing that a baseline could not excuse."""
    flaws = [report.get(name) for name in ("problems", "stopped_early", "failed_otherwise")]
    unexcused = (report.get("regressions") or {}).get("unexcused")
    return report["exit_code"] in (0, 1) and not any(flaws) and not unexcused


def has_regressions(report: Report) -> bool:
    found = report.get("regressions") or {}
    return report["exit_code"] != 0 or any(found.get(kind) for kind in _REGRESSIONS)


def forget_fixed(baseline: Path, report: Report) -> bool:
    """Or a test that was mended under a held baseline could break again as a known failure."""
    listed = (report.get("regressions") or {}).get("fixed") or ()
    fixed = {(each["nodeid"], each.get("model")) for each in listed}
    if not fixed:
        return False
    old = json.loads(baseline.read_bytes())
    old["tests"] = [
        each for each in old["tests"] if (each["nodeid"], each.get("model")) not in fixed
    ]
    baseline.write_text(json.dumps(old))
    return True
