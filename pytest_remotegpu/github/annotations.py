"""Marks the failing lines, within the runner's ten annotations of each kind."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..results.entries import FAILING, Entry, Report, label, message_of
from ..text import abbreviate, count
from .commands import command
from .findings import failures_of, problems_of

# The tenth is the runner's own, for the exit code.
_MOST = 9
_MOST_PROBLEMS = 3


def _repository(rootdir: Path) -> Path:
    tops = (folder for folder in (rootdir, *rootdir.parents) if (folder / ".git").exists())
    return next(tops, Path(os.environ.get("GITHUB_WORKSPACE") or rootdir).resolve())


def _place(test: Entry, rootdir: Path, top: Path) -> tuple[str, int]:
    """The file as the repository names it, and the line; empty and 0 where unknown."""
    name, line = test.get("location") or (test["nodeid"].partition("::")[0], 0)
    path = Path(os.path.normpath(rootdir / name))
    inside = top in path.parents
    return (path.relative_to(top).as_posix(), line or 0) if inside else ("", 0)


def _marks(level: str, prefix: str, tests: Sequence[Entry], rootdir: Path) -> list[str]:
    """Tests that fail on one line share an annotation, or one function's cases would use all."""
    top = _repository(rootdir)
    by_place: defaultdict[tuple[str, int], list[Entry]] = defaultdict(list)
    for test in tests:
        by_place[_place(test, rootdir, top)].append(test)
    marks = []
    for (file, line), (first, *others) in list(by_place.items())[: _MOST + 1]:
        text = message_of(first)
        if others:
            text += f"\n\nAlso here: {abbreviate([label(test) for test in others])}"
        marks.append(command(level, text, file=file, line=line, title=prefix + label(first)))
    return marks


def annotate(report: Report, rootdir: Path) -> Iterator[str]:
    rootdir, failures = rootdir.resolve(), failures_of(report)
    new = [test for test in failures if not test.get("known")]
    known = [test for test in failures if test.get("known")]
    flaky = [
        {**test, "message": test["flaky"][0].get("message")}
        for test in report["tests"]
        if test.get("flaky") and test["outcome"] not in FAILING
    ]
    problems = problems_of(report)
    errors = [command("error", text, title="GPU tests") for text in problems[:_MOST_PROBLEMS]]
    errors += _marks("error", "", new, rootdir)
    warnings = _marks("warning", "Flaky: ", flaky, rootdir)
    warnings += _marks("warning", "Known failure: ", known, rootdir)
    yield from errors[:_MOST]
    yield from warnings[:_MOST]
    if max(len(errors), len(warnings)) > _MOST:
        failed = count(len(failures) + len(flaky), "test")
        yield command("notice", f"{failed} failed, too many to mark. See the job summary.")
