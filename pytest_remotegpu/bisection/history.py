"""The commits between a good and a bad one, and which of them to test next."""

from __future__ import annotations

import bisect
import enum
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import UsageError
from ..project.git import git

_MOST_COMMITS = 20_000


class Mark(enum.Enum):
    GOOD = enum.auto()
    BAD = enum.auto()
    # The commit was tried, and says nothing about the test.
    SKIPPED = enum.auto()


class ShallowHistory(UsageError):
    """The repository lacks some of the commits."""


class History:
    def __init__(self, good: str, parents: Mapping[str, Sequence[str]]) -> None:
        """`parents` has each commit of the range after its own parents, and so the bad end last."""
        self.good, self.parents = good, parents
        self.commits = list(parents)
        self.bad = self.commits[-1]
        # Sets of commits are integers, with a bit for each. These have a commit and its ancestors.
        self._reach: dict[str, int] = {}
        for index, commit in enumerate(self.commits):
            reach = 1 << index
            for parent in parents[commit]:
                reach |= self._reach.get(parent, 0)
            self._reach[commit] = reach

    def _suspects(self, marks: Mapping[str, Mark]) -> int:
        cleared = 0
        for commit, mark in marks.items():
            cleared |= self._reach.get(commit, 0) if mark is Mark.GOOD else 0
        # A bad commit before a good one is an older break, which was mended.
        bad = (self._reach.get(each, 0) for each, mark in marks.items() if mark is Mark.BAD)
        ranges = (reach & ~cleared for reach in (self._reach[self.bad], *bad))
        return min(filter(None, ranges), key=int.bit_count)

    def suspects(self, marks: Mapping[str, Mark]) -> list[str]:
        """The commits that may have broken the test, oldest first. The last one is bad."""
        suspects = self._suspects(marks)
        return [commit for index, commit in enumerate(self.commits) if suspects >> index & 1]

    def next_to_test(self, marks: Mapping[str, Mark]) -> str | None:
        """The suspect that is furthest from those already tried; None if all have been.

        Without skipped commits that halves the range. With them it keeps away from their
        neighbours, which are likely to be broken in the same way.
        """
        suspects = self._suspects(marks)
        ranks = {each: (self._reach[each] & suspects).bit_count() for each in self.suspects(marks)}
        tried = sorted({0, len(ranks), *(rank for each, rank in ranks.items() if each in marks)})

        def distance(commit: str) -> int:
            above = bisect.bisect_left(tried, ranks[commit])
            return min(tried[above] - ranks[commit], ranks[commit] - tried[above - 1])

        return max((each for each in ranks if each not in marks), key=distance, default=None)


def read_history(repository: Path, good: str, bad: str) -> History:
    """Both are commit ids. If `good` is on another branch, the good end is where the two parted."""
    shallow = repository / (git(repository, "rev-parse", "--git-path", "shallow") or "")
    cut_off = set(shallow.read_text().split()) if shallow.is_file() else set()
    base = git(repository, "merge-base", good, bad)
    if base == bad:
        raise UsageError(
            f"The good commit, {good[:7]}, must come before the bad one, {bad[:7]}, and does not."
        )
    listing = base and git(
        repository, "rev-list", "--topo-order", "--reverse", "--parents", bad, f"^{base}"
    )
    parents = {commit: rest for commit, *rest in map(str.split, (listing or "").splitlines())}
    if cut_off and not (parents and cut_off.isdisjoint(parents)):
        raise ShallowHistory(
            f"This shallow clone lacks commits between {good[:7]} and {bad[:7]}. "
            "Run `git fetch --unshallow`."
        )
    if not (base and parents):
        raise UsageError(f"The commits {good[:7]} and {bad[:7]} have no history in common.")
    if len(parents) > _MOST_COMMITS:
        raise UsageError(
            f"There are {len(parents):,} commits after {base[:7]}, and at most {_MOST_COMMITS:,} "
            "can be bisected. Name a later good commit."
        )
    return History(base, parents)
