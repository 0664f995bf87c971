"""Shards on a live link: one scheduler feeds all machines, and each is released when it is idle."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ...protocol import commands
from ...protocol.requirements import NO_REQUIREMENTS, Requirements, fits
from ...scheduling.stealing import victims_for
from ...scheduling.suite import Test, Unexpected
from ...scheduling.units import Unit
from ...scheduling.workers import Host, Worker
from ...scheduling.worksteal import Scheduler
from ...text import count
from ..fleet import budget
from ..fleet.machine import EndReason, Machine, Phase
from ..fleet.offers import Demand
from ..fleet.slots import Slot
from ..model import MachineSpec, Notice, Send
from ..records import Collected, End, Ended, Gpu, Ready, Released, Report, Result
from .autoscale import Autoscaler
from .base import LEFT_OUT, Shards, unmet
from .estimate import Estimator
from .rechecks import Failure

_RESIZE_EVERY_S = 2.0
# A machine that is nearly ready may collect other tests than the first. It gets so long to tell.
_WAIT_FOR_OTHERS_S = 10.0
# Rechecks leave this much of the timeout, for the machines to finish in.
_TO_FINISH_S = 45.0


def has(machine: Machine, needs: Requirements) -> bool:
    """Whether its GPUs fit. Until it has reported them, its offer is believed."""
    offer = machine.offer
    if machine.gpus is not None:
        return fits(needs, machine.gpus)
    if not offer.vram_gb or needs.joined(machine.kind.needs).hardware == machine.kind.needs:
        return True
    return fits(needs, [Gpu("", round(offer.vram_gb * 1024), offer.capability)] * offer.count)


class LiveShards(Shards):
    def begin(self, most_machines: int) -> int:
        plan = self.plan
        self._most = min(plan.most_shards, most_machines)
        self.scheduler = Scheduler(self.suite, self._send, plan.durations, plan.weights)
        self._hosts: dict[Machine, Host] = {}
        self._machines: dict[Host, Machine] = {}
        # Told to finish, and no longer the scheduler's.
        self._finishing: set[Machine] = set()
        self._began_at: float | None = None
        # By the hardware that markers ask for: why no machine can be had.
        self._unmet: dict[Requirements, str] = {}
        # Set once no ordinary machine can be had.
        self._any_machine_will_do = False
        self._strikes: Counter[Test] = Counter()
        # The slots that were opened again for rechecks, each with its failures until then.
        self._reopened: dict[Slot, int] = {}
        self._has_rented_to_recheck = False
        self._autoscaler = Autoscaler(self.fleet, MachineSpec(self.variant), plan, self.actions)
        self._resized_at = float("-inf")
        for _ in range(min(plan.shards, self._most)):
            self._add_slot(NO_REQUIREMENTS)
        return len(self.slots)

    def _add_slot(self, needs: Requirements) -> None:
        self.slots.append(Slot(len(self.slots), MachineSpec(self.variant, needs)))
        self.fleet.open_slot(self.slots[-1])

    def _send(self, worker: Worker, command: commands.WorkerCommand) -> None:
        self.actions.append(Send(self._machines[worker.host].number, command))

    # What machines report.

    def _worker(self, machine: Machine, index: int) -> Worker | None:
        """None if what it says no longer matters."""
        if index >= machine.workers or machine not in self._hosts:
            raise Unexpected("a record of a worker that it does not have")
        is_heard = not self.stopping and machine not in self._finishing
        return self._hosts[machine].workers[index] if is_heard else None

    def ready(self, machine: Machine, record: Ready, now: float) -> None:
        if machine in self._hosts:
            raise Unexpected("twice that it was ready")
        files = record.files if self.policy.isolate == "file" else None
        host = Host(record.workers, machine.gpus or (), None if files is None else set(files))
        self._hosts[machine], self._machines[host] = host, machine
        if not self.stopping:
            self.scheduler.add_host(host, files, now)

    def collected(self, machine: Machine, record: Collected, now: float) -> None:
        if worker := self._worker(machine, record.worker):
            items = record.listing.items if record.listing else None
            found, is_new = self.scheduler.collected(worker, record.file, record.digest, items, now)
            if is_new:
                self.tally.note_collection(machine, record, found)

    def result(self, machine: Machine, record: Result, now: float) -> None:
        if worker := self._worker(machine, record.worker):
            process, (test,) = self.scheduler.pending(worker, [record.index])
            assert process.collection
            was_done, attempt = test.done, self.tally.attempt(machine, record, process.collection)
            self.scheduler.finished(worker, record.index, attempt, now)
            if test.done and not was_done:
                self._estimator.note(test, record)
                if test.failed:
                    self.rechecks.note_final(test, attempt)
            elif was_done and (output := self.rechecks.note_again(test, attempt, worker.host)):
                self.tally.rechecked(output)

    def released(self, machine: Machine, record: Released, now: float) -> None:
        if worker := self._worker(machine, record.worker):
            self.scheduler.released(worker, record.indices, now)

    def ended(self, machine: Machine, record: Ended, now: float) -> None:
        if worker := self._worker(machine, record.worker):
            if cut := self.scheduler.cut_at(worker, record.status):
                self.tally.cut_before(cut)
            for test in self.scheduler.ended(worker, record.left_out):
                test.cause = LEFT_OUT

    def end(self, machine: Machine, record: End, now: float) -> None:
        if machine not in self._finishing:
            raise Unexpected("its end, without having been asked to")
        reason = EndReason.STOPPED if self.stopping else EndReason.FINISHED
        self.fleet.close_slot(self.slots[machine.slot], reason, now, may_keep=True)
        self._forget(machine)

    def _forget(self, machine: Machine) -> None:
        self._finishing.discard(machine)
        if host := self._hosts.pop(machine, None):
            del self._machines[host]
            if host in self.scheduler.hosts:
                self.scheduler.remove_host(host)
            queue = self.scheduler.queue
            for unit in [each for each in queue.waiting(lambda _: True) if each.only_on is host]:
                queue.remove(unit)

    def machine_lost(self, machine: Machine, suspect_test: bool) -> None:
        host = self._hosts.get(machine)
        for worker in host.workers if host and suspect_test and not self.stopping else ():
            self._blame_running_test(machine, worker)
        self._forget(machine)

    def _blame_running_test(self, machine: Machine, worker: Worker) -> None:
        process = worker.process
        if not (process and process.collection and (test := process.running)):
            return
        self._strikes[test] += 1
        if self._strikes[test] < 2:
            return
        text = (
            "this test took down two machines, and was not tried on a third. "
            f"The second, {machine.name}, was {machine.end}"
        )
        reports = (
            Report("setup", "passed"),
            Report("call", "failed", message=text),
            Report("teardown", "passed"),
        )
        result = Result(worker.index, process.collection.index[test], reports, fatal=True)
        process.drop(test)
        self.suite.finish(test, self.tally.attempt(machine, result, process.collection), final=True)

    def slot_failed(self, slot: Slot, cause: str) -> None:
        if slot.kind.needs == NO_REQUIREMENTS:
            super().slot_failed(slot, cause)
        else:
            self._unmet[slot.kind.needs] = cause

    # Deciding.

    def collection_is_complete(self) -> bool:
        return bool(self.tally.ready) and all(self.suite.references.values())

    def step(self, now: float) -> None:
        scheduler = self.scheduler
        if self.rechecks.failures and self.suite.finished == self.suite.size:
            self.stopping |= now > self.fleet.deadline - _TO_FINISH_S
        if not self.stopping:
            if self._began_at is None and self.tally.is_collected:
                self._begin_tests(now)
            self._describe_fleet()
            scheduler.step(now)
            for host in scheduler.hosts:
                if any(worker.is_busy for worker in host.workers):
                    self._machines[host].enter(Phase.TESTING, now)
            if self.tally.disputed:
                self._drop_what_none_can_run()
        for slot in self.open_slots():
            self._release_if_idle(slot, now)
        if self._began_at is not None and not self.stopping:
            for needs in sorted(scheduler.queue.kinds(), reverse=True):
                self._find_a_machine(needs)
            if now >= self._resized_at + _RESIZE_EVERY_S:
                self._resize(now)

    def _begin_tests(self, now: float) -> None:
        self._began_at = now
        while not self.plan.grows_to and len(self.slots) < min(self._most, self.suite.size):
            self._add_slot(NO_REQUIREMENTS)
        self._describe_fleet()
        self.scheduler.begin(self.tally.is_wanted)
        if self.policy.isolate == "none":
            began = min((m.phases.get(Phase.COLLECTING, now) for m in self._hosts), default=now)
            self._autoscaler.note_collection(now - began)
        self._estimator = Estimator(self.suite.tests, self.plan, self.policy.isolate == "file")

    def _describe_fleet(self) -> None:
        """Tell the scheduler how many workers to count on, and where ordinary tests may run."""
        hosts = self.scheduler.hosts
        for host in hosts:
            host.takes_ordinary = self._suits(
                self.slots[self._machines[host].slot], NO_REQUIREMENTS
            )
        coming = sum(slot.machine not in self._hosts for slot in self.open_slots())
        usual = self.tally.ready.workers if self.tally.ready else 1
        self.scheduler.expected = max(1, sum(len(host.workers) for host in hosts) + coming * usual)

    def _suits(self, slot: Slot, needs: Requirements) -> bool:
        own = slot.kind.needs
        if needs.hardware == NO_REQUIREMENTS:
            return own == NO_REQUIREMENTS or self._any_machine_will_do
        return has(slot.machine, needs) if slot.machine else needs.joined(own).hardware == own

    def _drop_what_none_can_run(self) -> None:
        """Or one machine after another would be rented for a test that none of them collects."""
        queue = self.scheduler.queue
        for needs in queue.kinds():
            slots = [slot for slot in self.open_slots() if self._suits(slot, needs)]
            hosts = [self._hosts.get(slot.machine) if slot.machine else None for slot in slots]
            workers = [worker for host in hosts if host for worker in host.workers]
            is_collecting = any(w.process and not w.process.collection for w in workers)
            if hosts and all(hosts) and not is_collecting:
                for unit in queue.by_needs[needs][:]:
                    if not any(worker.knows(test) for worker in workers for test in unit.tests):
                        queue.remove(unit)

    def stop_growing(self) -> None:
        self._autoscaler.may_grow = False

    def _resize(self, now: float) -> None:
        self._resized_at, scheduler = now, self.scheduler
        slots = [slot for slot in self.slots if slot.kind.needs == NO_REQUIREMENTS]
        processes = [worker.process for worker in scheduler.workers if worker.process]
        first_tests = [
            now - p.pace.since for p in processes if p.pace and p.running and not p.pace.results
        ]
        # The tests that one more ordinary machine could take.
        newcomer = Host(1, (), None).workers[0]
        free = sum(victim.spare for _, victim in victims_for(newcomer, None, scheduler.workers))
        free += sum(len(unit.tests) for unit in scheduler.queue.waiting(newcomer.host.suits))
        for _ in range(self._autoscaler.step(slots, self._estimator, first_tests, free, now)):
            self._add_slot(NO_REQUIREMENTS)

    def _find_a_machine(self, needs: Requirements) -> None:
        queue, hardware = self.scheduler.queue, needs.hardware
        if any(self._suits(slot, needs) for slot in self.open_slots()):
            return
        units = queue.by_needs[needs][:]
        if hardware == NO_REQUIREMENTS:
            # The machine that had this work has failed, and the others have ended meanwhile.
            ordinary = (slot for slot in self.slots if slot.kind.needs == NO_REQUIREMENTS)
            self._any_machine_will_do = not any(map(self.fleet.open_slot, ordinary))
        elif hardware in self._unmet:
            for unit in units:
                queue.remove(unit)
                for test in unit.tests:
                    test.cause = unmet(hardware, self._unmet[hardware])
        else:
            self._rent_for(hardware, units)

    def _rent_for(self, hardware: Requirements, units: list[Unit]) -> None:
        share = sum(unit.weight for unit in units) / sum(test.weight for test in self.suite.tests)
        tests = sum(len(unit.tests) for unit in units)
        self.actions.append(
            Notice(f"Looking for a machine with {hardware}, for {count(tests, 'test')}.")
        )
        machines = max(1, min(int(share * self._most), tests))
        seconds = share * self.plan.seconds / machines or self.plan.demand.seconds
        self.fleet.offers.of(MachineSpec(self.variant, hardware)).demand = Demand(machines, seconds)
        for _ in range(machines):
            self._add_slot(hardware)

    def _is_needed(self, slot: Slot, now: float) -> bool:
        machine, scheduler = slot.machine, self.scheduler
        if machine in self._hosts:
            return scheduler.is_needed(self._hosts[machine]) or self._recheck_on(machine, now)
        if slot in self._reopened:
            return slot.failures < self._reopened[slot] + 2
        if self._began_at is None or scheduler.uncollected:
            return True
        if machine and machine.heard_at and now < self._began_at + _WAIT_FOR_OTHERS_S:
            return True
        spare = (
            next(reversed(p.pending)) for w in scheduler.workers if (p := w.process) and p.spare
        )
        kinds = [*scheduler.queue.kinds(), *(test.item.needs for test in spare)]
        return any(self._suits(slot, needs) for needs in kinds)

    def _release_if_idle(self, slot: Slot, now: float) -> None:
        machine = slot.machine
        if machine in self._finishing or (not self.stopping and self._is_needed(slot, now)):
            return
        if machine and machine in self._hosts:
            self._finishing.add(machine)
            if self.stopping:
                self.actions.append(Send(machine.number, commands.Stop(do="stop")))
            else:
                self.scheduler.remove_host(self._hosts[machine])
            self.actions.append(Send(machine.number, commands.Finish(do="finish")))
        else:
            reason = EndReason.STOPPED if self.stopping else EndReason.NOT_NEEDED
            self.fleet.close_slot(slot, reason, now, may_keep=True)

    # Rechecks.

    def _recheck_on(self, machine: Machine, now: float) -> bool:
        """For a machine that has no other work. Returns whether it has some now."""
        seconds, scheduler = self.fleet.deadline - _TO_FINISH_S - now, self.scheduler
        units = self.rechecks.units_for(machine, self._hosts[machine], scheduler.hosts, seconds)
        if tests := sum(len(unit.tests) for unit in units):
            scheduler.queue.put(units)
            text = f"Running {count(tests, 'new failure')} again on {machine.name}."
            self.actions.append(Notice(text))
        return bool(units)

    def to_recheck_elsewhere(self, peers: Collection[Shards]) -> list[Failure]:
        policy = self.policy.rechecks
        is_over = self.stopping or self._has_rented_to_recheck or self.scheduler.queue.tests
        if is_over or not (policy and policy.may_rent):
            return []
        return self.rechecks.lacking_a_host([each.rechecks for each in peers])

    def rent_to_recheck(self, failures: list[Failure], now: float) -> None:
        fleet, self._has_rented_to_recheck = self.fleet, True
        machines = {each.machine.kind: each.machine for each in failures}.values()
        seconds = 2 * (fleet.limits.typical_boot + sum(each.seconds for each in failures))
        offers = [machine.offer for machine in machines]
        what = f"{count(len(failures), 'new failure')}{self.variant.where}"
        has_time = now + seconds < fleet.deadline - _TO_FINISH_S
        if not has_time or budget.seconds_for(offers, fleet.money_to_spare(now)) < seconds:
            limit = "budget" if has_time else "timeout"
            text = f"Too little is left of the {limit} to try {what} on another host."
            self.actions.append(Notice(text, warning=True))
            return
        self.actions.append(Notice(f"Looking for another host for {what}.", warning=True))
        for failure in failures:
            fleet.offers.avoid(failure.machine.offer)
        for slot in (self.slots[machine.slot] for machine in machines):
            self._reopened[slot] = slot.failures
            fleet.open_slot(slot)

    def stop(self, now: float) -> None:
        self.stopping = True
