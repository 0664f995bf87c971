"""The scheduler, over workers whose tests only take time on a virtual clock."""

import itertools
from collections import deque
from dataclasses import dataclass, field

import pytest

from pytest_remotegpu.protocol.ids import file_of, from_ranges
from pytest_remotegpu.protocol.items import Item
from pytest_remotegpu.scheduling.suite import Attempt, Suite, Unexpected
from pytest_remotegpu.scheduling.workers import Host
from pytest_remotegpu.scheduling.worksteal import Scheduler

TICK = 0.01


@dataclass
class Process:
    scope: str
    ready_at: float
    last: bool
    items: list = None
    queue: deque = field(default_factory=deque)
    ends_at: float = None
    ran: list = field(default_factory=list)


class Bench:
    """`seconds` has each test's length by its id, in pytest's order."""

    def __init__(self, seconds, workers, *, history=False, ties=(), by_file=False, collect_s=0.2):
        self.seconds, self.ties, self.collect_s = seconds, dict(ties), collect_s
        self.now, self.current, self.processes, self.inbox = 0.0, {}, [], deque()
        self.suite = Suite(0, lambda *_: None)
        durations = seconds if history else {}
        self.scheduler = Scheduler(self.suite, lambda *sent: self.inbox.append(sent), durations, {})
        files = list(dict.fromkeys(map(file_of, seconds))) if by_file else None
        self.scheduler.add_host(Host(workers, (), None), files, 0.0)

    def obey(self, worker, command):
        process = self.current.get(worker)
        if command["do"] == "collect":
            process = Process(command["file"], self.now + self.collect_s, command["only"])
            self.current[worker] = process
            self.processes.append(process)
        elif process and command["do"] == "run":
            process.queue += from_ranges(command["tests"])
            process.last = command["last"]
        elif process:
            given = [process.queue.pop() for _ in range(len(process.queue) - 2)][::-1]
            process.last &= not given
            self.scheduler.released(worker, given, self.now)

    def advance(self, worker, process):
        scheduler = self.scheduler
        if process.items is None and self.now >= process.ready_at:
            ids = [each for each in self.seconds if process.scope in (None, file_of(each))]
            process.items = [Item(each, ties=self.ties.get(each, ())) for each in ids]
            scheduler.collected(worker, process.scope, "digest", process.items, self.now)
        if process.ends_at is not None and self.now >= process.ends_at - 1e-9:
            index, process.ends_at = process.queue.popleft(), None
            process.ran.append(process.items[index].nodeid)
            scheduler.finished(worker, index, Attempt(), self.now)
        if process.items is not None and process.ends_at is None:
            if len(process.queue) > (not process.last):
                process.ends_at = self.now + self.seconds[process.items[process.queue[0]].nodeid]
            elif process.last:
                del self.current[worker]
                scheduler.ended(worker, [])

    def tick(self):
        scheduler = self.scheduler
        while self.inbox:
            self.obey(*self.inbox.popleft())
        for worker, process in list(self.current.items()):
            self.advance(worker, process)
        if not scheduler.wanted and all(self.suite.references.values()):
            scheduler.begin(lambda test: True)
        scheduler.step(self.now)
        self.now += TICK

    def play(self):
        """Returns what each process has run, having checked that all ran once and in order."""
        while self.scheduler.is_needed(self.scheduler.hosts[0]):
            self.tick()
            assert self.now < 1000
        runs = [process.ran for process in self.processes if process.ran]
        order = {nodeid: index for index, nodeid in enumerate(self.seconds)}
        assert sorted(itertools.chain(*runs), key=order.get) == list(order)
        assert all(ran == sorted(ran, key=order.get) for ran in runs)
        return runs


def files(**lengths):
    return {f"{name}::t{n}": s for name, each in lengths.items() for n, s in enumerate(each)}


def homes(runs, prefix):
    return sum(any(nodeid.startswith(prefix) for nodeid in ran) for ran in runs)


