"""A provider, its machines and a controller's loop, with the faults of Vast's contract."""

import heapq
import itertools
import random
from dataclasses import dataclass

from pytest_remotegpu import errors
from pytest_remotegpu.core import model, records
from pytest_remotegpu.core.fleet.labels import Label
from pytest_remotegpu.core.fleet.machine import Machine
from pytest_remotegpu.core.matrix import Stop
from pytest_remotegpu.core.model import NO_MATRIX, Instance, Limits, Offer, Status, Variant
from pytest_remotegpu.core.run import Run
from pytest_remotegpu.core.shards.base import Policy
from pytest_remotegpu.core.shards.plan import PlannedFile, make_plan
from pytest_remotegpu.core.shards.rechecks import RecheckPolicy
from pytest_remotegpu.protocol.items import DEPENDENCY
from pytest_remotegpu.protocol.requirements import Requirements, fits
from tests.simulators.virtual.agents import Agent, gpus

START = 1_800_000_000.0
RUN = "0123456789ab"
# By fault: its chance at each opportunity, in a schedule that has it.
CALL_FAULTS = {
    **dict.fromkeys(("throttle", "gateway", "offer_taken", "create_lost", "list_lag"), 0.3),
    **dict.fromkeys(("create_false", "log_late", "log_stale", "loose_search"), 0.3),
    **dict.fromkeys(("list_error", "destroy_fails"), 0.45),
    **dict.fromkeys(("no_credit", "search_quota", "install_fails"), 0.1),
    "bad_key": 0.01,
    "garbage": 0.02,
}
BOOT_FAULTS = ("slow_pull", "never_starts", "boot_error", "early_start", "bad_gpu", "ssh_trouble")
MID_RUN_FAULTS = ("outbid", "host_offline", "vanish", "restart")
OTHER_FAULTS = ("watchdog_blocked", "client_killed", "signal", "outage", "killer_test", "sleep")
NEEDS = (
    Requirements(vram=24),
    Requirements(gpus=2),
    Requirements(exclusive=True),
)
MATRICES = (
    [Variant("A"), Variant("B")],
    [Variant(profile="old"), Variant(profile="new")],
    [Variant("A", "old"), Variant("A", "new")],
)
FAULTS = (*CALL_FAULTS, *BOOT_FAULTS, *MID_RUN_FAULTS, *OTHER_FAULTS)


@dataclass(eq=False)
class Box:
    """What really exists at the provider."""

    id: str
    label: str
    offer: Offer
    created: float
    machine: Machine = None
    assignment: dict = None
    deadline: float = 0.0
    fault: str = ""
    status: Status = Status.STARTING
    listed_from: float = 0.0
    destroyed: float = None
    started: float = 0.0
    boots: int = 0
    works: bool = False
    ends_itself: bool = False
    # Its watchdog has no key, or cannot reach the API.
    is_blocked: bool = False
    agent: object = None
    connected: bool = False
    kept: bool = False
    delivered_at: float = 0.0
    ordered_at: float = 0.0
    lease: float = None
    backlog: tuple = ()


