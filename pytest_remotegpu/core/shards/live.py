"""Scheduling on a live link: one queue, from which idle workers take, or from each other."""

from __future__ import annotations

from collections import Counter, deque

from ...errors import ProtocolError
from ...protocol.ids import MANY_FILES
from ...text import abbreviate, count
from ..backlog import Backlog
from ..fleet.machine import EndReason, Machine
from ..fleet.offers import Demand
from ..fleet.slots import Slot
from ..helping import Helping
from ..model import MachineSpec, Notice, Send
from ..pieces import Piece, Task, make_tasks, shared_groups, weight_of
from ..records import (
    NO_REQUIREMENTS,
    Collected,
    Discovered,
    End,
    Idle,
    Report,
    Requirements,
    Result,
    Started,
    Work,
    Yielded,
)
from ..suite import View
from ..workers import Crew, Doing, Worker
from .autoscale import Growth
from .base import Scheduler, not_collected_again, unmet
from .estimate import Pace

_RESIZE_EVERY_S = 2.0


class QueueScheduler(Scheduler):
    def begin(self, most_machines: int) -> int:
        self._most = min(self.plan.most_shards, most_machines)
        self._crew = Crew(self.suite, self.plan, self.actions)
        self._finishing: set[Machine] = set()
        self._uncollected: deque[str] = deque()
        self._backlog = Backlog()
        self._is_queued = False
        self._helping = Helping(self._crew, self._backlog, self.shards, self.plan)
        # By the hardware that markers ask for: why no machine can be had.
        self._unmet: dict[Requirements, str] = {}
        self._strikes: Counter[tuple[str, int]] = Counter()
        self._growth = Growth(self.fleet, MachineSpec(self.model), self.plan, self.actions)
        self._resized_at = float("-inf")
        for _ in range(min(self.plan.shards, self._most)):
            self._add_shard(NO_REQUIREMENTS)
        return len(self.shards)

    def _add_shard(self, needs: Requirements) -> None:
        self.shards.append(Slot(len(self.shards), MachineSpec(self.model, needs)))
        self.fleet.open_slot(self.shards[-1])

    # What machines report.

    def receive(self, machine: Machine, record: Work, now: float) -> None:
        if isinstance(record, Discovered):
            self._discovered(machine, record)
        elif isinstance(record, End):
            if machine not in self._finishing:
                raise ProtocolError("its end, without having been asked to")
            self._crew.of.pop(machine)
            reason = EndReason.STOPPED if self.stopping else EndReason.FINISHED
            self.fleet.close_slot(self.shards[machine.slot], reason, now, may_keep=True)
        elif record.worker >= len(self._crew.of.get(machine, ())):
            raise ProtocolError("a record of a worker that it does not have")
        elif not self.stopping:
            worker = self._crew.of[machine][record.worker]
            match record:
                case Result():
                    self._result(worker, record)
                case Collected():
                    self._collected(worker, record)
                case Started():
                    worker.started_at = now
                case Yielded():
                    self._helping.yielded(worker, record, now)
                case Idle():
                    self._idle(worker, now)

    def _discovered(self, machine: Machine, record: Discovered) -> None:
        if machine in self._crew.of:
            raise ProtocolError("its list of files twice")
        # The first machine's collection is the truth, and the others must be able to follow it.
        truth = self.suite.discovered or record
        if lacking := sorted(set(truth.files) - set(record.files)):
            raise ProtocolError(
                f"other test files than the first machine: not {abbreviate(lacking)}"
            )
        self._crew.of[machine] = [Worker(machine, index) for index in range(record.workers)]
        if self.suite.discovered is None:
            self.suite.discovered = record
            names = [MANY_FILES] if record.files and self.policy.isolate == "none" else record.files
            self.suite.expect(names)
            self._uncollected.extend(names)

    def _collected(self, worker: Worker, record: Collected) -> None:
        if worker.doing is Doing.NOTHING or record.file != worker.file:
            raise ProtocolError("a file that is not its own")
        alone = worker.whole and not worker.asked and worker.started_at is None
        worker.view = view = self.suite.view(record, alone)
        if alone:
            worker.owed = dict.fromkeys(view.file.unfinished())
        if view.to_book is not None:
            worker.keeps_the_rest = True

    def _result(self, worker: Worker, record: Result) -> None:
        position = worker.view.in_book(record.position) if worker.view else None
        if worker.doing is not Doing.RUNNING or position not in worker.owed or not worker.view:
            raise ProtocolError("a test that is not its own")
        assert position is not None
        del worker.owed[position]
        worker.reported += 1
        if self.suite.finish(worker.view, record, worker.machine):
            self._pace.note(worker.view.file, position, record)
        else:
            needs = worker.needs.joined(Requirements(exclusive=record.crowded))
            again = Piece(worker.view.file, (position,))
            self._backlog.put_first(Task((again,), needs, worker.machine))

    def _idle(self, worker: Worker, now: float) -> None:
        doing, view = worker.doing, worker.view
        if view is None or doing in (Doing.NOTHING, Doing.WAITING_TO_HELP):
            raise ProtocolError("that it was done, without having done anything")
        worker.doing = Doing.NOTHING
        if doing is Doing.OPENING_TO_HELP:
            self._helping.ask_for_tests(worker, view)
        elif doing is Doing.OPENING and view.from_book(worker.owed):
            self._crew.run(worker, list(worker.owed), now)
        elif doing is not Doing.COLLECTING:
            view.file.causes.update(dict.fromkeys(worker.owed, not_collected_again(view)))
            worker.owed = {}

    def machine_lost(self, machine: Machine, suspect_test: bool) -> None:
        self._finishing.discard(machine)
        for worker in self._crew.of.pop(machine, ()):
            for helper, _ in worker.asked:
                helper.doing = Doing.NOTHING
            if worker.doing is Doing.COLLECTING and not self.suite.files[worker.file]:
                self._uncollected.appendleft(worker.file)
            if suspect_test and worker.owed and worker.started_at is not None:
                self._blame_running_test(worker)
            pieces = worker.later
            if worker.owed:
                file = self._crew.file_of(worker)
                untouched = len(worker.owed) == len(file.cases) and worker.whole
                pieces = [Piece(file, None if untouched else tuple(worker.owed)), *pieces]
            if pieces:
                self._backlog.put_first(Task(tuple(pieces), worker.needs))

    def shard_failed(self, shard: Slot, cause: str) -> None:
        if shard.kind.needs == NO_REQUIREMENTS:
            super().shard_failed(shard, cause)
        else:
            self._unmet[shard.kind.needs] = cause

    def _blame_running_test(self, worker: Worker) -> None:
        position, file = next(iter(worker.owed)), self._crew.file_of(worker)
        self._strikes[file.name, position] += 1
        if self._strikes[file.name, position] < 2:
            return
        text = (
            "this test took down two machines, and was not tried on a third. "
            f"The second, {worker.machine.name}, was {worker.machine.end}"
        )
        reports = (
            Report("setup", "passed"),
            Report("call", "failed", message=text),
            Report("teardown", "passed"),
        )
        del worker.owed[position]
        view = View(file, file.cases, None)
        self.suite.finish(view, Result(worker.index, position, reports), worker.machine, final=True)

    # Handing out work.

    def _is_for_another(self, task: Task, machine: Machine | None) -> bool:
        """A failed test runs again on another machine, if one is up."""
        return (
            machine is not None
            and task.failed_on is machine
            and any(
                other is not machine
                and other not in self._finishing
                and self._backlog.suits(self.shards[other.slot], task.needs)
                for other in self._crew.of
            )
        )

    def _give_work(self, worker: Worker, now: float) -> None:
        machine, backlog = worker.machine, self._backlog

        def acceptable(task: Task) -> bool:
            has_room = self._crew.has_room(machine, task.needs)
            return has_room and not self._is_for_another(task, machine)

        if self._uncollected:
            self._crew.assign(worker, self._uncollected.popleft(), Doing.COLLECTING)
            self._crew.send(worker, "collect", file=worker.file)
            worker.collected.add(worker.file)
        elif worker.later:
            self._start(worker, False, now)
        elif task := backlog.next_for(self.shards[machine.slot], acceptable):
            task = backlog.at_hand(task, worker.collected)
            backlog.remove(task)
            worker.later, worker.needs = list(task.pieces), task.needs
            self._start(worker, task.failed_on is not None, now)
        elif self._is_queued:
            self._helping.offer(worker, now)

    def _start(self, worker: Worker, fresh: bool, now: float) -> None:
        piece = worker.later.pop(0)
        if piece.positions is None:
            self._crew.assign(worker, piece.file.name, Doing.RUNNING)
            worker.whole = True
            self._crew.run(worker, list(piece.expand()), now)
        else:
            self._crew.open(worker, piece.file, Doing.OPENING, fresh)
            worker.owed = dict.fromkeys(piece.positions)

    def collection_is_complete(self) -> bool:
        collecting = any(worker.doing is Doing.COLLECTING for worker in self._crew)
        return bool(self.suite.discovered) and not self._uncollected and not collecting

    def _make_queue(self) -> None:
        files = self.suite.collected_files()
        alone = self._most == 1 and len([*self._crew]) == 1
        tasks = make_tasks(files, self.plan, self.policy.failed_first, alone)
        self._backlog.fill(tasks)
        self._is_queued = True
        self._total_weight = sum(weight_of(task, self.plan) for task in tasks)
        self._helping.fixed_groups = shared_groups(files)
        self._pace = Pace(files, self.plan)
        tests = sum(len(file.cases) for file in files)
        while not self.plan.grows_to and len(self.shards) < min(self._most, tests):
            self._add_shard(NO_REQUIREMENTS)

    def _resize(self, now: float) -> None:
        backlog, self._resized_at = self._backlog, now
        shards = [shard for shard in self.shards if shard.kind.needs == NO_REQUIREMENTS]
        first_tests = [
            now - worker.started_at
            for worker in self._crew
            if worker.started_at and worker.owed and not worker.reported
        ]
        # The tests that one more ordinary machine could take.
        owners = self._helping.owners_for(Slot(-1, MachineSpec(self.model)))
        free = sum(owner.spare_tests() for owner in owners)
        for needs in backlog.needs():
            tasks = backlog.tasks(needs) if needs.hardware == NO_REQUIREMENTS else ()
            free += sum(len(piece.expand()) for task in tasks for piece in task.pieces)
        for _ in range(self._growth.step(shards, self._pace, first_tests, free, now)):
            self._add_shard(NO_REQUIREMENTS)

    def step(self, now: float) -> None:
        if not self.stopping:
            if not self._is_queued and self.suite.is_collected:
                self._make_queue()
            for worker in self._crew:
                if worker.is_free and worker.machine not in self._finishing:
                    self._give_work(worker, now)
        for shard in self.open_shards():
            self._release_if_idle(shard, now)
        if self._is_queued and not self.stopping:
            for needs in sorted(self._backlog.needs(), reverse=True):
                self._find_a_machine(needs)
            if now >= self._resized_at + _RESIZE_EVERY_S:
                self._resize(now)

    def _find_a_machine(self, needs: Requirements) -> None:
        backlog = self._backlog
        hardware, tasks = needs.hardware, backlog.tasks(needs)
        if any(backlog.suits(shard, needs) for shard in self.open_shards()):
            return
        if hardware == NO_REQUIREMENTS:
            # The shard that had this work has failed, and the others have ended meanwhile.
            ordinary = (shard for shard in self.shards if shard.kind.needs == NO_REQUIREMENTS)
            backlog.any_machine_will_do = not any(map(self.fleet.open_slot, ordinary))
        elif hardware in self._unmet:
            cause = unmet(hardware, self._unmet[hardware])
            while tasks:
                for piece in tasks.pop().pieces:
                    piece.file.causes.update(dict.fromkeys(piece.expand(), cause))
        else:
            share = sum(weight_of(task, self.plan) for task in tasks) / self._total_weight
            tests = sum(len(piece.expand()) for task in tasks for piece in task.pieces)
            text = f"Looking for a machine with {hardware}, for {count(tests, 'test')}."
            self.actions.append(Notice(text))
            machines = max(1, min(int(share * self._most), tests))
            seconds = share * self.plan.seconds / machines or self.plan.demand.seconds
            self.fleet.offers.of(MachineSpec(self.model, hardware)).demand = Demand(
                machines, seconds
            )
            for _ in range(machines):
                self._add_shard(hardware)

    def _is_needed(self, shard: Slot) -> bool:
        backlog, machine = self._backlog, shard.machine
        for worker in self._crew.of.get(machine, ()) if machine else ():
            if worker.later or not worker.is_free:
                return True
        if not self._is_queued:
            return True
        if backlog.next_for(shard, lambda t: not self._is_for_another(t, machine)):
            return True
        soon_running = (worker for worker in self._crew if worker.doing is Doing.OPENING)
        return any(self._helping.owners_for(shard)) or any(
            backlog.suits(shard, worker.needs) for worker in soon_running
        )

    def _release_if_idle(self, shard: Slot, now: float) -> None:
        machine = shard.machine
        if machine in self._finishing or (not self.stopping and self._is_needed(shard)):
            return
        if machine and machine in self._crew.of:
            self._finishing.add(machine)
            if self.stopping:
                self.actions.append(Send(machine.number, {"do": "stop"}))
            self.actions.append(Send(machine.number, {"do": "finish"}))
        else:
            reason = EndReason.STOPPED if self.stopping else EndReason.NOT_NEEDED
            self.fleet.close_slot(shard, reason, now, may_keep=True)

    def stop(self, now: float) -> None:
        self.stopping = True
