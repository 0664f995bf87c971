"""Scheduling on a live link: one queue, from which idle workers take, or from each other."""

from __future__ import annotations

import enum
from collections import Counter, deque
from dataclasses import dataclass, field

from ..agent.listing import MANY_FILES, to_ranges
from ..errors import Misbehaviour
from .model import Machine, Send
from .pieces import Piece, Task, choose_tail, make_tasks, shared_groups, weigher
from .records import Collected, Discovered, End, Idle, Report, Result, Started, Work, Yielded
from .scheduler import Scheduler, not_collected_again
from .suite import File, View
from .text import some

# A file that ends sooner than this is left in one process, with its fixtures.
_LEAST_TIME_TO_SPLIT_S = 1.0


class Doing(enum.Enum):
    NOTHING = enum.auto()
    COLLECTING = enum.auto()
    OPENING = enum.auto()  # Collecting again, to run part of a file.
    RUNNING = enum.auto()
    OPENING_TO_HELP = enum.auto()
    WAITING_TO_HELP = enum.auto()


@dataclass(eq=False)
class Worker:
    machine: Machine
    index: int
    doing: Doing = Doing.NOTHING
    file: str = ""
    view: View | None = None
    # The book's positions that it must still report, in order; then the rest of its task.
    owed: dict[int, None] = field(default_factory=dict)
    whole: bool = False
    later: Task = field(default_factory=list)
    started_at: float | None = None
    reported: int = 0
    estimate: float = 0.0
    # Who waits for it to give up which tests.
    asked: deque[tuple[Worker, list[int]]] = field(default_factory=deque)
    keeps_the_rest: bool = False

    def spare_tests(self) -> int:
        if self.doing is not Doing.RUNNING or self.keeps_the_rest:
            return 0
        return len(self.owed) - 2 - sum(len(positions) for _, positions in self.asked)