class World:
    def __init__(self, seed, faults=None):
        self.random = rng = random.Random(seed)
        self.faults = set(rng.sample(FAULTS, rng.choice([0, 1, 2, 4, 8, 16])))
        self.faults |= set(rng.sample((*MID_RUN_FAULTS, "client_killed"), len(self.faults) % 3))
        self.faults |= {"slow_pull"} if self.faults and rng.random() < 0.4 else set()
        self.faults = self.faults if faults is None else set(faults)
        self.now, self._agenda, self._ticket = START, [], itertools.count()
        self.live = rng.random() < 0.6
        self.shards = rng.choice([None, 1, 2, 3, 4])
        self.make_suite()
        self.limits = Limits(
            budget=rng.choice([2.0, 2.0, 2.0, 0.1, 0.02]) if self.faults else 2.0,
            timeout=rng.choice([1500, 1500, 120]) if self.faults else 1500,
            boot_timeout=rng.choice([90, 200, 200]),
            lease=rng.choice([30, 60]),
            poll=10,
            retries=rng.choice([0, 3, 3]),
            typical_boot=30,
            keep=rng.choice([0, 0, 0, 300]),
            hedges=rng.random() < 0.7,
        )
        self.variants = MATRICES[seed % len(MATRICES)] if rng.random() < 0.2 else [NO_MATRIX]
        # With markers or a matrix, a small market would leave tests without a machine.
        demanding = self.needs or all(self.variants)
        rated = rng.random() < 0.5
        self.offers = [
            Offer(
                *(f"o{n}", f"h{n // 2}", "AB"[n // 2 % 2], 0.1 + n / 50, 0.01, rng.random() / 200),
                *((24, 8.9, 2) if n > 19 else (8, 7.5, 1)),
                start_s=rng.uniform(10, 60) * rated,
            )
            for n in range(rng.choice([40] if demanding and not self.faults else [1, 4, 40]))
        ]
        theirs = ["mine", "", str(Label("ba9876543210", 0, int(START) + 10**6))]
        self.foreign = [
            Box(f"f{n}", label, self.offers[0], START) for n, label in enumerate(theirs)
        ]
        self.boxes, self.executed, self.trace, self.notices = [], [], [], []
        self.outage = START + rng.uniform(0, 200) if "outage" in self.faults else float("inf")
        self.key_revoked = self.dead = self.settled = False
        self.asleep_until = 0.0
        files = {name: PlannedFile(len(tests)) for name, tests in self.suite.items()}
        self.policy = Policy(
            isolate=rng.choice(["none", "none", "file"]),
            maxfail=rng.choice([0, 0, 0, 1]),
            artifacts=rng.random() < 0.2,
            reruns=rng.choice([0, 0, 2]),
            rechecks=RecheckPolicy(lambda done: True, may_rent=True) if seed % 2 else None,
        )
        error = rng.choice([None, None, None, 0.1, 1, 10])
        durations = {
            f"{name}::test_{position}": seconds * error
            for name, tests in self.suite.items()
            for position, (seconds, _) in enumerate(tests if error else ())
        }
        plan = make_plan(files, durations, self.shards, 30, 6)
        self.run = Run(
            self.limits,
            dict.fromkeys(self.variants, plan),
            self.policy,
            (RUN, ""),
            START,
            live=self.live,
        )
        if rng.random() < 0.5:
            self.run.allow_fallback()

    def make_suite(self):
        rng = self.random
        outcomes = ["passed"] * 20 + ["failed"] * rng.choice([0, 0, 1]) + ["hungry"]
        outcomes += ["crashes"] * rng.choice([0, 0, 0, 1])
        outcomes += ["kills"] * ("killer_test" in self.faults)
        self.suite = {
            f"test_{n}.py": [
                (rng.expovariate(1 / (6 if self.shards else 12)), rng.choice(outcomes))
                for _ in range(rng.choice([0, 1, 3, 9] if self.shards else [1, 9, 12]))
            ]
            for n in range(rng.randint(1, 4))
        }
        marked = rng.choice([0, 0, 0.3])
        self.needs = {
            (name, position): rng.choice(NEEDS)
            for name, tests in self.suite.items()
            for position in range(len(tests))
            if rng.random() < marked
        }
        tests = [(name, n) for name, tests in self.suite.items() for n in range(len(tests))]
        chance = rng.choice([0, 0, 0.2])
        self.unstable = {test for test in tests if rng.random() < chance}
        chance = rng.choice([0, 0, 0.3])
        self.ties = {
            test: [rng.choice(["group a", "group b", DEPENDENCY + test[0]])]
            for test in tests
            if rng.random() < chance
        }
        # `--ff`, and fixtures with parameters, mix the files.
        if rng.random() < 0.15:
            rng.shuffle(tests)
        self.order = {test: index for index, test in enumerate(tests)}
        self.grows = rng.random() < 0.15
        self.broken = "test_0.py" if rng.random() < 0.03 else None

    def strikes(self, fault):
        return fault in self.faults and self.random.random() < CALL_FAULTS.get(fault, 0.35)

    def later(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._ticket), action))

    def play(self):
        self.dies_at = self.random.randrange(80) if "client_killed" in self.faults else None
        self.signal_at = self.random.randrange(120) if "signal" in self.faults else None
        self.sleeps_at = self.random.randrange(120) if "sleep" in self.faults else None
        self.tick()
        while self._agenda and self.now < START + self.limits.timeout + 1000:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        return self

    # The controller.

    def tick(self):
        self.post(None)
        if not (self.dead or self.settled):
            self.later(5, self.tick)

    def post(self, event):
        run, step = self.run, len(self.trace)
        self.dead |= step == self.dies_at and not self.settled
        if self.dead or self.settled:
            return
        if self.now < self.asleep_until:
            if event:
                self.later(self.asleep_until - self.now, lambda: self.post(event))
            return
        self.trace.append((self.now, type(event).__name__))
        run.handle(event, self.now)
        if step == self.signal_at:
            stop = Stop("the run was interrupted", exit_code=2, may_keep=step % 2 == 0)
            run.abandon(stop, self.now)
        if step == self.sleeps_at:
            self.asleep_until = self.now + self.random.uniform(5, 100)
        actions, run.actions[:] = run.actions[:], []
        for action in actions:
            getattr(self, f"on_{type(action).__name__.lower()}")(action)
        self.settled = run.settled(self.now)

    def call(self, effect, failure):
        """A request: it takes effect a moment later, and is answered a moment after that."""

        def arrive():
            self.key_revoked |= self.strikes("bad_key")
            if self.key_revoked:
                event = failure(errors.KeyRefused("bad key"))
            elif self.strikes("gateway") or self.outage < self.now < self.outage + 150:
                event = failure(errors.ProviderError("HTTP 502"))
            else:
                event = effect()
            self.later(self.random.uniform(0.05, 0.5), lambda: self.post(event))

        self.later(self.random.uniform(0.05, 10 if self.strikes("throttle") else 0.5), arrive)

    def on_notice(self, action):
        self.notices.append(action.text)

    def on_search(self, action):
        kind = action.kind

        def search():
            if self.strikes("search_quota"):
                return model.Searched([], errors.ProviderError("quota"), kind)
            rented = {box.offer for box in self.billing()}
            offers = [
                o for o in self.offers if o not in rented and not self.strikes("loose_search")
            ]
            offers = [
                o for o in offers if kind.variant.model in ("", o.gpu) and fits(kind.needs, gpus(o))
            ]
            return model.Searched(offers, None if offers else errors.NoOffers("no offers"), kind)

        self.call(search, lambda error: model.Searched([], error, kind))

    def on_create(self, action):
        machine = self.run.fleet.machines[action.machine]

        for other in self.run.fleet.inventory.wanted():
            if other is not machine and (other.slot, other.kind) == (machine.slot, machine.kind):
                assert self.limits.hedges, "a hedge where there must be none"
                assert self.now >= other.created_at + 60, "a hedge too early"
                assert not other.heard_at, "a hedge for a machine that is up"

        def failure(error):
            return model.Created(machine.number, None, error)

        def create():
            if self.strikes("offer_taken"):
                return failure(errors.OfferTaken("taken"))
            if self.strikes("no_credit"):
                return failure(errors.RentingRefused("no credit"))
            box = Box(str(len(self.boxes)), machine.label, machine.offer, self.now, machine)
            box.assignment, box.deadline = action.assignment, action.paid_until
            box.listed_from = self.now + self.random.uniform(0, 50) * self.strikes("list_lag")
            self.boxes.append(box)
            self.boot(box)
            if self.strikes("create_lost") or (box.fault == "create_false" and len(self.boxes) % 2):
                return failure(errors.ProviderError("connection reset"))
            return model.Created(machine.number, Instance(box.id, box.label, Status.STARTING))

        self.call(create, failure)
        self.later(action.paid_until - self.now, lambda: self.post(None))

    def listing(self):
        boxes = [*self.billing(), *(box for box in self.foreign if box.destroyed is None)]
        return [Instance(b.id, b.label, b.status) for b in boxes if b.listed_from <= self.now]

    def on_list(self, action):
        def failure(error):
            return model.Listed([], error)

        def answer():
            if self.strikes("list_error"):
                return failure(errors.ProviderError("success: false"))
            return model.Listed(self.listing())

        self.call(answer, failure)

    def on_destroy(self, action):
        def destroy():
            if self.strikes("destroy_fails") and self.random.random() < 0.5:
                return model.DestroyAnswered(action.ids, errors.ProviderError("HTTP 500"))
            for box in (*self.boxes, *self.foreign):
                # Only for a listed machine can a listing show that "success" was untrue.
                ignored = box.listed_from <= self.now and self.strikes("destroy_fails")
                if box.id in action.ids and not ignored:
                    self.destroy(box)
            return model.DestroyAnswered(action.ids)

        self.call(destroy, lambda error: model.DestroyAnswered(action.ids, error))

    def box_of(self, number):
        return next((box for box in self.boxes if box.machine.number == number), None)

    def on_connect(self, action):
        box = self.box_of(action.machine)
        if box and box.works and not box.connected and not box.assignment:
            box.connected = True
            if box.fault == "ssh_trouble":
                self.later(25, lambda: self.post(model.LinkLost(box.machine.number, "refused")))
            else:
                box.agent = Agent(self, box)
                box.agent.start()
                self.set_deadline(box, box.lease or box.deadline)

    def on_leavewarm(self, action):
        self.box_of(action.machine).kept = True

    def on_disconnect(self, action):
        pass

    def on_send(self, action):
        box = self.box_of(action.machine)
        box.ordered_at = max(box.ordered_at, self.now + 0.05)
        box.agent.later(box.ordered_at - self.now, lambda: box.agent.obey(action.message))

    def on_lease(self, action):
        if box := self.box_of(action.machine):
            box.lease = action.until
            if action.until < self.now + self.limits.lease:
                self.later(max(0, action.until - self.now), lambda: self.post(None))
            if box.agent and box.works:
                self.set_deadline(box, action.until)

    # The machines.

    def billing(self):
        return [box for box in self.boxes if box.destroyed is None]

    def destroy(self, box):
        box.works = False
        box.destroyed = self.now if box.destroyed is None else box.destroyed

    def boot(self, box):
        box.fault = next((f for f in ("create_false", *BOOT_FAULTS) if self.strikes(f)), "")
        if box.fault in ("create_false", "never_starts", "boot_error"):
            box.status = Status.FAILED
        else:
            longest = 300 if box.fault == "slow_pull" else 40
            self.later(self.random.uniform(longest / 20, longest), lambda: self.start(box))

    def start(self, box):
        if box.destroyed is not None:
            return
        box.started = self.now
        box.is_blocked = self.strikes("watchdog_blocked")
        box.works, box.ends_itself = True, not box.is_blocked
        delay = 20 if box.fault == "early_start" else 0
        self.later(delay, lambda: box.works and setattr(box, "status", Status.RUNNING))
        self.set_deadline(
            box, box.deadline if box.assignment else self.now + self.limits.lease, True
        )
        if box.assignment:
            box.agent = Agent(self, box)
            box.agent.start()
        for fault in MID_RUN_FAULTS:
            if self.strikes(fault):
                self.later(self.random.uniform(0, 50), lambda f=fault: self.lose(box, f))

    def set_deadline(self, box, deadline, only_closer=False):
        box.deadline = min(deadline, box.deadline) if only_closer else deadline

        def watchdog():
            if box.ends_itself and self.now >= box.deadline:
                self.destroy(box)

        self.later(max(0, box.deadline - self.now) + 1.5, watchdog)

    def lose(self, box, fault):
        if not box.works:
            return
        if fault == "vanish":
            self.destroy(box)
        elif fault == "restart":
            box.boots += 1
            if box.assignment:
                box.agent.start()
            elif box.agent:
                self.later(3, lambda: self.post(model.LinkLost(box.machine.number, "agent gone")))
        else:
            box.works = box.ends_itself = False
            box.status = Status.FAILED if fault == "outbid" else Status.UNREACHABLE

    def deliver(self, box, said):
        if not box.assignment and self.strikes("garbage"):
            said = [self.random.choice([records.Result(0, 99, ()), records.Ended(7)])]
        delay = self.random.uniform(0, 8) if box.assignment else 0.02
        if box.assignment and (self.strikes("log_late") or self.strikes("log_stale")):
            delay += 15
        box.delivered_at = max(box.delivered_at + 1e-4, self.now + delay)

        def arrive():
            # A log goes with its machine.
            if not box.assignment or box.destroyed is None:
                self.post(model.Received(box.machine.number, said))

        def arrive_once_known():
            if box.machine.id is None and box.destroyed is None and not (self.dead or self.settled):
                self.later(5, arrive_once_known)
            elif box.machine.id:
                box.backlog, backlog = (), box.backlog
                for each in backlog:
                    each()

        def queue_up():
            box.backlog = (*box.backlog, arrive)
            if len(box.backlog) == 1:
                arrive_once_known()

        self.later(box.delivered_at - self.now, queue_up)
