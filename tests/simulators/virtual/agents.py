"""A stand-in for the daemon and its processes: it obeys real commands, and writes real events.

Its tests only take time. Everything that decides is the code that ships: the controller's
scheduler on a live link, and `ShardRunner` on the logs link.
"""

from collections import deque
from dataclasses import dataclass, field

from pytest_remotegpu.core.decode import Validator
from pytest_remotegpu.core.records import Gpu
from pytest_remotegpu.protocol.ids import digest, from_ranges, to_ranges
from pytest_remotegpu.protocol.items import abbreviate_rows
from pytest_remotegpu.protocol.journal import dump
from pytest_remotegpu.protocol.requirements import NO_REQUIREMENTS, fits
from pytest_remotegpu.scheduling.shard import ShardRunner, finished_ids


def gpus(offer):
    return (Gpu(offer.gpu, offer.vram_gb * 1024, offer.capability),) * offer.count


@dataclass(eq=False)
class Process:
    alone: int
    # By index: each test's file and position in it.
    tests: list = None
    digest: str = ""
    queue: deque = field(default_factory=deque)
    last: bool = False
    running: bool = False
    ran: list = field(default_factory=list)


class Agent:
    def __init__(self, world, box):
        self.world, self.box, self.suite = world, box, world.suite
        self.by_file = world.policy.isolate == "file"
        self.validator = Validator("/project", str, 0)
        self.journal = []
        self.runner = None

    def later(self, seconds, action):
        boot = self.box.boots
        self.world.later(seconds, lambda: self.box.works and self.box.boots == boot and action())

    def say(self, t, **fields):
        event = {"t": t, **fields}
        self.journal.append(event)
        if record := self.validator.read(dump(event)):
            self.world.deliver(self.box, [record])
        if self.runner:
            self.later(0, lambda: self.schedule(event))

    def start(self):
        self.stopped = self.finishing = False
        self.listed, self.rows = {}, []
        if shard := self.box.assignment:
            self.schedule_itself(shard)
        if not any(event["t"] == "end" for event in self.journal):
            self.say("hello")
            self.say("machine", root="", gpus=gpus(self.box.offer))
            self.set_up()

    def set_up(self):
        if self.box.fault == "bad_gpu":
            self.later(1, lambda: self.say("failed", step="check", text="error 804", host=True))
        elif self.world.strikes("install_fails"):
            self.later(5, lambda: self.say("failed", step="install", text="no wheel", host=False))
        else:
            self.later(self.world.random.uniform(1, 20), self.get_ready)

    def get_ready(self):
        workers = self.world.random.choice([1, 1, 2, 3])
        self.processes, self.inboxes = [None] * workers, [deque() for _ in range(workers)]
        if self.by_file:
            self.say("part", w=0, of="files", values=list(self.suite))
        self.say("ready", workers=workers, header=[], skipped_files=0, status=None)

    # On the logs link.

    def schedule_itself(self, shard):
        world, policy = self.world, self.world.policy
        if world.faults and world.random.random() < 0.3:  # What is done did not fit.
            shard = {**shard, "files_done": [], "tests_done": {}}
        job = {"isolate": policy.isolate, "reruns": policy.reruns, "maxfail": policy.maxfail}
        self.runner = ShardRunner(
            {**job, "collect_only": False, "despite_errors": False}, shard, self.obey
        )
        self.runner.done_ids = finished_ids(self.journal)
        self.tick()

    def schedule(self, event):
        self.runner.handle(event, self.world.now)
        self.runner.step(self.world.now)

    def tick(self):
        if not self.runner.is_over:
            self.runner.step(self.world.now)
            self.later(3, self.tick)

    # Commands.

    def obey(self, command):
        if command["do"] == "stop":
            self.stopped = True
        elif command["do"] == "keep":
            self.stopped = True
            self.world.set_deadline(self.box, command["until"])
            self.say("kept", obstacle="it cannot reach the API" if self.box.is_blocked else "")
        elif command["do"] == "finish":
            self.stopped = True
            self.later(0.5, self.finish)
        else:
            self.inboxes[command["w"]].append(command)
            self.later(0, lambda: self.work(command["w"]))

    def finish(self):
        self.say("end")
        if self.runner:
            self.world.set_deadline(self.box, self.world.now + self.world.limits.lease + 30, True)

    def work(self, worker):
        inbox = self.inboxes[worker]
        while inbox and not self.stopped:
            process = self.processes[worker]
            if process and process.tests is None:
                return
            command = inbox.popleft()
            if command["do"] == "collect":
                self.spawn(worker, command)
            elif process and command["do"] == "steal":
                kept = 2 if process.running else 1
                given = [process.queue.pop() for _ in range(len(process.queue) - kept)][::-1]
                process.last &= not given
                self.say("released", w=worker, tests=to_ranges(given))
            elif process and command["digest"] == process.digest:
                assert not process.last, "tests came after the last"
                process.queue += from_ranges(command["tests"])
                process.last = command["last"]
        self.advance(worker)

    def spawn(self, worker, command):
        assert not self.processes[worker], "a worker has two processes"
        others = list(filter(None, self.processes))
        assert not (others and (command["alone"] or others[0].alone)), "it was not alone"
        self.processes[worker] = Process(command["alone"])
        self.later(0.5, lambda: self.collect(worker, command))

    def row(self, file, position):
        world = self.world
        suffix = f"[{world.random.random()}]" if (file, position) in world.unstable else ""
        extra = {
            "needs": world.needs.get((file, position)),
            "ties": world.ties.get((file, position)),
        }
        return [f"{file}::test_{position}{suffix}", 0, {k: v for k, v in extra.items() if v}]

    def collect(self, worker, command):
        world, process, scope = self.world, self.processes[worker], command["file"]
        files = [scope] if scope else list(self.suite)
        process.tests = [(file, n) for file in files for n in range(len(self.suite[file]))]
        process.tests.sort(key=world.order.__getitem__)
        rows = [self.row(*test) for test in process.tests]
        process.digest = digest(row[0] for row in rows)
        listing = {}
        if process.digest not in (command["known"], self.listed.get(scope)):
            self.listed[scope] = process.digest
            self.say("part", w=worker, of="rows", values=abbreviate_rows(rows, self.rows))
            self.rows = [] if scope else rows
            if world.broken in files:
                error = {"when": "collect", "outcome": "failed", "nodeid": world.broken}
                self.say("part", w=worker, of="reports", values=[error])
            listing["listing"] = {"count": len(rows), "deselected": 0, "header": [], "notes": []}
        self.say("collected", w=worker, file=scope, digest=process.digest, ends=False, **listing)
        process.last = command["only"]
        self.work(worker)

    # Tests.

    def advance(self, worker):
        process = self.processes[worker]
        if not process or process.tests is None or process.running or self.stopped:
            return
        if len(process.queue) > 1 or (process.queue and process.last):
            self.run_test(worker, process)
        elif process.last:
            self.end(worker)

    def end(self, worker):
        self.processes[worker] = None
        self.say("ended", w=worker, status=None, left_out=[])

    def run_test(self, worker, process):
        world, index = self.world, process.queue[0]
        file, position = test = process.tests[index]
        seconds, outcome = self.suite[file][position]
        needs = world.needs.get(test, NO_REQUIREMENTS)
        is_shared = len(self.processes) > 1 and not process.alone
        assert fits(needs, gpus(self.box.offer)), "a test ran on a machine that does not fit it"
        assert not (needs.alone and is_shared), "an exclusive test ran as an ordinary one"
        assert all(world.order[each] < world.order[test] for each in process.ran), "out of order"
        crowded = outcome == "hungry" and is_shared
        if outcome == "hungry":
            outcome = "failed" if crowded else "passed"

        def finish():
            if outcome == "kills":
                world.lose(self.box, "vanish")
                return
            if self.stopped:
                return
            world.executed.append((file, position, self.box, outcome, list(process.ran)))
            flags = {"crowded": crowded, "fatal": outcome == "crashes", "cold": not process.ran}
            process.ran.append(test)
            process.queue.popleft()
            process.running = False
            verdict = "passed" if outcome == "passed" else "failed"
            report = {"when": "call", "outcome": verdict, "ms": round(seconds * 1000)}
            self.say("part", w=worker, of="reports", values=[report])
            self.say("result", w=worker, i=index, **{name: True for name in flags if flags[name]})
            # A process may also have grown too large.
            if outcome == "crashes" or (world.grows and world.random.random() < 0.2):
                self.end(worker)
            self.work(worker)

        process.running = True
        self.later(seconds, finish)
