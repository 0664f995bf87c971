"""Runs each new failure again, on its own host and on another, to tell flaky from broken.

The test has its final result before that, so nothing here can change a run's verdict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ...protocol.requirements import Requirements
from ...scheduling.suite import Attempt, Test
from ...scheduling.units import Unit
from ...scheduling.workers import Host
from ..fleet.machine import Machine
from ..outputs import Rechecked, TestDone

# With more new failures in one matrix entry, little doubt is left.
_MOST_RECHECKED = 20


@dataclass(frozen=True)
class RecheckPolicy:
    is_new: Callable[[TestDone], bool]
    # Whether another host may be rented for it, and whether all machines are one computer.
    may_rent: bool
    has_one_host: bool = False


@dataclass
class Failure:
    done: TestDone
    machine: Machine
    seconds: float
    is_due_on_own_host: bool = True
    is_due_elsewhere: bool = True
    # The machines on other hosts that it was given to.
    given_to: set[Host] = field(default_factory=set)


class Rechecks:
    def __init__(self, policy: RecheckPolicy | None) -> None:
        self._policy = policy
        self.failures: dict[Test, Failure] = {}
        # These have run nothing of what they were last given, and get no more.
        self._silent: set[Host] = set()

    def _is_own_host(self, failure: Failure, machine: Machine) -> bool:
        has_one_host = self._policy and self._policy.has_one_host
        return bool(has_one_host) or machine.offer.host == failure.machine.offer.host

    def note_final(self, test: Test, attempt: Attempt) -> None:
        """A test that depends on others would be skipped without them, so it is left out."""
        policy, (done, machine) = self._policy, attempt.data
        if not (policy and attempt.failures) or test.is_chained():
            return
        if len(self.failures) < _MOST_RECHECKED and policy.is_new(done):
            seconds = sum(report.seconds for report in done.result.reports)
            self.failures[test] = Failure(done, machine, seconds, True, not policy.has_one_host)

    def note_again(self, test: Test, attempt: Attempt, host: Host) -> Rechecked | None:
        """For a further result of a test. Returns None if it says nothing."""
        if not (failure := self.failures.get(test)):
            return None
        self._silent.discard(host)
        done, machine = attempt.data
        is_own_host = self._is_own_host(failure, machine)
        if is_own_host:
            failure.is_due_on_own_host = False
        else:
            failure.is_due_elsewhere = False
        if attempt.crowded or (attempt.skipped and not attempt.failures):
            return None
        if is_own_host and not attempt.failures:
            failure.is_due_elsewhere = False  # It is flaky, wherever else it may pass.
        return Rechecked(failure.done, done.origin, is_own_host, not attempt.failures)

    def units_for(
        self, machine: Machine, host: Host, hosts: Collection[Host], seconds: float
    ) -> list[Unit]:
        """What a machine without other work can recheck in so many seconds."""
        by_needs: defaultdict[Requirements, list[Test]] = defaultdict(list)
        for test, failure in () if host in self._silent else self.failures.items():
            if self._is_own_host(failure, machine):
                is_due = failure.is_due_on_own_host
            else:
                is_taken = any(each in hosts for each in failure.given_to - {host})
                is_due = failure.is_due_elsewhere and not is_taken
            can_run = host.suits(test.item.needs) and any(w.knows(test) for w in host.workers)
            if is_due and can_run and 2 * failure.seconds < seconds:
                seconds -= 2 * failure.seconds
                by_needs[test.item.needs].append(test)
                if not self._is_own_host(failure, machine):
                    failure.given_to.add(host)
        units = [Unit(sorted(tests, key=lambda test: test.rank)) for tests in by_needs.values()]
        for unit in units:
            # As for a rerun, it gets a fresh process.
            unit.failed_on, unit.only_on = "its first host", host
            self._silent.add(host)
        return units

    def lacking_a_host(self, others: Collection[Rechecks]) -> list[Failure]:
        """Those that only one host has run. `others` are of all entries of the matrix."""
        hosts = defaultdict(set)
        for failure in (each for rechecks in others for each in rechecks.failures.values()):
            hosts[failure.done.item.nodeid].add(failure.machine.offer.host)
        return [
            each
            for each in self.failures.values()
            if each.is_due_elsewhere and hosts[each.done.item.nodeid] <= {each.machine.offer.host}
        ]
