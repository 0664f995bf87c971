"""One matrix entry's tests and results, and what the user must hear of them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Sequence

from ..protocol.ids import function_of
from ..scheduling.suite import Attempt, Collection, Suite, Test, attempt_of
from ..text import abbreviate, count
from .fleet.machine import Machine
from .model import Action, Notice
from .outputs import Delivered, MoreCollected, Origin, Output, Rechecked, TestDone
from .records import Began, Collected, Listing, Note, Ready, Report, Result
from .sessions import Sessions


def origin_of(machine: Machine) -> Origin:
    return Origin(machine.name, machine.gpu, machine.kind.variant, machine.slot)


def _names(tests: Sequence[Test]) -> str:
    return abbreviate([test.item.nodeid for test in tests], 3)


class Tally:
    def __init__(self, reruns: int, outputs: deque[Output], actions: list[Action]) -> None:
        self.suite = Suite(reruns, self._enter)
        self.sessions = Sessions()
        # What the first machine said, and the first listing of each scope.
        self.ready: Ready | None = None
        self.listings: dict[str | None, Listing] = {}
        self.is_collected = False
        # Why a file was never collected, where that is not the end of the whole run.
        self.uncollected_causes: dict[str, str] = {}
        # The tests that not every collection has, each with the error that it gets if none runs it.
        self.disputed: dict[Test, str] = {}
        # `pytest.exit` has ended the run with code 0 before this test.
        self.cut: Test | None = None
        # What makes the run incomplete, although every test may have a result.
        self.problems: list[str] = []
        self._outputs, self._actions = outputs, actions
        self._said: set[object] = set()

    @property
    def has_collection_errors(self) -> bool:
        opening = [self.ready.listing] if self.ready else []
        return any(listing.errors for listing in (*opening, *self.listings.values()))

    def is_wanted(self, test: Test) -> bool:
        return not self.cut or test.rank < self.cut.rank

    def warn(self, machine: Machine, text: str) -> None:
        self._outputs.append(Delivered(origin_of(machine), Note(text)))

    def _is_news(self, fact: object) -> bool:
        is_news = fact not in self._said
        self._said.add(fact)
        return is_news

    # Collections.

    def note_files(self, machine: Machine, record: Ready) -> None:
        self.ready = first = self.ready or record
        if differing := sorted(set(first.files) ^ set(record.files)):
            names = abbreviate(differing)
            self.warn(machine, f"Either this machine or the first does not find {names}.")

    def note_collection(self, machine: Machine, record: Collected, collection: Collection) -> None:
        """Call this once for each collection that is new."""
        listing = record.listing
        assert listing
        if record.file in self.listings:
            self._compare(machine, listing, self.listings[record.file], collection)
        else:
            self.listings[record.file] = listing
            if self.is_collected:
                self._add(machine, len(listing.items), listing.errors)

    def _add(self, machine: Machine, tests: int, errors: Sequence[Report]) -> None:
        errors = [error for error in errors if self._is_news(error.nodeid)]
        if errors:
            self.sessions.failed(None, fatal=True)
        self._outputs.append(MoreCollected(origin_of(machine), tests, tuple(errors)))

    def _compare(
        self, machine: Machine, listing: Listing, first: Listing, collection: Collection
    ) -> None:
        added, missing = collection.added, collection.missing
        known = {report.nodeid for report in first.reports if report.outcome == "failed"}
        new = [report for report in listing.reports if report not in first.reports]
        # An error that hides known tests is told by those, if no other process can run them.
        hidden = {test.file for test in missing}
        errors = [e for e in listing.errors if e.nodeid not in known and e.nodeid not in hidden]
        self._add(machine, len(added), errors)

        trouble = "".join(f"\n{r.traceback or r.message or (r.skip and r.skip[2])}" for r in new)
        lost = f"a later collection, on {machine.name}, did not have this test{trouble}"
        self.disputed.update(dict.fromkeys(missing, lost))
        self.disputed.update(dict.fromkeys(added, f"only {machine.name} has collected this test"))
        for tests, how in ((added, "more"), (missing, "fewer")):
            if tests:
                text = (
                    f"A collection here has {count(len(tests), 'test')} {how} than an earlier one"
                )
                self.warn(machine, f"{text}: {_names(tests)}.")
        functions = dict.fromkeys(function_of(test.item.nodeid) for test in collection.renamed)
        if changing := [name for name in functions if self._is_news(("ids", name))]:
            text = f"The ids of {abbreviate(changing, 3)} differ on {machine.name}."
            advice = "One process runs those cases, under the ids that they have there."
            self._actions.append(Notice(f"{text} {advice}", warning=True))

    # Results.

    def attempt(self, machine: Machine, result: Result, collection: Collection) -> Attempt:
        """The caller has checked that the collection has this result's test."""
        test, item = collection.tests[result.index], collection.items[result.index]
        phases = ((r.when, r.outcome, r.subtest is not None) for r in result.reports)
        attempt = attempt_of(phases, result.cold, result.crowded, result.fatal)
        # The result of a crash comes when its process has already sent all that it will.
        if result.cold and not result.fatal:
            self._outputs.append(Delivered(origin_of(machine), Began(result.worker)))
        if attempt.failures:
            self.sessions.failed((machine, result.worker), result.fatal)
        if not test.done:
            machine.test_seconds += sum(r.seconds for r in result.reports if r.subtest is None)
        elif attempt.failures and test.is_chained() and not test.failed:
            self.problems.append(
                f"{item.nodeid} had to run again for the tests that depend on it, and then failed."
            )
        return attempt._replace(data=(TestDone(item, result, origin_of(machine)), machine))

    def _enter(self, test: Test, attempt: Attempt, earlier: Sequence[Attempt]) -> None:
        done, machine = attempt.data
        if earlier:
            done = dataclasses.replace(done, earlier=tuple(each.data[0] for each in earlier))
        machine.tests_done += 1
        self._outputs.append(done)

    def rechecked(self, output: Rechecked) -> None:
        self._outputs.append(output)

    def cut_before(self, test: Test) -> None:
        self.suite.arrange()
        self.cut = test if self.is_wanted(test) else self.cut
