"""Fits pytest's arguments to another run: to the tests that failed, or to another checkout."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import UsageError
from ..job.arguments import relative
from ..results.model import Entry, Report, SavedJob
from ..text import abbreviate, count

# Node ids travel to the machines as arguments, so past this many their files stand in for them.
_MOST_NODEIDS = 500
# Their values may be folders of tests without being the tests to run.
_TAKE_A_VALUE = (
    *("-c", "-k", "-m", "-o", "-p", "--rootdir", "--confcutdir", "--cov"),
    *("--ignore", "--ignore-glob", "--deselect"),
)
# They would select by today's cache, and not by the report.
_BY_THE_CACHE = ("--lf", "--last-failed", "--pyargs")


def moved_argument(arg: str, old_root: str | None, root: Path) -> str:
    """An absolute path in another checkout, such as CI's, means the same file in this one."""
    option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
    if old_root and f"{value}/".startswith(f"{old_root}/"):
        return f"{option}{equals}{root}{value[len(old_root) :]}"
    return arg


def without_missing_files(args: Sequence[str], folder: Path) -> list[str] | None:
    """Less the test files that `folder` lacks. None if no path is left, which would run all."""
    kept, has_path = [], False
    for previous, arg in zip(["", *args], args, strict=False):
        name = arg.partition("::")[0]
        may_be_path = arg and not arg.startswith("-") and previous not in _TAKE_A_VALUE
        exists = bool(may_be_path) and os.path.exists(folder / name)
        has_path |= exists
        if exists or not (may_be_path and name.endswith(".py")):
            kept.append(arg)
    return kept if has_path or len(kept) == len(args) else None


def only_failed(
    report: Report,
    args: Sequence[str],
    failed: Sequence[Entry],
    root: Path,
    folder: Path,
    say: Callable[[str], None],
) -> list[str]:
    job = report["job"]
    rootdir = _rootdir(job, failed, root, folder)
    paths = {
        name: Path(os.path.normpath(rootdir / name))
        for name in {entry["nodeid"].partition("::")[0] for entry in report["tests"]}
    }
    targets: dict[str, None] = {}
    missing: dict[str, None] = {}
    for entry in failed:
        name, separator, rest = entry["nodeid"].partition("::")
        if os.path.exists(paths[name]) and paths[name].is_relative_to(root):
            path = relative(paths[name], folder)
            targets[f"{'./' * path.startswith(('-', '@'))}{path}{separator}{rest}"] = None
        else:
            missing[name] = None
    if not targets:
        raise UsageError(
            f"No file of the failed tests is here: {abbreviate(list(missing))!r:.300}."
        )
    if missing:
        say(f"These files no longer exist, and are left out: {abbreviate(list(missing))}.")
    if len(targets) > _MOST_NODEIDS:
        say(f"{count(len(targets), 'test')} failed, so their files run whole.")
        targets = dict.fromkeys(target.partition("::")[0] for target in targets)
    # A file with an error of its own runs whole, which includes its failed tests.
    needed = [
        each for each in targets if "::" not in each or each.partition("::")[0] not in targets
    ]
    homes = {home for path in paths.values() for home in (path, *path.parents)}
    kept = list(_without_targets(args, folder, homes))
    return [
        *([] if rootdir == folder else [f"--rootdir={relative(rootdir, folder)}"]),
        *kept,
        *needed,
    ]


def _rootdir(job: SavedJob, failed: Sequence[Entry], root: Path, folder: Path) -> Path:
    if job.get("rootdir"):
        return Path(os.path.normpath(folder / job["rootdir"]))
    name = failed[0]["nodeid"].partition("::")[0]
    inside = (each for each in (folder, *folder.parents) if each.is_relative_to(root))
    return next((each for each in inside if os.path.exists(each / name)), folder)


def _without_targets(args: Sequence[str], folder: Path, homes: set[Path]) -> Iterator[str]:
    """Only the machines know every option, so a target is told by the tests that it holds."""
    for previous, arg in zip(["", *args], args, strict=False):
        name = arg.partition("::")[0]
        places = [Path(os.path.normpath(folder / name))]
        if "--pyargs" in args:
            tail = "/" + name.replace(".", "/")
            places += [each for each in homes if str(each).removesuffix(".py").endswith(tail)]
        is_target = arg and not arg.startswith("-") and not homes.isdisjoint(places)
        if previous in _TAKE_A_VALUE or not (is_target or arg in _BY_THE_CACHE):
            yield arg