def test_one_worker_gets_the_whole_suite_in_one_command():
    bench = Bench(files(a=[0.1] * 3, b=[2] * 3, c=[0.1]), 1, history=True)
    while not any(command["do"] == "run" for _, command in bench.inbox):
        bench.tick()
    ((_, command),) = bench.inbox
    assert (command["tests"], command["last"]) == ([[0, 7]], True)
    assert len(bench.play()) == 1


@pytest.mark.parametrize("history", [False, True])
def test_short_files_stay_whole_and_each_worker_keeps_its_process(history):
    seconds = files(**{f"f{n:02}": [0.05] * 8 for n in range(30)})
    bench = Bench(seconds, 3, history=history)
    runs = bench.play()
    assert len(runs) == 3
    assert {homes(runs, f"f{n:02}") for n in range(30)} == {1}
    assert bench.now < 12 / 3 + 0.8


@pytest.mark.parametrize(("history", "most"), [(False, 11.8), (True, 10.6)])
def test_one_long_file_is_shared_without_a_second_process_for_anyone(history, most):
    bench = Bench(files(a=[0.1] * 400), 4, history=history)
    assert len(bench.play()) == 4
    assert bench.now < most


def test_a_worker_that_has_passed_a_long_file_takes_one_new_process_to_go_back():
    bench = Bench(files(a=[0.1] * 200, z=[0.1] * 5), 2)
    runs = bench.play()
    assert (len(runs), homes(runs, "a")) == (3, 2)
    assert bench.now < 20.5 / 2 + 1.3


def test_a_worker_keeps_its_process_to_help_with_a_later_file():
    runs = Bench(files(a=[0.05] * 5, z=[0.1] * 100), 2).play()
    assert (len(runs), homes(runs, "z")) == (2, 2)


def test_a_long_test_at_the_end_of_the_suite_starts_in_time():
    seconds = files(**{f"f{n:02}": [0.5] for n in range(40)}, z=[9])
    bench = Bench(seconds, 3, history=True)
    bench.play()
    assert bench.now < 11.2


def test_two_long_tests_do_not_wait_for_each_other():
    bench = Bench(files(a=[5], b=[5]), 2)
    bench.play()
    assert bench.now < 5.5


def test_going_back_must_be_worth_a_new_process():
    bench = Bench(files(a=[0.1] * 100, z=[0.1] * 5), 2, collect_s=20)
    assert len(bench.play()) == 2


def test_tied_tests_stay_together_across_files_while_the_rest_is_shared():
    seconds = files(a=[0.1] * 60, b=[0.1] * 60)
    tied = ["a::t3", "a::t50", "b::t10", "b::t59"]
    runs = Bench(seconds, 3, ties=dict.fromkeys(tied, ("group",))).play()
    assert sum(set(tied) <= set(ran) for ran in runs) == 1
    assert homes(runs, "a") > 1


def test_an_order_that_mixes_the_files_does_not_cost_a_process_for_each():
    seconds = {f"f{n}::t[{device}]": 0.02 for device in ("cpu", "cuda") for n in range(20)}
    runs = Bench(seconds, 2).play()
    assert len(runs) == 2
    assert {homes(runs, f"f{n}:") for n in range(20)} == {1}


def test_with_a_process_for_each_file_the_longest_go_first():
    bench = Bench(files(a=[1], b=[9], c=[2], d=[8]), 2, history=True, by_file=True)
    assert {ran[0] for ran in bench.play()[:2]} == {"b::t0", "d::t0"}


def test_a_report_that_does_not_follow_from_the_commands_is_refused():
    bench = Bench(files(a=[5, 5], b=[5, 5]), 2)
    while not all(worker.is_busy for worker in bench.scheduler.workers):
        bench.tick()
    first, _ = bench.scheduler.workers
    for lie in (
        lambda: bench.scheduler.finished(first, 2, Attempt(), 1),
        lambda: bench.scheduler.finished(first, 99, Attempt(), 1),
        lambda: bench.scheduler.released(first, [1], 1),
        lambda: bench.scheduler.collected(first, None, "digest", None, 1),
    ):
        with pytest.raises(Unexpected):
            lie()
