"""Stand-ins for the agent: they follow its protocol, and their tests only take time."""

from collections import deque

from pytest_remotegpu.core import records
from pytest_remotegpu.core.records import NO_REQUIREMENTS, Gpu, Item, Listing, Report
from pytest_remotegpu.protocol.ids import digest, from_ranges, shard_of
from pytest_remotegpu.protocol.requirements import fits


def cards(offer):
    return (Gpu(offer.gpu, offer.vram_gb * 1024, offer.capability),) * offer.count


class Agent:
    def __init__(self, world, box):
        self.world, self.box, self.suite = world, box, world.suite
        self.done = set()
        # By worker: whether its order is to be alone on the machine.
        self.busy = {}
        self.shared = False

    def later(self, seconds, action):
        boot = self.box.boots
        self.world.later(seconds, lambda: self.box.works and self.box.boots == boot and action())

    def say(self, *said):
        self.world.deliver(self.box, list(said))

    def start(self):
        self.say(records.Hello(), records.MachineInfo(cards(self.box.offer)))
        if self.box.fault == "bad_gpu":
            self.later(1, lambda: self.say(records.Failed("check", "CUDA error 804", True)))
        elif self.world.strikes("install_fails"):
            self.later(5, lambda: self.say(records.Failed("install", "no wheel", False)))
        else:
            self.later(self.world.random.uniform(1, 20), self.discover)

    def collect(self, worker, file, known=None):
        suffix = f"[{self.world.random.random()}]" if file in self.world.unstable else ""
        ids = [f"{file}::test_{n}{suffix}" for n in range(len(self.suite[file]))]
        reports = (Report("collect", "failed", nodeid=file),) if file == self.world.broken else ()
        cases = tuple(Item(name, needs=self.needs(file, n)) for n, name in enumerate(ids))
        listing = Listing(cases, len(ids), reports=reports)
        found = digest(ids)
        self.say(records.Collected(worker, file, found, None if found == known else listing, 0.5))
        return found

    def needs(self, file, position):
        return self.world.needs.get((file, position), NO_REQUIREMENTS)

    def run_test(self, worker, file, position, then):
        seconds, outcome = self.suite[file][position]
        needs, alone = self.needs(file, position), self.busy.get(worker, True)
        assert fits(needs, cards(self.box.offer)), "a test ran on a machine that does not fit it"
        assert alone or not needs.alone, "an exclusive test ran as an ordinary one"
        crowded = outcome == "hungry" and self.shared and not alone
        if outcome == "hungry":
            outcome = "failed" if crowded else "passed"

        def end():
            if outcome == "kills":
                self.world.lose(self.box, "vanish")
                return
            self.world.executed.append((file, position, self.box, outcome))
            self.done.add((file, position))
            reports = (Report("call", outcome, seconds),)
            self.say(records.Result(worker, position, reports, crowded=crowded))
            then()

        self.later(seconds, end)


class LiveAgent(Agent):
    stopped = False

    def discover(self):
        workers = self.world.random.choice([1, 1, 2])
        self.queues = [deque() for _ in range(workers)]
        self.open = [None] * workers
        self.shared = workers > 1
        self.say(records.Discovered(tuple(self.suite), workers))

    def obey(self, message):
        action, worker = message["do"], message.get("w")
        if action == "stop":
            self.stopped = True
        elif action == "keep":
            self.stopped = True
            self.world.set_deadline(self.box, message["until"])
            self.say(records.Kept("it cannot reach the API" if self.box.is_blocked else ""))
        elif action == "finish":
            self.later(0.5, lambda: self.say(records.End()))
        elif action == "yield":
            given = set(from_ranges(message["positions"])) & set([*self.queues[worker]][2:])
            self.queues[worker] = deque(p for p in self.queues[worker] if p not in given)
            self.say(records.Yielded(worker, tuple(given)))
        else:
            self.later(0.5, lambda: self.work(worker, message))

    def work(self, worker, message):
        file, self.busy[worker] = message["file"], message.get("alone")
        assert len(self.busy) == 1 or not any(self.busy.values()), "it was not alone"
        if self.open[worker] and self.open[worker][0] == file:
            self.say(records.Collected(worker, *self.open[worker], None))
        else:
            self.open[worker] = (file, self.collect(worker, file, message.get("digest")))
        if message["do"] == "run":
            ranges = message.get("positions", [[0, len(self.suite[file])]])
            self.queues[worker] = deque(from_ranges(ranges))
            self.say(records.Started(worker))
        if message["do"] != "open":
            self.open[worker] = None
        self.run_next(worker, file)

    def run_next(self, worker, file):
        def finished():
            self.queues[worker].popleft()
            self.run_next(worker, file)

        if self.queues[worker] and not self.stopped:
            self.run_test(worker, file, self.queues[worker][0], finished)
        elif not self.stopped:
            del self.busy[worker]
            self.say(records.Idle(worker))


class RecordedAgent(Agent):
    def discover(self):
        share = self.box.assignment
        if self.world.faults and self.world.random.random() < 0.3:  # What is done did not fit.
            share = {**share, "files_done": [], "tests_done": {}}
        self.say(records.Discovered(tuple(self.suite)))
        pins = dict(share["pins"])
        files = [f for f in self.suite if shard_of(f, share["shards"], pins) == share["shard"]]
        if digest(files) == share["files_digest"]:
            done = from_ranges(share["files_done"])
            files = [file for index, file in enumerate(files) if index not in done]
        digests = {file: self.collect(0, file) for file in files}
        if self.world.broken in files:
            files = []
        steps = deque()
        for file in files:
            skipped = from_ranges(share["tests_done"].get(digests[file], []))
            waiting = [p for p in range(len(self.suite[file])) if p not in skipped]
            waiting = [p for p in waiting if (file, p) not in self.done]
            waiting = [p for p in waiting if fits(self.needs(file, p), cards(self.box.offer))]
            again = [p for p in waiting if self.suite[file][p][1] == "failed"]
            steps.extend((file, p, p == waiting[0]) for p in waiting)
            steps.extend((file, p, True) for p in again * self.world.policy.reruns)
        self.run_next(steps, digests)

    def run_next(self, steps, digests):
        if not steps:
            self.say(records.End())
            self.world.set_deadline(self.box, self.world.now + self.world.limits.lease + 30, True)
            return
        file, position, is_first = steps.popleft()
        if is_first:
            self.collect(0, file, digests[file])
        self.run_test(0, file, position, lambda: self.run_next(steps, digests))
