"""The job summary, annotations and log groups of a run."""

from __future__ import annotations

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..results.model import FAILING, Entry, Report, label, message_of
from ..results.summary import failures_of
from ..text import abbreviate, count, make_safe
from .commands import add_summary, command, room_in_summary
from .event import read_event
from .summary import problems_of, summary

_LONGEST_LOG = 200_000
# The runner shows 10 annotations of each kind for all the action's steps together. The errors must
# leave room for this step's exit code, the sweep's warning about billing and the sweep's exit code.
_MOST = 7
_MOST_PROBLEMS = 3


class GitHubOutput:
    """Writes a run's workflow commands.

    The runner's command processing is switched off from construction until `finish`, except for the
    commands written here, so that a test's output cannot forge one.
    """

    def __init__(self, write_line: Callable[[str], None]) -> None:
        """`write_line` must write the line unchanged, without escaping workflow commands."""
        self._write_line = write_line
        self._token = ""
        self._stop_commands()

    def _stop_commands(self) -> None:
        self._token = secrets.token_hex(16)
        self._write_line(command("stop-commands", self._token))

    def _resume_commands(self) -> None:
        if self._token:
            self._write_line(command(self._token))
            self._token = ""

    def _write_command(self, line: str) -> None:
        self._resume_commands()
        self._write_line(line)
        self._stop_commands()

    def setup_log(self, machine: str, step: str, text: str) -> None:
        """Show what a machine printed in one step of its setup, as a collapsed group."""
        if not text.strip():
            return
        cut = "(Its beginning is left out.)\n" if len(text) > _LONGEST_LOG else ""
        self._write_command(command("group", f"{machine}: {step}"))
        self._write_line(cut + make_safe(text[-_LONGEST_LOG:]).rstrip())
        self._write_command(command("endgroup"))

    def finish(self, report: Report, rootdir: Path) -> None:
        """Write the annotations and the job summary of a run that has ended or was refused."""
        self._resume_commands()
        for line in annotate(report, rootdir):
            self._write_line(line)
        try:
            add_summary(summary(report, read_event(), room_in_summary()))
        except OSError as error:
            self._write_line(command("warning", f"The job summary was not written: {error}"))


def _repository(rootdir: Path) -> Path:
    tops = (folder for folder in (rootdir, *rootdir.parents) if (folder / ".git").exists())
    return next(tops, Path(os.environ.get("GITHUB_WORKSPACE") or rootdir).resolve())


def _place(test: Entry, rootdir: Path, top: Path) -> tuple[str, int]:
    """The file as the repository names it, and the line; empty and 0 where unknown."""
    name, line = test.get("location") or (test["nodeid"].partition("::")[0], 0)
    path = Path(os.path.normpath(rootdir / name))
    inside = top in path.parents
    return (path.relative_to(top).as_posix(), line or 0) if inside else ("", 0)


def _annotations(level: str, prefix: str, tests: Sequence[Entry], rootdir: Path) -> list[str]:
    """One annotation for each line that failed, so that one parametrized test cannot use all."""
    top = _repository(rootdir)
    by_place: defaultdict[tuple[str, int], list[Entry]] = defaultdict(list)
    for test in tests:
        by_place[_place(test, rootdir, top)].append(test)
    found = []
    for (file, line), (first, *others) in list(by_place.items())[: _MOST + 1]:
        text = message_of(first)
        if others:
            text += f"\n\nAlso here: {abbreviate([label(test) for test in others])}"
        found.append(command(level, text, file=file, line=line, title=prefix + label(first)))
    return found


def annotate(report: Report, rootdir: Path) -> Iterator[str]:
    rootdir, failures = rootdir.resolve(), failures_of(report)
    new = [test for test in failures if not test.get("known")]
    known = [test for test in failures if test.get("known")]
    flaky: list[Entry] = [
        {**test, "message": test["flaky"][0].get("message", "")}
        for test in report["tests"]
        if test.get("flaky") and test["outcome"] not in FAILING
    ]
    problems = problems_of(report)
    errors = [command("error", text, title="GPU tests") for text in problems[:_MOST_PROBLEMS]]
    errors += _annotations("error", "", new, rootdir)
    warnings = _annotations("warning", "Flaky: ", flaky, rootdir)
    warnings += _annotations("warning", "Known failure: ", known, rootdir)
    yield from errors[:_MOST]
    yield from warnings[:_MOST]
    if max(len(errors), len(warnings)) > _MOST:
        failed = count(len(failures) + len(flaky), "test")
        yield command("notice", f"{failed} failed, too many to mark. See the job summary.")
