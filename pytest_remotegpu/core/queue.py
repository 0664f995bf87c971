"""Scheduling on a live link: one queue, from which idle workers take, or from each other."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator

from ..agent.listing import MANY_FILES, to_ranges
from ..errors import Misbehaviour
from .backlog import Backlog
from .fleet import Shard
from .model import Kind, Machine, Notice, Send
from .pace import Pace
from .pieces import (
    Piece,
    Task,
    choose_tail,
    long_cases_first,
    make_tasks,
    shared_groups,
    weigher,
    weight_of,
)
from .ranking import Demand
from .records import (
    NO_NEEDS,
    Collected,
    Discovered,
    End,
    Idle,
    Needs,
    Report,
    Result,
    Started,
    Work,
    Yielded,
)
from .scheduler import Scheduler, not_collected_again, unmet
from .sizing import Growth
from .suite import File, View
from .text import count, some
from .workers import Doing, Worker

# A file that ends sooner than this is left in one process, with its fixtures.
_LEAST_TIME_TO_SPLIT_S = 1.0
_RESIZE_EVERY_S = 2.0


class QueueScheduler(Scheduler):
    def begin(self, most_machines: int) -> int:
        self._most = min(self.plan.most_shards, most_machines)
        self._workers: dict[Machine, list[Worker]] = {}
        self._finishing: set[Machine] = set()
        self._uncollected: deque[str] = deque()
        self._backlog: Backlog | None = None
        # By the hardware that markers ask for: why no machine can be had.
        self._unmet: dict[Needs, str] = {}
        self._fixed_groups: set[str] = set()
        self._cannot_help: set[tuple[Machine, str]] = set()
        self._strikes: Counter[tuple[str, int]] = Counter()
        self._growth = Growth(self.fleet, Kind(self.model), self.plan, self.actions)
        self._resized_at = float("-inf")
        for _ in range(min(self.plan.shards, self._most)):
            self._add_shard(NO_NEEDS)
        return len(self.shards)

    def _add_shard(self, needs: Needs) -> None:
        self.shards.append(Shard(len(self.shards), Kind(self.model, needs)))
        self.fleet.open_shard(self.shards[-1])

    def _all_workers(self) -> list[Worker]:
        return [worker for workers in self._workers.values() for worker in workers]

    def _send(self, worker: Worker, action: str, **fields: object) -> None:
        self.actions.append(Send(worker.machine, {"do": action, "w": worker.index, **fields}))

    def _file(self, worker: Worker) -> File:
        file = self.suite.files[worker.file]
        assert file
        return file

    # What machines report.

    def receive(self, machine: Machine, record: Work, now: float) -> None:
        if isinstance(record, Discovered):
            self._discovered(machine, record)
        elif isinstance(record, End):
            if machine not in self._finishing:
                raise Misbehaviour("its end, without having been asked to")
            self._workers.pop(machine)
            fate = "stopped" if self.stopping else "finished"
            self.fleet.close_shard(self.shards[machine.shard], fate, now, may_keep=True)
        elif record.worker >= len(self._workers.get(machine, ())):
            raise Misbehaviour("a record of a worker that it does not have")
        elif not self.stopping:
            worker = self._workers[machine][record.worker]
            match record:
                case Result():
                    self._result(worker, record)
                case Collected():
                    self._collected(worker, record)
                case Started():
                    worker.started_at = now
                case Yielded():
                    self._yielded(worker, record, now)
                case Idle():
                    self._idle(worker, now)

    def _discovered(self, machine: Machine, record: Discovered) -> None:
        if machine in self._workers:
            raise Misbehaviour("its list of files twice")
        # The first machine's collection is the truth, and the others must be able to follow it.
        truth = self.suite.discovered or record
        if lacking := sorted(set(truth.files) - set(record.files)):
            raise Misbehaviour(f"other test files than the first machine: not {some(lacking)}")
        self._workers[machine] = [Worker(machine, index) for index in range(record.workers)]
        if self.suite.discovered is None:
            self.suite.discovered = record
            names = [MANY_FILES] if record.files and self.policy.isolate == "none" else record.files
            self.suite.expect(names)
            self._uncollected.extend(names)

    def _collected(self, worker: Worker, record: Collected) -> None:
        if worker.doing is Doing.NOTHING or record.file != worker.file:
            raise Misbehaviour("a file that is not its own")
        alone = worker.whole and not worker.asked and worker.started_at is None
        worker.view = view = self.suite.view(record, alone)
        if alone:
            worker.owed = dict.fromkeys(view.file.unfinished())
        if view.to_book is not None:
            worker.keeps_the_rest = True

    def _result(self, worker: Worker, record: Result) -> None:
        position = worker.view.in_book(record.position) if worker.view else None
        if worker.doing is not Doing.RUNNING or position not in worker.owed or not worker.view:
            raise Misbehaviour("a test that is not its own")
        assert position is not None
        del worker.owed[position]
        worker.reported += 1
        if self.suite.finish(worker.view, record, worker.machine):
            self._pace.note(worker.view.file, position, record)
        else:
            needs = worker.needs.joined(Needs(exclusive=record.crowded))
            self._put_back(Task((Piece(worker.view.file, (position,)),), needs, worker.machine))

    def _put_back(self, task: Task) -> None:
        assert self._backlog
        self._backlog.put_first(task)

    def _idle(self, worker: Worker, now: float) -> None:
        doing, view = worker.doing, worker.view
        if view is None or doing in (Doing.NOTHING, Doing.WAITING_TO_HELP):
            raise Misbehaviour("that it was done, without having done anything")
        worker.doing = Doing.NOTHING
        if doing is Doing.OPENING_TO_HELP:
            self._ask_for_tests(worker, view)
        elif doing is Doing.OPENING and view.from_book(worker.owed):
            self._run(worker, list(worker.owed), now)
        elif doing is not Doing.COLLECTING:
            view.file.causes.update(dict.fromkeys(worker.owed, not_collected_again(view)))
            worker.owed = {}

    def machine_lost(self, machine: Machine, suspect_test: bool) -> None:
        self._finishing.discard(machine)
        for worker in self._workers.pop(machine, ()):
            for helper, _ in worker.asked:
                helper.doing = Doing.NOTHING
            if worker.doing is Doing.COLLECTING and not self.suite.files[worker.file]:
                self._uncollected.appendleft(worker.file)
            if suspect_test and worker.owed and worker.started_at is not None:
                self._blame_running_test(worker)
            pieces = worker.later
            if worker.owed:
                file = self._file(worker)
                untouched = len(worker.owed) == len(file.cases) and worker.whole
                pieces = [Piece(file, None if untouched else tuple(worker.owed)), *pieces]
            if pieces:
                self._put_back(Task(tuple(pieces), worker.needs))

    def shard_failed(self, shard: Shard, cause: str) -> None:
        if shard.kind.needs == NO_NEEDS:
            super().shard_failed(shard, cause)
        else:
            self._unmet[shard.kind.needs] = cause

    def _blame_running_test(self, worker: Worker) -> None:
        position, file = next(iter(worker.owed)), self._file(worker)
        self._strikes[file.name, position] += 1
        if self._strikes[file.name, position] < 2:
            return
        text = (
            "this test took down two machines, and was not tried on a third. "
            f"The second, {worker.machine.name}, was {worker.machine.fate}"
        )
        reports = (
            Report("setup", "passed"),
            Report("call", "failed", message=text),
            Report("teardown", "passed"),
        )
        del worker.owed[position]
        view = View(file, file.cases, None)
        self.suite.finish(view, Result(worker.index, position, reports), worker.machine, final=True)

    # Taking over part of a running file.

    def _may_help(self, shard: Shard) -> Iterator[Worker]:
        """The workers that have tests to spare for this shard's machine, now or soon."""
        assert self._backlog
        return (
            owner
            for owner in self._all_workers()
            if owner.spare_tests() > 0
            and self._file(owner).stable
            and (shard.machine, owner.file) not in self._cannot_help
            and self._backlog.suits(shard, owner.needs)
        )

    def _time_left(self, owner: Worker, now: float) -> float:
        """Zero unless it is worth another process."""
        if owner.started_at is None:
            return 0.0
        elapsed = now - owner.started_at
        left = owner.estimate * len(owner.owed) / (len(owner.owed) + owner.reported)
        if elapsed >= _LEAST_TIME_TO_SPLIT_S:
            left = max(left, elapsed / (owner.reported + 1) * len(owner.owed))
        overhead = max(self._file(owner).collect_seconds, _LEAST_TIME_TO_SPLIT_S / 2)
        return left if left > 2 * overhead else 0.0

    def _helpers_opening(self, file: str) -> int:
        return sum(w.doing is Doing.OPENING_TO_HELP and w.file == file for w in self._all_workers())

    def _offer_help(self, helper: Worker, now: float) -> None:
        gains = {
            owner: self._time_left(owner, now) / (1 + self._helpers_opening(owner.file))
            for owner in self._may_help(self.shards[helper.machine.shard])
            if owner.spare_tests() > self._helpers_opening(owner.file)
            and self._has_room(helper.machine, owner.needs)
        }
        if gains and max(gains.values()):
            owner = max(gains, key=gains.__getitem__)
            helper.needs = owner.needs
            self._open(helper, self._file(owner), Doing.OPENING_TO_HELP)

    def _ask_for_tests(self, helper: Worker, view: View) -> None:
        if view.to_book is not None:
            self._cannot_help.add((helper.machine, helper.file))
        owners = [
            owner
            for owner in self._may_help(self.shards[helper.machine.shard])
            if (owner.file, owner.needs) == (helper.file, helper.needs)
            and owner.started_at is not None
        ]
        if not owners:
            return
        owner = max(owners, key=Worker.spare_tests)
        promised = {position for _, positions in owner.asked for position in positions}
        owed = [position for position in owner.owed if position not in promised]
        share = 1 / (2 + self._helpers_opening(helper.file))
        positions = choose_tail(view.file, owed, share, self._fixed_groups, self.plan)
        if positions:
            helper.doing = Doing.WAITING_TO_HELP
            owner.asked.append((helper, positions))
            self._send(owner, "yield", positions=to_ranges(positions))
        else:
            owner.keeps_the_rest = True

    def _yielded(self, owner: Worker, record: Yielded, now: float) -> None:
        if not owner.asked:
            raise Misbehaviour("tests that nobody asked for")
        helper, asked = owner.asked[0]
        given = sorted(set(record.positions))
        if not set(asked).intersection(owner.owed).issuperset(given):
            raise Misbehaviour("tests that are not its own")
        owner.asked.popleft()
        helper.doing = Doing.NOTHING
        if not given:
            owner.keeps_the_rest = bool(owner.owed) and asked[-1] in owner.owed
            return
        owner.estimate *= 1 - len(given) / (len(owner.owed) + owner.reported)
        owner.whole = False
        for position in given:
            del owner.owed[position]
        if helper.machine in self._workers:
            self._run(helper, long_cases_first(self._file(owner), given, self.plan), now)
        else:
            self._put_back(Task((Piece(self._file(owner), tuple(given)),), helper.needs))

    # Handing out work.

    def _assign(self, worker: Worker, file: str, doing: Doing) -> None:
        worker.doing, worker.file, worker.view = doing, file, None
        worker.whole, worker.keeps_the_rest, worker.started_at = False, False, None

    def _open(self, worker: Worker, file: File, doing: Doing, fresh: bool = False) -> None:
        self._assign(worker, file.name, doing)
        self._order(worker, "open", fresh=fresh)

    def _order(self, worker: Worker, action: str, **fields: object) -> None:
        file, needs = self._file(worker), worker.needs
        alone = needs.cards if needs.alone else 0
        self._send(worker, action, file=file.name, digest=file.digest, alone=alone, **fields)

    def _run(self, worker: Worker, positions: list[int], now: float) -> None:
        """Run these tests in the worker's open process, or else the whole file in a new one."""
        file = self._file(worker)
        worker.doing, worker.owed, worker.reported = Doing.RUNNING, dict.fromkeys(positions), 0
        recorded = file.cases[positions[0]].nodeid in self.plan.durations
        worker.estimate = sum(map(weigher(file, self.plan), positions)) if recorded else 0.0
        worker.machine.phases.setdefault("testing", now)
        part = {"positions": to_ranges(worker.view.from_book(positions))} if worker.view else {}
        self._order(worker, "run", **part)

    def _has_room(self, machine: Machine, needs: Needs) -> bool:
        busy = [w for w in self._workers[machine] if w.doing is not Doing.NOTHING or w.later]
        return not (busy and (needs.alone or any(worker.needs.alone for worker in busy)))

    def _is_for_another(self, task: Task, machine: Machine | None) -> bool:
        """A failed test runs again on another machine, if one is up."""
        return (
            machine is not None
            and task.failed_on is machine
            and any(
                other is not machine
                and other not in self._finishing
                and self._backlog
                and self._backlog.suits(self.shards[other.shard], task.needs)
                for other in self._workers
            )
        )

    def _give_work(self, worker: Worker, now: float) -> None:
        machine, backlog = worker.machine, self._backlog

        def acceptable(task: Task) -> bool:
            return self._has_room(machine, task.needs) and not self._is_for_another(task, machine)

        if self._uncollected:
            self._assign(worker, self._uncollected.popleft(), Doing.COLLECTING)
            self._send(worker, "collect", file=worker.file)
            worker.collected.add(worker.file)
        elif worker.later:
            self._start(worker, False, now)
        elif backlog and (task := backlog.next_for(self.shards[machine.shard], acceptable)):
            task = backlog.at_hand(task, worker.collected)
            backlog.remove(task)
            worker.later, worker.needs = list(task.pieces), task.needs
            self._start(worker, task.failed_on is not None, now)
        elif backlog:
            self._offer_help(worker, now)

    def _start(self, worker: Worker, fresh: bool, now: float) -> None:
        piece = worker.later.pop(0)
        if piece.positions is None:
            self._assign(worker, piece.file.name, Doing.RUNNING)
            worker.whole = True
            self._run(worker, list(piece.expand()), now)
        else:
            self._open(worker, piece.file, Doing.OPENING, fresh)
            worker.owed = dict.fromkeys(piece.positions)

    def collection_is_complete(self) -> bool:
        collecting = any(worker.doing is Doing.COLLECTING for worker in self._all_workers())
        return bool(self.suite.discovered) and not self._uncollected and not collecting

    def _make_queue(self) -> None:
        files = self.suite.collected_files()
        alone = self._most == 1 and len(self._all_workers()) == 1
        tasks = make_tasks(files, self.plan, self.policy.failed_first, alone)
        self._backlog = Backlog(tasks)
        self._total_weight = sum(weight_of(task, self.plan) for task in tasks)
        self._fixed_groups = shared_groups(files)
        self._pace = Pace(files, self.plan)
        tests = sum(len(file.cases) for file in files)
        while not self.plan.grows_to and len(self.shards) < min(self._most, tests):
            self._add_shard(NO_NEEDS)

    def _resize(self, backlog: Backlog, now: float) -> None:
        self._resized_at = now
        shards = [shard for shard in self.shards if shard.kind.needs == NO_NEEDS]
        first_tests = [
            now - worker.started_at
            for worker in self._all_workers()
            if worker.started_at and worker.owed and not worker.reported
        ]
        # The tests that one more ordinary machine could take.
        free = sum(owner.spare_tests() for owner in self._may_help(Shard(-1, Kind(self.model))))
        for needs in backlog.needs():
            tasks = backlog.tasks(needs) if needs.hardware == NO_NEEDS else ()
            free += sum(len(piece.expand()) for task in tasks for piece in task.pieces)
        for _ in range(self._growth.step(shards, self._pace, first_tests, free, now)):
            self._add_shard(NO_NEEDS)

    def step(self, now: float) -> None:
        if not self.stopping:
            if self._backlog is None and self.suite.is_collected:
                self._make_queue()
            for worker in self._all_workers():
                if worker.is_free and worker.machine not in self._finishing:
                    self._give_work(worker, now)
        for shard in self.open_shards():
            self._release_if_idle(shard, now)
        if self._backlog and not self.stopping:
            for needs in sorted(self._backlog.needs(), reverse=True):
                self._find_a_machine(self._backlog, needs)
            if now >= self._resized_at + _RESIZE_EVERY_S:
                self._resize(self._backlog, now)

    def _find_a_machine(self, backlog: Backlog, needs: Needs) -> None:
        hardware, tasks = needs.hardware, backlog.tasks(needs)
        if any(backlog.suits(shard, needs) for shard in self.open_shards()):
            return
        if hardware == NO_NEEDS:
            # The shard that had this work has failed, and the others have ended meanwhile.
            ordinary = (shard for shard in self.shards if shard.kind.needs == NO_NEEDS)
            backlog.any_machine_will_do = not any(map(self.fleet.open_shard, ordinary))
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
            self.fleet.market.shelf(Kind(self.model, hardware)).demand = Demand(machines, seconds)
            for _ in range(machines):
                self._add_shard(hardware)

    def _is_needed(self, shard: Shard) -> bool:
        backlog, machine = self._backlog, shard.machine
        for worker in self._workers.get(machine, ()) if machine else ():
            if worker.later or not worker.is_free:
                return True
        if not backlog or backlog.next_for(shard, lambda t: not self._is_for_another(t, machine)):
            return True
        soon_running = (worker for worker in self._all_workers() if worker.doing is Doing.OPENING)
        return any(self._may_help(shard)) or any(
            backlog.suits(shard, worker.needs) for worker in soon_running
        )

    def _release_if_idle(self, shard: Shard, now: float) -> None:
        machine = shard.machine
        if machine in self._finishing or (not self.stopping and self._is_needed(shard)):
            return
        if machine and machine in self._workers:
            self._finishing.add(machine)
            if self.stopping:
                self.actions.append(Send(machine, {"do": "stop"}))
            self.actions.append(Send(machine, {"do": "finish"}))
        else:
            fate = "stopped" if self.stopping else "not needed"
            self.fleet.close_shard(shard, fate, now, may_keep=True)

    def stop(self, now: float) -> None:
        self.stopping = True
