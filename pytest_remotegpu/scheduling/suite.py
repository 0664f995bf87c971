"""The tests of a run: which exist, and the one final result of each."""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..protocol.ids import file_of, function_of
from ..protocol.items import DEPENDENCY, ORDER, Item

T = TypeVar("T")

# A test that only a later collection has is ranked this far after the test before it.
_RANK_STEP = 1e-7


class Unexpected(Exception):
    """A worker has reported something that does not follow from its commands."""


class Attempt(NamedTuple):
    """One run of a test."""

    # Failed reports, counted as `--maxfail` counts them.
    failures: int = 0
    skipped: bool = False
    # It ran out of GPU memory while other workers shared the GPU.
    crowded: bool = False
    # It killed its process.
    fatal: bool = False
    # Its teardown failed after other tests had run, which may be the cause.
    shared_teardown: bool = False
    # Whatever the caller wants back with the final result.
    data: Any = None


def attempt_of(
    phases: Iterable[tuple[str, str, bool]], cold: bool, crowded: bool, fatal: bool
) -> Attempt:
    """`phases` has each report's `when` and outcome, and whether it is a subtest's."""
    failures, skipped, teardown = 0, False, False
    for when, outcome, is_subtest in phases:
        failures += outcome == "failed"
        skipped |= outcome == "skipped" and not is_subtest
        teardown |= (when, outcome) == ("teardown", "failed")
    return Attempt(failures, skipped, crowded, fatal, teardown and not (cold or crowded))


class Test:
    def __init__(self, item: Item, scope: str | None, file: str, rank: float) -> None:
        # As it was first collected, with the ties and the needs of its whole group.
        self.item = item
        # What a process collects to find it: a file, or None for the whole suite.
        self.scope = scope
        self.file = file
        # Its place in pytest's order.
        self.rank = rank
        # The tests that are tied to it, itself among them, in order. Empty if there are none.
        self.group: Sequence[Test] = ()
        # Its seconds in an earlier run, or 0; and a guess at them, which serves only to balance.
        self.recorded = self.weight = 0.0
        # Whether the reference collection has it.
        self.in_reference = False
        self.done = self.failed = self.fatal = False
        # The failures after which it is to run again.
        self.attempts: tuple[Attempt, ...] = ()
        # Why it will have no result, where that is not the end of the whole run.
        self.cause = ""

    def is_chained(self, kinds: tuple[str, ...] = (DEPENDENCY, ORDER)) -> bool:
        return any(tie.startswith(kinds) for tie in self.item.ties)


class Collection:
    """What one process has collected. Its `items` and `tests` go by that process's indices."""

    def __init__(self, digest: str, items: Sequence[Item], tests: list[Test]) -> None:
        self.digest = digest
        self.items = items
        self.tests = tests
        self.index = {test: index for index, test in enumerate(tests)}
        # The tests that no collection had before.
        self.added: list[Test] = []
        # Against the same machine's previous collection, or else the reference.
        self.missing: list[Test] = []
        self.renamed: list[Test] = []


