"""Confirms both ends, narrows the range for each failing test, and says what was found."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from ..errors import ProviderError, UsageError
from ..providers.base import Provider
from ..results.model import FAILING, Bisection, Commit, Finding, message_of
from ..text import count, dollars, format_duration
from .checkout import Checkout
from .history import History, Mark
from .steps import CannotGoOn, Spent, Step, Steps

_ABSENT = "absent"
_PASSING = ("passed", "xpassed")
_MOST_LISTED = 20


class Tester(Protocol):
    def __call__(self, commit: str, why: str) -> Step:
        """`why` is for the user. Raises `CannotGoOn`."""


def _outcome(step: Step, test: str) -> str | None:
    """None if the step does not tell."""
    if test in step.tests:
        return step.tests[test]["outcome"]
    return None if step.trouble else _ABSENT


class Search:
    """Every step runs all the tests, so those that broke together need no steps of their own."""

    def __init__(self, history: History, tester: Tester, describe: Callable[[str], Commit]) -> None:
        self._history, self._tester, self._describe = history, tester, describe
        self._steps: dict[str, Step] = {}
        # The second opinions of `_confirm`.
        self._repeats: dict[str, Step] = {}
        self._latest_host = ""
        # Why nothing more can be tested.
        self.stop = ""

    def _test(self, commit: str, why: str, results: dict[str, Step]) -> Step:
        if commit not in results:
            if self.stop:
                raise CannotGoOn(self.stop)
            try:
                results[commit] = self._tester(commit, why)
            except (CannotGoOn, ProviderError) as error:
                self.stop = str(error)
                raise
            self._latest_host = results[commit].host or self._latest_host
        return results[commit]

    def _mark(self, step: Step, test: str) -> Mark:
        outcome = _outcome(step, test)
        if outcome in FAILING:
            return Mark.BAD
        # Being skipped or absent hides a break, unless the test has never passed.
        has_passed = _outcome(self._steps[self._history.good], test) in _PASSING
        is_good = outcome in _PASSING or (outcome and not has_passed)
        return Mark.GOOD if is_good else Mark.SKIPPED

    def _marks(self, test: str) -> dict[str, Mark]:
        return {commit: self._mark(step, test) for commit, step in self._steps.items()}

    def run(self, only: Collection[str] | None = None) -> list[Finding]:
        """For the tests that fail at the bad end; or for those of them that are in `only`."""
        history, tests = self._history, list(only or ())
        try:
            bad = self._test(history.bad, "the bad end", self._steps)
            if bad.was_refused:
                raise UsageError(f"At {history.bad[:7]}, the bad end: {bad.trouble}")
            failing = [each for each in bad.failures if only is None or each in only]
            if not failing:
                return [self._unconfirmed_bad_end(bad, tests)]
            others, tests = [each for each in tests if each not in failing], failing
            self._test(history.good, "the good end", self._steps)
        except CannotGoOn:
            return [self._finding(tests, history.commits, self.stop)]
        findings = [self._unconfirmed_bad_end(bad, others)] if others else []
        while tests:
            found = self._search(tests)
            findings.append(found)
            covered = {each["nodeid"] for each in found["tests"]}
            tests = [each for each in tests if each not in covered]
        return findings

    def _unconfirmed_bad_end(self, step: Step, tests: list[str]) -> Finding:
        commit = self._history.bad
        if step.trouble:
            problem = f"the bad end, {commit[:7]}, cannot be tested: {step.trouble}"
            return {**self._finding(tests, self._history.commits, problem), "details": step.details}
        if not (step.tests or tests):
            raise UsageError(f"These arguments select no test at {commit[:7]}, the bad end.")
        return self._finding(
            tests,
            [],
            f"nothing fails at {commit[:7]}, the bad end. The failure may be flaky, or need "
            "another GPU, host or tests that run before it",
        )

    def _search(self, tests: list[str]) -> Finding:
        """For the first of these tests, and those that fare alike."""
        test, history = tests[0], self._history
        good, at_good = history.good[:7], self._steps[history.good]
        suspects, problem = history.commits, ""
        if (mark := self._mark(at_good, test)) is Mark.BAD:
            suspects, problem = (
                [],
                (
                    f"it fails at {good}, the good end, too. The cause is older, or in a "
                    "dependency, a setting or the host"
                ),
            )
        elif mark is Mark.SKIPPED:
            problem = f"the good end, {good}, cannot be tested: {at_good.trouble}"
        else:
            suspects, problem = self._narrow(test)
        marks = self._marks(test)
        alike = [each for each in tests if self._fares_alike(each, marks, suspects)]
        found = self._finding(alike, suspects, problem)
        if mark is Mark.SKIPPED:
            found["details"] = at_good.details
        elif not problem:
            failure = self._steps[suspects[0]].tests[test]
            parents = (self._steps[each] for each in history.parents[suspects[0]])
            found["before"] = next(
                filter(None, (_outcome(each, test) for each in parents)), _ABSENT
            )
            found["message"], found["details"] = message_of(failure), failure.get("details", "")
        return found

    def _fares_alike(self, test: str, marks: Mapping[str, Mark], suspects: list[str]) -> bool:
        """Whether its own search would end in the same way, and need no further step."""
        own, history = self._marks(test), self._history
        if own[history.good] is not Mark.GOOD or marks[history.good] is not Mark.GOOD:
            return own[history.good] is marks[history.good]
        return own == marks or history.suspects(own) == suspects

    def _narrow(self, test: str) -> tuple[list[str], str]:
        """The commits that are left, and why there is no verdict if there is none."""
        history = self._history
        try:
            while commit := history.next_to_test(marks := self._marks(test)):
                self._test(commit, f"{len(history.suspects(marks))} left", self._steps)
            suspects = history.suspects(marks)
            if len(suspects) > 1:
                return suspects, "the commits before the first that fails cannot be tested"
            if doubt := self._confirm(suspects[0], test):
                return history.commits, doubt
            return suspects, ""
        except (CannotGoOn, ProviderError):
            return history.suspects(self._marks(test)), self.stop

    def _confirm(self, culprit: str, test: str) -> str:
        """A verdict rests on a commit and its parents. Returns a doubt about them, or nothing.

        If their results come from several hosts, the difference may be the hosts'.
        """
        parents = self._history.parents[culprit]
        for parent in parents:
            if self._mark(self._test(parent, "a parent", self._steps), test) is Mark.BAD:
                return (
                    f"it fails at {parent[:7]} although a later commit passes. It may be flaky: "
                    "raise `reruns`"
                )
        steps = {each: self._steps[each] for each in (culprit, *parents) if self._steps[each].host}
        if len({step.host for step in steps.values()}) < 2:
            return ""
        for commit in [each for each, step in steps.items() if step.host != self._latest_host]:
            again = self._test(commit, "again, on this host", self._repeats)
            if self._mark(again, test) is not self._mark(steps[commit], test):
                return f"{commit[:7]} gave different results on two hosts"
        return ""

    def _finding(self, tests: list[str], suspects: list[str], problem: str) -> Finding:
        """Of a long range, the two ends are listed."""
        half = _MOST_LISTED // 2
        listed = suspects if len(suspects) <= _MOST_LISTED else suspects[:half] + suspects[-half:]
        return {
            "tests": [{"nodeid": each} for each in tests],
            "commits": list(map(self._describe, listed)),
            "suspects": len(suspects),
            "problem": problem,
        }


def _in_brief(step: Step) -> str:
    if step.trouble:
        return step.trouble
    if not step.tests:
        return "it has none of the tests"
    failed = len(step.failures)
    return f"{failed} of {count(len(step.tests), 'test')} failed" if failed else "no test failed"


def bisect(
    checkout: Checkout,
    history: History,
    provider: Provider,
    args: list[str],
    say: Callable[[str], None],
    only: Collection[str] | None = None,
    spent: Spent = Spent(),  # noqa: B008
) -> Bisection:
    """`args` are pytest's, without our options, for the current folder."""
    began, settings = time.monotonic(), provider.settings
    steps = Steps(checkout, provider, args, spent)

    def tester(commit: str, why: str) -> Step:
        say(f"Testing {commit[:7]} ({why}): {checkout.describe(commit)['subject']}")
        step = steps.test(commit)
        for line in (*steps.notes, _in_brief(step)):
            say(f"  {line}")
        return step

    with contextlib.ExitStack() as stack:
        alerts: list[str] = []
        stack.callback(lambda: alerts.append(steps.close()))
        money = f"{dollars(max(0, steps.purse.left))} and " if provider.traits.billed else ""
        say(
            f"Bisecting {count(len(history.commits), 'commit')} on {provider.name} in about "
            f"{(len(history.commits) - 1).bit_length() + 2} steps, within {money}"
            f"{format_duration(settings.timeout - spent.seconds)}."
        )
        if provider.traits.fresh and not steps.keeps:
            say("No machine can be kept on this provider or link, so each step rents its own.")
        findings = Search(history, tester, checkout.describe).run(only)
    return {
        "good": history.good,
        "bad": history.bad,
        "findings": findings,
        "steps": steps.count,
        "machines": len(steps.purse.instances) if provider.traits.billed else 0,
        "cost_usd": round(steps.purse.spent(time.monotonic()), 6),
        "priced": provider.traits.priced,
        "duration_s": round(time.monotonic() - began, 3),
        "interrupted": bool(steps.signals.received),
        "problems": list(filter(None, alerts)),
    }
