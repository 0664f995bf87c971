"""The scheduler: one queue in pytest's order, from which workers take, and steal when it is dry.

Its owner reports what each worker says, and then calls `step`, which sends the commands.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..protocol.commands import Collect, Run, Steal, WorkerCommand
from ..protocol.events import Status
from ..protocol.ids import to_ranges
from ..protocol.items import Item
from ..protocol.requirements import NO_REQUIREMENTS
from .stealing import choose_victim, divide, estimator, victims_for
from .suite import Attempt, Collection, Suite, Test, Unexpected
from .units import LONG_S, Queue, Unit, bundles, split, untangle
from .workers import Host, Pace, Process, Worker

# A worker with quick tests is kept supplied for this long, to cover the delay of the link.
_SUPPLY_S = 0.25
_LONGEST_HOLD_S = 1.25 * LONG_S
# Priorities above any weight.
_FAILED_FIRST, _RETURNED, _RERUN = 1e9, 2e9, 4e9


class Scheduler:
    def __init__(
        self,
        suite: Suite,
        send: Callable[[Worker, WorkerCommand], None],
        durations: Mapping[str, float],
        file_weights: Mapping[str, float],
    ) -> None:
        self.suite = suite
        self.send = send
        self.durations = durations
        self.file_weights = file_weights
        self.hosts: list[Host] = []
        self.queue = Queue()
        # How many workers there will be, counting those of machines that are still starting.
        self.expected = 1
        # Which tests to run. None until the suite is collected.
        self.wanted: Callable[[Test], bool] | None = None
        # With `isolate=file`: the files that no worker has been told to collect.
        self.uncollected: dict[str, None] = {}
        # How long the last process took to collect.
        self.restart_s = 0.0

    @property
    def workers(self) -> list[Worker]:
        return [worker for host in self.hosts for worker in host.workers]

    def add_host(self, host: Host, files: Sequence[str] | None, now: float) -> None:
        """`files` are those to collect one by one, or None for the whole suite."""
        self.hosts.append(host)
        self.expected = max(self.expected, len(self.workers))
        self.uncollected.update((f, None) for f in files or () if f not in self.suite.references)
        self.suite.expect([None] if files is None else files)
        for worker in host.workers if files is None else ():
            self._start(worker, None, 0, now)

    def remove_host(self, host: Host) -> None:
        self.hosts.remove(host)
        for worker in host.workers:
            if worker.process:
                scope = worker.process.scope
                if scope and not self.suite.references[scope]:
                    self.uncollected = {scope: None, **self.uncollected}
                self.ended(worker, [])
            self.put_back(worker.later)

    def begin(self, wanted: Callable[[Test], bool]) -> None:
        self.wanted = wanted
        self.suite.arrange()
        self._enqueue(with_chains(self.suite.tests))

    # Filling the queue.

    def _enqueue(self, tests: Iterable[Test], priority: float = 0.0) -> None:
        tests = [test for test in tests if self.wanted and self.wanted(test)]
        sizes = Counter(test.file for test in tests)
        for test in tests:
            test.recorded = self.durations.get(test.item.nodeid, 0.0)
            guess = self.file_weights.get(test.file, sizes[test.file]) / sizes[test.file]
            test.weight = test.weight or (test.recorded or guess) + 0.001
        share = (self._recorded_left() + sum(test.recorded for test in tests)) / self.expected
        units = []
        for bundle in bundles(tests):
            parts = [Unit(bundle)]
            weight = parts[0].weight
            failed = [test for test in bundle if test.item.failed_before]
            if failed and len(failed) < len(bundle) and not any(t.group for t in bundle):
                parts = [Unit(failed), Unit([t for t in bundle if not t.item.failed_before])]
            elif self.durations and self.expected > 1 and parts[0].recorded > share:
                rest, parts = split(bundle, lambda test: test.recorded, LONG_S, self.expected)
                parts += [Unit(rest)] if rest else []
            # Where each file has a process anyway, the longest go first.
            for unit in parts if bundle[0].scope else ():
                unit.priority = priority + weight * (self.expected > 1)
                unit.priority += _FAILED_FIRST * any(t.item.failed_before for t in unit.tests)
            units += parts
        self._put(units)

    def _put(self, units: list[Unit]) -> None:
        plain = [u for u in units if u.needs == NO_REQUIREMENTS and u.tests[0].scope is None]
        if self.expected > 1 and len(plain) > self.expected:
            units = [*set(units).difference(plain), *untangle(plain, self.expected)]
        self.queue.put(units)

    def _requeue(self, new: list[Test]) -> None:
        """Cut the queue into units again, because the tests or their ties have changed."""
        waiting = [unit for unit in self.queue.waiting(lambda _: True) if not unit.failed_on]
        for unit in waiting:
            self.queue.remove(unit)
        self._enqueue([*new, *(test for unit in waiting for test in unit.tests)])

    def put_back(self, tests: Sequence[Test]) -> None:
        """Queue tests whose process is gone, behind the finished tests that they depend on."""
        self._enqueue(with_chains(test for test in tests if not test.attempts), _RETURNED)
        for test in tests:
            if test.attempts:
                self._rerun(test, "a lost machine")

    def _rerun(self, test: Test, failed_on: object) -> None:
        unit = Unit(with_chains([test]))
        if any(attempt.crowded for attempt in test.attempts):
            unit.needs = unit.needs._replace(exclusive=True)
        unit.failed_on, unit.priority = failed_on, _RERUN
        self.queue.put([unit])

    def _recorded_left(self) -> float:
        return self.queue.recorded + sum(w.process.recorded for w in self.workers if w.process)

    # What workers report.

    def collected(
        self,
        worker: Worker,
        scope: str | None,
        digest: str,
        items: Sequence[Item] | None,
        now: float,
    ) -> tuple[Collection, bool]:
        """Returns the collection, and whether it is a new one."""
        process = worker.process
        if not process or process.collection or process.scope != scope:
            raise Unexpected("a collection that it was not asked for")
        collection, is_new = self.suite.take_in(scope, digest, items, worker.host.latest)
        process.collection = worker.collections[scope] = collection
        self.restart_s = now - process.started_at
        added = list(filter(self.wanted, collection.added)) if is_new and self.wanted else []
        if added or (is_new and self.wanted and collection.renamed):
            self.suite.arrange()
            # Left for a later process, they might be replaced there by yet other new tests.
            own = [t for t in added if process.pending and t.item.needs == NO_REQUIREMENTS]
            self._requeue(sorted(set(added).difference(own), key=lambda test: test.rank))
            process.pending.update(dict.fromkeys(own))
        if process.pending and process.digest != digest:
            # The tests went with the wrong digest, so the process has not taken them.
            tests = sorted(process.pending, key=lambda test: test.rank)
            process.pending.clear()
            process.recorded, process.last = 0.0, None
            self._give(worker, tests, process.is_closing, now)
        self._note_start(process, now)
        return collection, is_new

    def pending(self, worker: Worker, indices: Sequence[int]) -> tuple[Process, list[Test]]:
        """Its process, and the tests with these indices, all of which must be its own."""
        process = worker.process
        tests = process.collection.tests if process and process.collection else []
        named = {tests[index]: None for index in indices if index < len(tests)}
        if not process or len(named) < len(indices) or not named.keys() <= process.pending.keys():
            raise Unexpected("a test that is not its own")
        return process, list(named)

    def finished(self, worker: Worker, index: int, attempt: Attempt, now: float) -> None:
        process, (test,) = self.pending(worker, [index])
        assert process.pace
        process.drop(test)
        process.files_begun.add(test.file)
        process.pace.results += 1
        process.file_pace.results += 1
        if process.pending and next(iter(process.pending)).file != test.file:
            process.file_pace = Pace(now)
        if not self.suite.finish(test, attempt):
            self._rerun(test, worker.host)

    def released(self, worker: Worker, indices: Sequence[int], now: float) -> None:
        process, tests = self.pending(worker, indices)
        if not (process.is_releasing and self.wanted):
            raise Unexpected("tests that nobody asked for")
        process.is_releasing, process.look_again = False, now + 0.1
        if not tests:
            return
        for test in tests:
            process.drop(test)
        process.is_closing = False
        process.last = next(reversed(process.pending), process.last)
        tests = list(filter(self.wanted, tests))
        staying, units = divide(process, tests, estimator(process, now), self.expected)
        for unit in units if process.scope else ():
            unit.priority = _RETURNED
        self._put(units)
        if staying or worker.later:
            self._give(worker, staying, bool(worker.later), now)

    def cut_at(self, worker: Worker, status: Status | None) -> Test | None:
        """If a session has stopped with code 0, start no test from that point on, and return it.

        The tests before it still run: plain pytest might have failed, or stopped, at one of those.
        """
        stop, wanted = status and not status["code"] and status["stop"], self.wanted
        if not (stop and wanted) or stop["at_end"] or "before" not in stop:
            return None
        (first,) = self.pending(worker, [stop["before"]])[1]
        self.wanted = lambda test: wanted(test) and test.rank < first.rank
        self._requeue([])
        for each in self.workers:
            each.later = list(filter(self.wanted, each.later))
            if each.process and not all(map(self.wanted, each.process.pending)):
                self._steal(each)
        return first

    def ended(self, worker: Worker, left_out: Sequence[int]) -> list[Test]:
        """Returns the tests that the project has left out. They are not tried again."""
        process, dropped = self.pending(worker, left_out)
        worker.process = None
        for test in dropped:
            process.drop(test)
        if process.pending:
            # A unit that spans files stays in one piece.
            later, worker.later = worker.later, []
            self.put_back([*process.pending, *later])
        return dropped

    # Handing out work.

    def step(self, now: float) -> None:
        workers = self.workers
        self.expected = max(self.expected, len(workers))
        thieves = [
            worker
            for worker in sorted(workers, key=lambda worker: worker.is_busy)
            if not self._supply(worker, now)
        ]
        if self.expected == 1:
            return
        under_way = sum(bool(w.process and w.process.is_releasing) for w in workers)
        for thief in thieves[under_way:]:
            if victim := choose_victim(thief, workers, self.restart_s, now):
                self._steal(victim)

    def _supply(self, worker: Worker, now: float) -> bool:
        """Give a worker what it can use. Returns False if it should look for tests to steal."""
        process, host = worker.process, worker.host
        if not process:
            return self._restart(worker, now)
        if not (process.collection and self.wanted) or process.is_closing or process.is_releasing:
            return True
        while self._wants_more(process, now) and (unit := self._next_unit(worker)):
            self._hand_over(worker, unit, now)
        if len(process.pending) > 1 or process.is_closing:
            return True
        if process.last:
            if self._may_hold(worker, process, now):
                return False
        elif any(w.is_busy for w in host.workers) or not any(self.waiting_for(worker)):
            return False
        # Either its final test need not wait any longer, or what is left needs another process.
        self._give(worker, [], True, now)
        return True

    def _restart(self, worker: Worker, now: float) -> bool:
        host = worker.host
        if worker.later:
            self._take(worker, worker.later, host.gpus_alone(worker.later[0].item.needs), True, now)
        elif any(other.is_alone for other in host.workers):
            pass
        elif file := next(filter(host.has, self.uncollected), None):
            del self.uncollected[file]
            self._start(worker, file, 0, now, only=True)
        elif unit := self._next_unit(worker):
            self._hand_over(worker, unit, now)
        else:
            return False
        return True

    def _wants_more(self, process: Process, now: float) -> bool:
        count, pace = len(process.pending), process.pace
        if process.is_closing or not count:
            return not process.is_closing
        if count > 1:
            quick = pace and (now - pace.since) * count < _SUPPLY_S * pace.results
            return bool(quick and count < self.queue.tests / self.expected)
        if process.ends_soon(now):
            return True
        # The next test would be stuck behind this one, so it had better go to an idle worker.
        idle = self.expected - sum(worker.is_busy for worker in self.workers)
        fair_share = self._recorded_left() / self.expected
        alike = self.queue.by_needs.get(next(iter(process.pending)).item.needs, ())
        return len(alike) > idle and process.recorded <= fair_share + 1e-4

    def _may_hold(self, worker: Worker, process: Process, now: float) -> bool:
        """Whether its final test should wait a moment for stolen ones, which saves a process."""
        if self.expected == 1 or not process.ends_soon(now) or any(self.waiting_for(worker)):
            return False
        process.holds_since = process.holds_since or now
        victims = victims_for(worker, process, self.workers)
        return now < process.holds_since + _LONGEST_HOLD_S and any(victims)

    def waiting_for(self, worker: Worker) -> Iterable[Unit]:
        """The queued units that this worker could run, if need be in a new process."""
        return (unit for unit in self.queue.waiting(worker.host.suits) if self._fits(worker, unit))

    def _fits(self, worker: Worker, unit: Unit) -> bool:
        if unit.only_on not in (None, worker.host):
            return False
        # A failed test runs again on another machine, if one is up.
        if unit.failed_on is worker.host and any(
            host is not worker.host and host.suits(unit.needs) and self._fits(host.workers[0], unit)
            for host in self.hosts
        ):
            return False
        return any(map(worker.knows, unit.tests))

    def _next_unit(self, worker: Worker) -> Unit | None:
        process, host = worker.process, worker.host
        is_crowded = any(other.process or other.later for other in host.workers)

        def accepts(unit: Unit) -> bool:
            first, alone = unit.tests[0], host.gpus_alone(unit.needs)
            if not process:
                return not (alone and is_crowded) and self._fits(worker, unit)
            if process.last and (unit.failed_on or first.rank < process.last.rank):
                return False
            if process.scope and not unit.is_piece:
                return False
            return (first.scope, alone) == (process.scope, process.alone) and self._fits(
                worker, unit
            )

        first = next(filter(accepts, self.queue.waiting(host.suits)), None)
        if self.expected == 1 or not first:
            return first
        if first.tests[0].scope and not first.is_piece:
            return self.queue.at_hand(first, accepts, worker.collections)
        if not self.durations:
            return first
        left = 1.1 * self._recorded_left() / self.expected - (process.recorded if process else 0)
        return self.queue.more_urgent(first, accepts, left, self.restart_s)

    def _hand_over(self, worker: Worker, unit: Unit, now: float) -> None:
        host, units = worker.host, [unit]
        alone, scope = host.gpus_alone(unit.needs), unit.tests[0].scope
        is_only_worker = self.expected == 1 and not (scope or unit.failed_on)
        if is_only_worker:
            # It gets the whole suite at once, as in plain pytest.
            after = worker.process and worker.process.last
            units = [
                each
                for each in self.waiting_for(worker)
                if not each.failed_on and host.gpus_alone(each.needs) == alone
                if not (after and each.tests[0].rank < after.rank)
            ]
        for each in units:
            self.queue.remove(each)
        tests = sorted((test for each in units for test in each.tests), key=lambda t: t.rank)
        last = is_only_worker or bool(unit.failed_on or (scope and not unit.is_piece))
        self._take(worker, tests, alone, last, now)
        assert worker.process
        worker.process.has_piece = unit.is_piece

    def _take(self, worker: Worker, tests: list[Test], alone: int, last: bool, now: float) -> None:
        scope = tests[0].scope
        own = list(itertools.takewhile(lambda test: test.scope == scope, tests))
        worker.later = tests[len(own) :]
        if not worker.process:
            self._start(worker, scope, alone, now)
        self._give(worker, own, last or bool(worker.later), now)

    def _start(
        self, worker: Worker, scope: str | None, alone: int, now: float, only: bool = False
    ) -> None:
        worker.process = Process(scope, alone, now)
        worker.process.is_closing = only
        reference = self.suite.references[scope]
        known = reference.digest if reference else None
        self.send(
            worker,
            Collect(do="collect", w=worker.index, file=scope, known=known, alone=alone, only=only),
        )

    def _give(self, worker: Worker, tests: list[Test], last: bool, now: float) -> None:
        """A process that is still collecting gets its tests too, which saves a round trip."""
        process = worker.process
        assert process
        collection = worker.next_collection(process.scope) or self.suite.references[process.scope]
        assert collection
        if unknown := [test for test in tests if test not in collection.index]:
            self.put_back(unknown)
            tests = [test for test in tests if test in collection.index]
        if tests and not process.pending:
            process.file_pace = Pace(now)
        process.pending.update(dict.fromkeys(tests))
        process.recorded += sum(test.recorded for test in tests)
        process.last = tests[-1] if tests else process.last
        process.digest, process.is_closing = collection.digest, last
        process.holds_since, process.look_again = None, 0.0
        self._note_start(process, now)
        ranges = to_ranges(collection.index[test] for test in tests)
        self.send(
            worker, Run(do="run", w=worker.index, digest=process.digest, tests=ranges, last=last)
        )

    def _note_start(self, process: Process, now: float) -> None:
        if process.collection and process.pending and not process.pace:
            process.pace, process.file_pace = Pace(now), Pace(now)

    def _steal(self, victim: Worker) -> None:
        if victim.process and victim.process.collection and not victim.process.is_releasing:
            victim.process.is_releasing = True
            self.send(victim, Steal(do="steal", w=victim.index))

    def is_needed(self, host: Host) -> bool:
        """Whether a machine has work, or may get some."""
        if not self.wanted or any(map(host.has, self.uncollected)):
            return True
        for worker in host.workers:
            process = worker.process
            if worker.is_busy or any(self.waiting_for(worker)):
                return True
            # Its first collection may have tests that no other has.
            if process and not (process.collection or process.scope in host.latest):
                return True
        workers = self.workers
        if any(each.process and each.process.is_releasing for each in workers):
            return True
        return any(victims_for(host.workers[0], None, workers))


def with_chains(tests: Iterable[Test]) -> list[Test]:
    """These tests, and before them the finished ones that they depend on."""
    chosen = dict.fromkeys(test for test in tests if not test.done)
    groups = {id(test.group): test.group for test in chosen if test.is_chained()}
    for group in groups.values():
        last = max(test.rank for test in group if test in chosen)
        earlier = (test for test in group if test.done and test.rank < last and not test.fatal)
        chosen.update((test, None) for test in earlier if test.is_chained())
    return sorted(chosen, key=lambda test: test.rank)