def connect(values: Iterable[T], keys: Callable[[T], Iterable[Hashable]]) -> list[list[T]]:
    """Group the values that share a key, directly or through others. Their order is kept."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    keyed = [(value, list(keys(value))) for value in values]
    for _, own in keyed:
        for key in own[1:]:
            parents[root(key)] = root(own[0])
    groups = defaultdict(list)
    for value, own in keyed:
        groups[root(own[0])].append(value)
    return list(groups.values())


def _pair(
    old: dict[Test, str], items: Sequence[Item], found: list[Test | None], key: Callable[[str], str]
) -> list[Test]:
    """Fill the gaps in `found` with those of `old` whose ids have the same key, and return them."""
    taken = set(found)
    sides: defaultdict[str, tuple[list[Test], list[int]]] = defaultdict(lambda: ([], []))
    for test, nodeid in old.items():
        if test not in taken:
            sides[key(nodeid)][0].append(test)
    for index, item in enumerate(items):
        if not found[index]:
            sides[key(item.nodeid)][1].append(index)
    paired = []
    for name, (tests, gaps) in sides.items():
        if len(tests) == len(gaps):
            paired += tests
            for test, index in zip(tests, gaps):
                found[index] = test
                test.item = test.item._replace(ties=tuple({*test.item.ties, "id " + name}))
    return paired


class Suite:
    def __init__(
        self,
        reruns: int,
        on_result: Callable[[Test, Attempt, Sequence[Attempt]], None],
    ) -> None:
        """`on_result` gets each final result, with the failed attempts before it."""
        self.reruns = reruns
        self.on_result = on_result
        # The first collection of each scope, in pytest's order. None until it has arrived.
        self.references: dict[str | None, Collection | None] = {}
        self.by_scope: defaultdict[str | None, list[Test]] = defaultdict(list)
        self.size = self.finished = self.failures = 0
        self._is_arranged = True

    @property
    def tests(self) -> list[Test]:
        return [test for scope in self.references for test in self.by_scope[scope]]

    def expect(self, scopes: Iterable[str | None]) -> None:
        for scope in scopes:
            self.references.setdefault(scope, None)

    def take_in(
        self,
        scope: str | None,
        digest: str,
        items: Sequence[Item] | None,
        latest: dict[str | None, Collection],
    ) -> tuple[Collection, bool]:
        """The collection with this digest, and whether it is new.

        `latest` has the same machine's last collection of each scope, and is kept up to date.
        """
        for known in (latest.get(scope), self.references[scope]):
            if known and known.digest == digest:
                if items is not None or scope not in latest:
                    latest[scope] = known
                return known, False
        if items is None:
            raise Unexpected("a collection without its tests")
        latest[scope] = self._reconcile(scope, digest, items, latest.get(scope))
        return latest[scope], True

    def _reconcile(
        self, scope: str | None, digest: str, items: Sequence[Item], previous: Collection | None
    ) -> Collection:
        """Find each item among the known tests, or else make it a new test.

        Equal ids match first, by occurrence. The other cases of a function (random parameters,
        addresses) match in order if both collections have as many of them. They are then tied, so
        that one process runs them all.
        """
        base = previous or self.references[scope]
        known = self.by_scope[scope]
        names = {test: test.item.nodeid for test in known}
        if base:
            names.update(zip(base.tests, (item.nodeid for item in base.items)))
        by_name: defaultdict[str, deque[Test]] = defaultdict(deque)
        for test, name in names.items():
            by_name[name].append(test)
        found = [by_name[i.nodeid].popleft() if by_name.get(i.nodeid) else None for i in items]
        renamed = []
        if base:
            old = {test: names[test] for test in base.tests}
            renamed += _pair(old, items, found, function_of)
            # On one machine, even a function whose name changes is the same function.
            renamed += _pair(old, items, found, file_of) if previous else []

        tests, added, rank = [], [], -1.0
        for item, match in zip(items, found):
            if not match:
                file = sys.intern(scope or file_of(item.nodeid))
                match = Test(item, scope, file, rank + (_RANK_STEP if base else 1))
                match.in_reference = not base
                added.append(match)
            tests.append(match)
            rank = match.rank
        known += added
        self.size += len(added)
        self._is_arranged = False
        collection = Collection(digest, items, tests)
        collection.added, collection.renamed = added, renamed
        if base:
            collection.missing = [test for test in base.tests if test not in collection.index]
        else:
            self.references[scope] = collection
        return collection

    def arrange(self) -> None:
        """Rank the tests and form their groups, if any have changed."""
        if self._is_arranged:
            return
        self._is_arranged = True
        for tests in self.by_scope.values():
            tests.sort(key=lambda test: test.rank)
        tests = self.tests
        for rank, test in enumerate(tests):
            test.rank = rank
        for group in connect((test for test in tests if test.item.ties), lambda t: t.item.ties):
            needs = group[0].item.needs
            for test in group:
                needs = needs.joined(test.item.needs)
            for test in group:
                test.group, test.item = group, test.item._replace(needs=needs)

    def finish(self, test: Test, attempt: Attempt, final: bool = False) -> bool:
        """Enter a result, unless the test has one already. Returns False if it is to run again."""
        test.fatal |= attempt.fatal
        if test.done:
            return True
        if attempt.failures and not final and self._may_run_again(test, attempt):
            test.attempts += (attempt,)
            return False
        # A rerun replaces an earlier failure only if it passes; a skip does not.
        if attempt.skipped and not attempt.failures and any(not a.crowded for a in test.attempts):
            while test.attempts[-1].crowded:
                test.attempts = test.attempts[:-1]
            self.settle([test])
        else:
            self._enter(test, attempt)
        return True

    def _may_run_again(self, test: Test, attempt: Attempt) -> bool:
        self.arrange()
        # A rerun would leave out the tests that broke the fixture. And the tests that depend on
        # this one have been skipped by then, which a pass would hide.
        later = (each for each in test.group if each.rank >= test.rank)
        dependents = [each for each in later if each.is_chained((DEPENDENCY,))]
        if attempt.shared_teardown or test in dependents[:-1]:
            return False
        # Running out of memory on a shared GPU does not count as an attempt, once.
        crowded = any(each.crowded for each in (*test.attempts, attempt))
        return len(test.attempts) - crowded < self.reruns

    def _enter(self, test: Test, attempt: Attempt) -> None:
        earlier, test.attempts, test.done = test.attempts, (), True
        test.failed = bool(attempt.failures)
        self.finished += 1
        self.failures += attempt.failures
        self.on_result(test, attempt, earlier)

    def settle(self, tests: Iterable[Test]) -> None:
        """No further attempt will come, so the latest failure of each of these stands."""
        for test in tests:
            if test.attempts:
                last, test.attempts = test.attempts[-1], test.attempts[:-1]
                self._enter(test, last)
