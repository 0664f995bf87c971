"""Scheduling on a one-way link: each shard's files are fixed when its machine is launched."""

from __future__ import annotations

import functools
from typing import Any

from ...errors import ProtocolError
from ...protocol.ids import MANY_FILES, digest, shard_of, to_ranges
from ...protocol.requirements import fits
from ..fleet.machine import EndReason, Machine, Phase
from ..fleet.slots import FixedLease, Slot
from ..model import MachineSpec
from ..records import NO_REQUIREMENTS, Collected, Discovered, End, Requirements, Result, Work
from ..suite import File, View
from .base import Scheduler, not_collected_again, unmet
from .plan import pin_files


class ShardScheduler(Scheduler):
    def begin(self, most_machines: int) -> int:
        self._count = max(1, min(self.plan.most_shards, most_machines, len(self.plan.weights)))
        self._pins = pin_files(self.plan.weights, self._count)
        # By shard: its files, as its latest machine has found them, and as any has.
        self._latest: dict[int, list[str]] = {}
        self._files: dict[int, dict[str, None]] = {}
        self._found: dict[int, set[str]] = {}
        self._views: dict[tuple[Machine, int], View] = {}
        self._failures: dict[Machine, int] = {}
        for number in range(self._count):
            self._open(number, NO_REQUIREMENTS)
        return self._count

    def _open(self, number: int, needs: Requirements) -> None:
        lease = FixedLease(functools.partial(self._assignment, number))
        shard = Slot(number, MachineSpec(self.model, needs), lease)
        self.shards.append(shard)
        self.fleet.open_slot(shard)

    def _shard_of(self, machine: Machine) -> Slot:
        return next(shard for shard in self.shards if shard.machine is machine)

    def _collected_files(self, number: int) -> list[File]:
        return [file for name in self._files.get(number, ()) if (file := self.suite.files[name])]

    def _owner(self, file: str) -> int:
        return shard_of(file, self._count, self._pins)

    def _assignment(self, shard: int) -> dict[str, Any]:
        names = self._latest.get(shard, [])
        files = [self.suite.files[name] for name in names]
        return {
            "shard": shard,
            "shards": self._count,
            "pins": sorted(self._pins.items()),
            "files_digest": digest(names),
            "files_done": to_ranges(
                index for index, file in enumerate(files) if file and not file.unfinished()
            ),
            "tests_done": {
                file.digest: to_ranges(sorted(file.done))
                for file in files
                if file and file.done and file.unfinished()
            },
            "failed_first": self.policy.failed_first,
            "despite_errors": self.policy.despite_collection_errors,
        }

    def receive(self, machine: Machine, record: Work, now: float) -> None:
        shard = machine.slot
        match record:
            case Discovered():
                self._discovered(shard, record)
            case Collected() if record.file in self._files.get(shard, ()):
                view = self.suite.view(record, alone=True)
                self._views[machine, record.worker] = view
                if view.cases != view.file.cases:
                    found = map(view.in_book, range(len(view.cases)))
                    missing = set(view.file.unfinished()).difference(found)
                    view.file.causes = dict.fromkeys(missing, not_collected_again(view))
            case Result() if (machine, record.worker) in self._views:
                machine.enter(Phase.TESTING, now)
                if self.suite.finish(self._views[machine, record.worker], record, machine):
                    self._failures[machine] = self._failures.get(machine, 0) + record.failures
            case Collected() | Result():
                raise ProtocolError("tests that are not its own")
            case End():
                self._ended(self._shard_of(machine), machine, now)

    def _ended(self, shard: Slot, machine: Machine, now: float) -> None:
        self.suite.settle(self._collected_files(shard.number))
        self.fleet.close_slot(shard, EndReason.FINISHED, now)
        cards = machine.gpus or ()
        for file in self._collected_files(shard.number):
            for position in file.unfinished():
                if fits(file.cases[position].needs, cards):
                    file.causes.setdefault(position, f"{machine.name} ended without reporting it")
        self.shard_failed(shard, f"{machine.name} ended without reporting it")

    def _move_up(self, shard: Slot, cause: str) -> None:
        """A machine leaves out the tests that it does not fit, and the next is chosen for them."""
        waiting = set()
        for file in self._collected_files(shard.number):
            for position in set(file.unfinished()) - set(file.causes):
                needs = file.cases[position].needs.hardware
                if needs == shard.kind.needs:
                    file.causes[position] = (
                        cause if needs == NO_REQUIREMENTS else unmet(needs, cause)
                    )
                else:
                    waiting.add(needs)
        if waiting and not self.stopping:
            self._open(shard.number, min(waiting))

    def _discovered(self, shard: int, record: Discovered) -> None:
        self.suite.discovered = self.suite.discovered or record
        files = [file for file in record.files if self._owner(file) == shard]
        if files and self.policy.isolate == "none":
            files = [f"{MANY_FILES}{shard}"]
        self._latest[shard] = files
        self._files.setdefault(shard, {}).update(dict.fromkeys(files))
        self.suite.expect(files)
        self._found[shard] = set(record.files)
        for name in sorted(set().union(*self._found.values())):
            if name not in self._found.get(self._owner(name), [name]):
                self.suite.expect([name])
                self.suite.uncollected_causes[name] = "only other machines find this file"
        # The shards report in any order, and the book keeps pytest's.
        order = {name: index for index, name in enumerate(self.suite.discovered.files)}
        ordered = sorted(
            self.suite.files.items(), key=lambda f: (order.get(f[0], len(order)), f[0])
        )
        self.suite.files = dict(ordered)

    def _has_work(self, shard: int) -> bool:
        files = (self.suite.files[name] for name in self._files.get(shard, ()))
        return shard not in self._files or any(not file or file.unfinished() for file in files)

    def machine_lost(self, machine: Machine, suspect_test: bool) -> None:
        self._views = {key: view for key, view in self._views.items() if key[0] is not machine}

    def shard_failed(self, shard: Slot, cause: str) -> None:
        """Whatever this shard has not reported, it never will."""
        number = shard.number
        if not self._has_work(number):
            return
        super().shard_failed(shard, cause)
        if number not in self._files:
            self._files[number] = dict.fromkeys(self._presumed_files(number))
            self.suite.expect(self._files[number])
        for name in self._files[number]:
            if not self.suite.files[name]:
                self.suite.uncollected_causes[name] = cause
        self._move_up(shard, cause)

    def _presumed_files(self, shard: int) -> list[str]:
        known = self.suite.discovered.files if self.suite.discovered else self.plan.weights
        # Even a shard with no known file may hold some that only its machine would find.
        return [name for name in known if self._owner(name) == shard] or [f"{MANY_FILES}{shard}"]

    def unheard_of(self) -> list[str]:
        silent = [shard for shard in range(self._count) if shard not in self._files]
        return [name for shard in silent for name in self._presumed_files(shard)]

    def collection_is_complete(self) -> bool:
        return len(self._files) == self._count and all(
            file or name in self.suite.uncollected_causes for name, file in self.suite.files.items()
        )

    def step(self, now: float) -> None:
        for shard in self.open_shards():
            if not shard.machine and (self.stopping or not self._has_work(shard.number)):
                self.fleet.close_slot(shard, EndReason.NOT_NEEDED, now)

    def stop(self, now: float) -> None:
        self.stopping = True
        for shard in self.open_shards():
            machine = shard.machine
            # Only a machine that has seen enough failures itself is about to end.
            ending = machine and 0 < self.policy.maxfail <= self._failures.get(machine, 0)
            if not (ending and self.policy.artifacts):
                self.fleet.close_slot(shard, EndReason.STOPPED, now)