class QueueScheduler(Scheduler):
    def begin(self, most_machines: int) -> int:
        self._most = min(self.plan.most_shards, most_machines)
        self._shards = min(self.plan.shards, self._most)
        self._workers: dict[Machine, list[Worker]] = {}
        self._finishing: set[Machine] = set()
        self._uncollected: deque[str] = deque()
        self._tasks: deque[Task] | None = None
        self._fixed_groups: set[str] = set()
        self._cannot_help: set[tuple[Machine, str]] = set()
        self._strikes: Counter[tuple[str, int]] = Counter()
        for shard in range(self._shards):
            self.fleet.open_shard(shard)
        return self._shards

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
            self.fleet.close_shard(machine.shard, "stopped" if self.stopping else "finished", now)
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
        del worker.owed[position]
        worker.reported += 1
        self.suite.finish(worker.view, record, worker.machine)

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
            task = worker.later
            if worker.owed:
                file = self._file(worker)
                untouched = len(worker.owed) == len(file.cases) and worker.whole
                task = [Piece(file, None if untouched else tuple(worker.owed)), *task]
            if task and self._tasks is not None:
                self._tasks.appendleft(task)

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
        self.suite.finish(view, Result(worker.index, position, reports), worker.machine)

    # Taking over part of a running file.

    def _may_help(self, machine: Machine | None) -> list[Worker]:
        """The workers that have tests to spare for this machine, now or soon."""
        return [
            owner
            for owner in self._all_workers()
            if owner.spare_tests() > 0
            and self._file(owner).stable
            and (machine, owner.file) not in self._cannot_help
        ]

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
            for owner in self._may_help(helper.machine)
            if owner.spare_tests() > self._helpers_opening(owner.file)
        }
        if gains and max(gains.values()):
            self._open(helper, self._file(max(gains, key=gains.__getitem__)), Doing.OPENING_TO_HELP)

    def _ask_for_tests(self, helper: Worker, view: View) -> None:
        if view.to_book is not None:
            self._cannot_help.add((helper.machine, helper.file))
        owners = [
            owner
            for owner in self._may_help(helper.machine)
            if owner.file == helper.file and owner.started_at is not None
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
            self._run(helper, given, now)
        else:
            assert self._tasks is not None
            self._tasks.appendleft([Piece(self._file(owner), tuple(given))])

    # Handing out work.

    def _assign(self, worker: Worker, file: str, doing: Doing) -> None:
        worker.doing, worker.file, worker.view = doing, file, None
        worker.whole, worker.keeps_the_rest, worker.started_at = False, False, None

    def _open(self, worker: Worker, file: File, doing: Doing) -> None:
        self._assign(worker, file.name, doing)
        self._send(worker, "open", file=file.name, digest=file.digest)

    def _run(self, worker: Worker, positions: list[int], now: float) -> None:
        """Run these tests in the worker's open process, or else the whole file in a new one."""
        file = self._file(worker)
        worker.doing, worker.owed, worker.reported = Doing.RUNNING, dict.fromkeys(positions), 0
        recorded = file.cases[positions[0]].nodeid in self.plan.durations
        worker.estimate = sum(map(weigher(file, self.plan), positions)) if recorded else 0.0
        worker.machine.phases.setdefault("testing", now)
        part = {"positions": to_ranges(worker.view.from_book(positions))} if worker.view else {}
        self._send(worker, "run", file=file.name, digest=file.digest, **part)

    def _give_work(self, worker: Worker, now: float) -> None:
        if self._uncollected:
            self._assign(worker, self._uncollected.popleft(), Doing.COLLECTING)
            self._send(worker, "collect", file=worker.file)
        elif worker.later or self._tasks:
            piece, *worker.later = worker.later or (self._tasks or deque()).popleft()
            if piece.positions is None:
                self._assign(worker, piece.file.name, Doing.RUNNING)
                worker.whole = True
                self._run(worker, list(piece.expand()), now)
            else:
                self._open(worker, piece.file, Doing.OPENING)
                worker.owed = dict.fromkeys(piece.positions)
        elif self._tasks is not None:
            self._offer_help(worker, now)

    def collection_is_complete(self) -> bool:
        collecting = any(worker.doing is Doing.COLLECTING for worker in self._all_workers())
        return bool(self.suite.discovered) and not self._uncollected and not collecting

    def _make_queue(self) -> None:
        files = self.suite.collected_files()
        alone = self._most == 1 and len(self._all_workers()) == 1
        self._tasks = deque(make_tasks(files, self.plan, self.policy.failed_first, alone))
        self._fixed_groups = shared_groups(files)
        while self._shards < min(self._most, sum(len(file.cases) for file in files)):
            self.fleet.open_shard(self._shards)
            self._shards += 1

    def step(self, now: float) -> None:
        if not self.stopping:
            if self._tasks is None and self.suite.is_collected:
                self._make_queue()
            for worker in self._all_workers():
                free = worker.doing is Doing.NOTHING and not worker.asked
                if free and worker.machine not in self._finishing:
                    self._give_work(worker, now)
        for shard in self.fleet.open_shards():
            self._release_if_idle(shard, now)
        if (
            not self.stopping
            and (self._tasks or self._uncollected)
            and not self.fleet.open_shards()
        ):
            # The shard that had this work has failed, and the others have ended meanwhile.
            any(self.fleet.open_shard(shard) for shard in range(self._shards))

    def _release_if_idle(self, shard: int, now: float) -> None:
        machine = self.fleet.machine_of(shard)
        if machine in self._finishing:
            return
        if not self.stopping:
            if self._tasks is None or self._tasks:
                return
            workers = self._workers.get(machine, ()) if machine else ()
            if any(worker.doing is not Doing.NOTHING or worker.asked for worker in workers):
                return
            soon_running = any(worker.doing is Doing.OPENING for worker in self._all_workers())
            if soon_running or self._may_help(machine):
                return
        if machine and machine in self._workers:
            self._finishing.add(machine)
            if self.stopping:
                self.actions.append(Send(machine, {"do": "stop"}))
            self.actions.append(Send(machine, {"do": "finish"}))
        else:
            self.fleet.close_shard(shard, "stopped" if self.stopping else "not needed", now)

    def stop(self, now: float) -> None:
        self.stopping = True
