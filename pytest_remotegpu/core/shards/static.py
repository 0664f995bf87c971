"""Shards on the one-way logs link: each machine's files are fixed when it is launched."""

from __future__ import annotations

import functools

from ...protocol.events import stops_the_run
from ...protocol.ids import digest, shard_of
from ...protocol.requirements import NO_REQUIREMENTS, Requirements, fits
from ...protocol.spec import Shard
from ...scheduling.shard import owners, progress
from ...scheduling.suite import Collection, Test, Unexpected
from ..fleet.machine import EndReason, Machine, Phase
from ..fleet.slots import FixedLease, Slot
from ..model import MachineSpec
from ..records import Collected, End, Ended, Ready, Released, Result
from .base import LEFT_OUT, Shards, unmet
from .plan import pin_files


class StaticShards(Shards):
    def begin(self, most_machines: int) -> int:
        self._count = max(1, min(self.plan.most_shards, most_machines, len(self.plan.weights)))
        self._pins = pin_files(self.plan.weights, self._count)
        self._by_file = self.policy.isolate == "file"
        # The shard of each file that any machine has found.
        self._owners: dict[str, int] = {}
        # By shard: its files, as its latest machine lists them; and whether any machine has.
        self._files: dict[int, list[str]] = {}
        self._given_up: set[int] = set()
        # By machine: its last collection of each scope, and that of each worker's process.
        self._latest: dict[Machine, dict[str | None, Collection]] = {}
        self._processes: dict[tuple[Machine, int], Collection] = {}
        # The machines that have stopped by themselves, or will: they get time to end in order.
        self._ending: set[Machine] = set()
        self._failures: dict[Machine, int] = {}
        for number in range(self._count):
            self._open(number, NO_REQUIREMENTS)
        return self._count

    def _open(self, number: int, needs: Requirements) -> None:
        lease = FixedLease(functools.partial(self._assignment, number))
        self.slots.append(Slot(number, MachineSpec(self.variant, needs), lease))
        self.fleet.open_slot(self.slots[-1])

    def _owner(self, file: str) -> int:
        return self._owners.get(file, shard_of(file, self._count, self._pins))

    def _unfinished(self, shard: int) -> list[Test]:
        tests = (test for test in self.suite.tests if not test.done and self.tally.is_wanted(test))
        return [test for test in tests if self._owner(test.file) == shard]

    def _uncollected(self, shard: int) -> list[str]:
        missing = (file for file, found in self.suite.references.items() if not found)
        return [file for file in missing if file and self._owner(file) == shard]

    def _assignment(self, shard: int) -> Shard:
        files = self._files.get(shard, [])
        files_done, tests_done = progress(files, filter(None, self.suite.references.values()))
        return Shard(
            number=shard,
            count=self._count,
            pins=sorted(self._pins.items()),
            files_digest=digest(files),
            files_done=files_done,
            tests_done=tests_done,
        )

    # What machines report. After a restart of its container, a machine says it all again.

    def ready(self, machine: Machine, record: Ready, now: float) -> None:
        self._latest[machine] = {}
        if not self._by_file:
            self.suite.expect([None])
            return
        self._files[machine.slot] = [f for f in record.files if self._owner(f) == machine.slot]
        self.suite.expect(record.files)
        for file in set(self._uncollected(machine.slot)) - set(record.files):
            self.tally.uncollected_causes[file] = "only other machines find this file"

    def collected(self, machine: Machine, record: Collected, now: float) -> None:
        is_own = (
            record.file in self._files.get(machine.slot, ()) if self._by_file else not record.file
        )
        if machine not in self._latest or not is_own:
            raise Unexpected("tests that are not its own")
        items, latest = record.listing.items if record.listing else None, self._latest[machine]
        is_first = record.file not in latest
        found, is_new = self.suite.take_in(record.file, record.digest, items, latest)
        self._processes[machine, record.worker] = found
        if is_new:
            self.tally.note_collection(machine, record, found)
        if is_first and not self._by_file:
            shards = owners(found, self._count, self._pins)
            self._owners = {**shards, **self._owners}
            self._files[machine.slot] = sorted(f for f in shards if shards[f] == machine.slot)

    def _test(self, machine: Machine, worker: int, index: int) -> tuple[Collection, Test]:
        collection = self._processes.get((machine, worker))
        if not collection or index >= len(collection.tests):
            raise Unexpected("a test that is not its own")
        return collection, collection.tests[index]

    def result(self, machine: Machine, record: Result, now: float) -> None:
        collection, test = self._test(machine, record.worker, record.index)
        machine.enter(Phase.TESTING, now)
        if self.suite.finish(test, self.tally.attempt(machine, record, collection)):
            self._failures[machine] = self._failures.get(machine, 0) + record.failures
            if 0 < self.policy.maxfail <= self._failures[machine]:
                self._ending.add(machine)

    def released(self, machine: Machine, record: Released, now: float) -> None:
        """That is for the machine's own scheduler."""

    def ended(self, machine: Machine, record: Ended, now: float) -> None:
        status = record.status
        if stops_the_run(status):
            self._ending.add(machine)
        elif status and (stop := status["stop"]) and "before" in stop and not stop["at_end"]:
            self.tally.cut_before(self._test(machine, record.worker, stop["before"])[1])
        for index in record.left_out:
            self._test(machine, record.worker, index)[1].cause = LEFT_OUT

    def end(self, machine: Machine, record: End, now: float) -> None:
        slot = next(slot for slot in self.slots if slot.machine is machine)
        self.suite.arrange()
        self.suite.settle(self._unfinished(slot.number))
        self.fleet.close_slot(slot, EndReason.FINISHED, now)
        cause = f"{machine.name} ended without reporting it"
        for test in self._unfinished(slot.number):
            if fits(test.item.needs, machine.gpus or ()):
                test.cause = test.cause or self.tally.disputed.get(test, cause)
        self.slot_failed(slot, cause)

    def machine_lost(self, machine: Machine, suspect_test: bool) -> None:
        """Its replacement is told what is done."""

    def _has_work(self, shard: int) -> bool:
        return shard not in self._files or bool(self._uncollected(shard) or self._unfinished(shard))

    def slot_failed(self, slot: Slot, cause: str) -> None:
        """Whatever this shard has not reported, it never will."""
        number, own = slot.number, slot.kind.needs
        if not self._has_work(number):
            return
        super().slot_failed(slot, cause)
        self._given_up.add(number)
        for file in (*self._uncollected(number), *self._presumed_files(number)):
            self.tally.uncollected_causes.setdefault(file, cause)
        # A machine leaves out the tests that it does not fit, and the next is chosen for them.
        waiting = set()
        self.suite.arrange()
        for test in self._unfinished(number):
            needs = test.item.needs.hardware
            if needs == own:
                test.cause = test.cause or (cause if own == NO_REQUIREMENTS else unmet(own, cause))
            elif not test.cause:
                waiting.add(needs)
        if waiting and not self.stopping:
            self._open(number, min(waiting))

    def _presumed_files(self, shard: int) -> list[str]:
        return [file for file in self.plan.weights if self._owner(file) == shard]

    def unheard_of(self) -> list[str]:
        """With `isolate=file`, a shard that never spoke may have files that only it would find."""
        if not (self.tally.ready and self._by_file):
            return []
        silent = [shard for shard in range(self._count) if shard not in self._files]
        return [f"(shard {shard})" for shard in silent if not self._uncollected(shard)]

    def collection_is_complete(self) -> bool:
        if not self._by_file:
            return bool(self.tally.listings)
        heard = self._files.keys() | self._given_up
        return len(heard) == self._count and all(
            found or file in self.tally.uncollected_causes or not self._will_collect(file or "")
            for file, found in self.suite.references.items()
        )

    def _will_collect(self, file: str) -> bool:
        owner = self._owner(file)
        return owner not in self._given_up and file in self._files.get(owner, [file])

    def step(self, now: float) -> None:
        for slot in self.open_slots():
            if not slot.machine and (self.stopping or not self._has_work(slot.number)):
                self.fleet.close_slot(slot, EndReason.NOT_NEEDED, now)

    def stop(self, now: float) -> None:
        self.stopping = True
        # Without tests to run, any machine that has collected is about to end.
        is_idle = self.tally.has_collection_errors or self.policy.collect_only
        first = next((machine for machine, _ in self._processes if is_idle), None)
        for slot in self.open_slots():
            machine = slot.machine
            if not (
                machine and (machine in self._ending or (machine is first and not self._by_file))
            ):
                self.fleet.close_slot(slot, EndReason.STOPPED, now)
