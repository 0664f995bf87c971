"""One run, from the first search until every machine is gone."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence

from ..errors import INCOMPLETE, ProtocolError
from ..text import count, dollars, format_duration
from . import records
from .backlog import describe_cards, has
from .fleet import budget, failures
from .fleet.fleet import Fleet, FleetEvents
from .fleet.machine import EndReason, Machine, Phase
from .fleet.offers import Demand
from .matrix import MatrixEntry, NotRun, Stop
from .model import (
    Action,
    Created,
    DestroyAnswered,
    Event,
    KeepFailed,
    Limits,
    LinkLost,
    Listed,
    MachineSpec,
    Notice,
    Received,
    Searched,
    ShowLog,
    WarmMachine,
)
from .shards import autoscale as sizing
from .shards.base import Policy, Scheduler
from .shards.live import QueueScheduler
from .shards.plan import Plan
from .shards.static import ShardScheduler
from .suite import Delivered, Output, Suite

# How long stopped machines get to tear down their fixtures, and to send their artifacts.
_WIND_DOWN_S = 20.0
_ARTIFACTS_S = 300.0


class Run:
    def __init__(
        self,
        limits: Limits,
        plans: Mapping[str, Plan],
        policy: Policy,
        identity: tuple[str, str],
        now: float,
        *,
        live: bool,
        last_gpu: str | None = None,
        warm: Sequence[WarmMachine] = (),
    ) -> None:
        """`plans` has one for each model of a matrix; otherwise its one key is empty."""
        self.actions: list[Action] = []
        # To be replayed once the suite is collected.
        self.outputs: deque[Output] = deque()
        self.limits, self.policy, self.live = limits, policy, live
        self.fleet = Fleet(limits, identity, now, self.actions, last_gpu, warm)
        self.legs: dict[str, MatrixEntry] = {}
        for model, plan in plans.items():
            demand = plan.demand if live else Demand(plan.most_shards, plan.demand.seconds)
            self.fleet.offers.of(MachineSpec(model)).demand = demand
            kept = sum(each.kind == MachineSpec(model) for each in warm)
            if live and plan.grows_to and 0 < kept < plan.shards:
                # They can begin at once, and will show whether more are worth their boot.
                plan = dataclasses.replace(plan, shards=kept)
            suite = Suite(self.outputs, policy.reruns)
            self.legs[model] = MatrixEntry(
                model, plan, suite, self._make_scheduler(model, plan, suite)
            )
        self.stop_reason: Stop | None = None
        # Set once no more results can come.
        self.over = False
        self.details = ""
        self._begun = self._may_fall_back = False
        self._never_let_in = 0
        self._give_up_at = self.fleet.deadline
        self._first_searches: dict[str, Searched | None] = {}
        for leg in self.legs.values():
            if len(self._warm_for(leg)) < leg.plan.shards:
                self._first_searches[leg.model] = None
                self.fleet.search(MachineSpec(leg.model))

    def _make_scheduler(self, model: str, plan: Plan, suite: Suite) -> Scheduler:
        kind = QueueScheduler if self.live else ShardScheduler
        return kind(model, self.fleet, suite, plan, self.policy, self.actions)

    def _warm_for(self, leg: MatrixEntry) -> list[WarmMachine]:
        return [warm for warm in self.fleet.warm if warm.kind == MachineSpec(leg.model)]

    def _going(self) -> list[MatrixEntry]:
        return [leg for leg in self.legs.values() if not leg.over]

    @property
    def suites(self) -> list[Suite]:
        return [leg.suite for leg in self.legs.values()]

    @property
    def is_collected(self) -> bool:
        return all(suite.is_collected for suite in self.suites)

    @property
    def tests_known(self) -> int:
        return sum(len(file.cases) for suite in self.suites for file in suite.collected_files())

    @property
    def tests_finished(self) -> int:
        return sum(suite.finished for suite in self.suites)

    def handle(self, event: Event | None, now: float) -> None:
        """Take in an event, or just the time. Afterwards, empty `actions` and `outputs`."""
        fleet = self.fleet
        fleet.advance(now)
        match event:
            case Searched():
                fleet.searched(event)
                self._first_searches[event.kind.model] = event
            case Created():
                fleet.created(event, now)
            case Listed():
                fleet.inventory.listed(event, now)
            case DestroyAnswered():
                fleet.inventory.destroy_answered(event, now)
            case Received():
                self._received(fleet.machines[event.machine], event.records, now)
            case KeepFailed():
                fleet.inventory.keep_failed(event, now)
            case LinkLost():
                fleet.lose(fleet.machines[event.machine], event.reason, now, not event.misbehaved)
        # All legs begin together, so that they share the money fairly.
        if not (self._begun or self.over) and all(self._first_searches.values()):
            self._begin(now)
        if self._begun and not self.over:
            self._decide(now)
        elif now >= fleet.deadline:
            self.abandon(
                Stop(f"the timeout of {format_duration(self.limits.timeout)} is used up"), now
            )
        fleet.inventory.step(now)

    def abandon(self, stop: Stop, now: float) -> None:
        """End at once: destroy every machine, without waiting for anything from it."""
        if self.over:
            return
        self.stop_reason = self.stop_reason or stop
        self.fleet.inventory.keep_none(EndReason.STOPPED, now)
        self._end(EndReason.STOPPED, now)
        self.fleet.inventory.step(now)

    def settled(self, now: float) -> bool:
        return self.over and self.fleet.inventory.settled(now)

    def _end(self, reason: EndReason, now: float) -> None:
        self.over = True
        self.fleet.halt(reason, now)
        for leg in self._going():
            leg.end()

    def _give_up(self, leg: MatrixEntry, stop: Stop, now: float) -> None:
        """The other models of a matrix go on."""
        if stop.exit_code != INCOMPLETE:
            self.abandon(stop, now)
            return
        for shard in leg.scheduler.open_shards():
            self.fleet.close_slot(shard, EndReason.STOPPED, now, may_keep=True)
        leg.stop_reason = leg.stop_reason or self.stop_reason or stop
        leg.end()
        if not leg.model:
            self.stop_reason = leg.stop_reason
        if not self._going():
            self._end(EndReason.STOPPED, now)

    def _begin(self, now: float) -> None:
        self._begun, limits = True, self.limits
        offers = {}
        for leg in self._going():
            available = self.fleet.offers.of(MachineSpec(leg.model)).available
            if found := [*(warm.offer for warm in self._warm_for(leg)), *available]:
                offers[leg] = found
            elif not self.over:
                searched = self._first_searches[leg.model]
                error = searched.error if searched else None
                cause = str(error or "no offer was found")
                self._give_up(leg, Stop(cause, "", error.exit_code if error else INCOMPLETE), now)
        if self.over:
            return
        chosen = []
        hourly = sum(found[0].price_per_hour for found in offers.values())
        for leg, found in offers.items():
            money = limits.budget * (found[0].price_per_hour / hourly if hourly else 1)
            # Kept machines have no start to pay for.
            plan = dataclasses.replace(leg.plan, seconds=0) if self._warm_for(leg) else leg.plan
            most, why = sizing.most_machines(plan, found, money, limits.typical_boot)
            shards = leg.scheduler.begin(most)
            chosen += found[:shards]
            if most < leg.plan.shards:
                model = f" with {leg.model}" if leg.model else ""
                self.actions.append(Notice(f"Using {count(shards, 'machine')}{model}: {why}."))
        seconds = budget.seconds_for(chosen, limits.budget)
        if seconds < limits.timeout:
            text = (
                f"The budget of {dollars(limits.budget)} pays for about "
                f"{format_duration(seconds)} on {count(len(chosen), 'machine')}, "
                f"less than the timeout of {format_duration(limits.timeout)}."
            )
            self.actions.append(Notice(text, warning=True))

    def _received(self, machine: Machine, received: list[records.Record], now: float) -> None:
        try:
            for record in received:
                if isinstance(record, records.Kept):
                    self.fleet.inventory.keep_answered(machine, record.obstacle, now)
                elif machine.is_wanted:
                    self.fleet.heard(machine, now)
                    self._record(self.legs[machine.kind.model], machine, record, now)
                    self._heed_maxfail(now)
        except ProtocolError as error:
            self.fleet.lose(machine, f"it reported {error}", now, suspect_test=False)

    def _record(
        self, leg: MatrixEntry, machine: Machine, record: records.Record, now: float
    ) -> None:
        match record:
            case records.Result():
                leg.scheduler.receive(machine, record, now)
            case records.Hello():
                machine.enter(Phase.STARTING, now)
            case records.Phase(name):
                machine.enter(Phase(name), now)
            case records.MachineInfo(cards):
                machine.gpus = cards
                machine.gpu = machine.gpu or (cards[0].name if cards else "")
                if not has(machine, machine.kind.needs):
                    self.fleet.lose(machine, f"it has only {describe_cards(machine)}", now, False)
            case records.SetupLog(step, text):
                self.actions.append(ShowLog(machine.name, step, text))
            case records.Failed():
                self._setup_failed(leg, machine, record, now)
            case records.Aborted(reason, text):
                internal = reason == "internal"
                cause = f"pytest had an internal error on {machine.name}" if internal else ""
                self._wind_down(Stop(cause, text if internal else "", aborted=record), now)
            case _ if isinstance(record, records.Extra):
                self.outputs.append(Delivered(machine, record))
            case _ if isinstance(record, records.Work):
                if isinstance(record, records.Discovered):
                    machine.workers = record.workers
                leg.scheduler.receive(machine, record, now)

    def _setup_failed(
        self, leg: MatrixEntry, machine: Machine, record: records.Failed, now: float
    ) -> None:
        self.details = failures.details_of(record)
        if failures.lacks_kernels(machine, record):
            self.fleet.offers.lacks_kernels(machine.offer)
        peers = (each for each in self.fleet.machines if each.kind.model == leg.model)
        cause = leg.failures.cause_to_stop(machine, record, peers)
        # A machine for some tests' markers may be unable to do what the others can.
        if cause and machine.kind == MachineSpec(leg.model):
            self._give_up(leg, Stop(cause, self.details), now)
        else:
            cause = f"{failures.what_failed(record)}: {failures.summary_of(record)}"
            self.fleet.lose(machine, cause, now)

    def _heed_maxfail(self, now: float) -> None:
        maxfail = self.policy.maxfail
        if maxfail and maxfail <= sum(s.failures for s in self.suites if s.is_collected):
            self._wind_down(Stop(), now)

    def _wind_down(self, stop: Stop, now: float) -> None:
        if self.stop_reason is None:
            self.stop_reason = stop
            patience = _WIND_DOWN_S + (_ARTIFACTS_S if self.policy.artifacts else 0)
            self._give_up_at = min(self._give_up_at, now + patience)
            for leg in self._going():
                leg.scheduler.stop(now)

    def _decide(self, now: float) -> None:
        if now >= self._give_up_at:
            self.abandon(
                Stop(f"the timeout of {format_duration(self.limits.timeout)} is used up"), now
            )
            return
        self._pass_on_fleet_events(now)
        if self.over:
            return
        for leg in self._going():
            if not (leg.suite.is_collected or self.stop_reason):
                self._close_collection(leg, now)
        self._heed_maxfail(now)
        for leg in self._going():
            leg.scheduler.step(now)
        self.fleet.step(now)
        if self.fleet.events != FleetEvents():
            self._decide(now)
            return
        for leg in self._going():
            if not leg.scheduler.open_shards():
                leg.end()
        if not self._going():
            self._end(EndReason.FINISHED, now)

    def _close_collection(self, leg: MatrixEntry, now: float) -> None:
        if not leg.scheduler.collection_is_complete():
            return
        leg.suite.is_collected = True
        broken = leg.suite.has_collection_errors() and not self.policy.despite_collection_errors
        if broken or self.policy.collect_only:
            # On a one-way link other shards have run ahead, where plain pytest runs nothing.
            others = [each for each in self.outputs if each.machine.kind.model != leg.model]
            self.outputs.clear()
            self.outputs.extend(others)
            for file in leg.suite.collected_files():
                file.held.clear()
            if leg.model:
                leg.stop_reason = Stop()
                leg.scheduler.stop(now)
            else:
                self._wind_down(Stop(), now)

    def _warn(self, machine: Machine, text: str) -> None:
        self.outputs.append(Delivered(machine, records.Note(text)))

    def _pass_on_fleet_events(self, now: float) -> None:
        events, self.fleet.events = self.fleet.events, FleetEvents()
        for machine, suspect_test in events.lost:
            self.legs[machine.kind.model].scheduler.machine_lost(machine, suspect_test)
            if machine.tests_done and self.policy.coverage:
                self._warn(machine, "Coverage may be too low, since this machine was lost.")
            if machine.tests_done and self.policy.artifacts:
                self._warn(machine, "This machine was lost, and its artifacts with it.")
            self._never_let_in += machine.running_at is not None and machine.heard_at is None
        if events.fatal:
            self.abandon(Stop(str(events.fatal), exit_code=events.fatal.exit_code), now)
        elif self._may_fall_back and self.ssh_is_failing and self._never_let_in > 1:
            self._fall_back(now)
        else:
            for shard, cause in events.failed_slots:
                self.legs[shard.kind.model].scheduler.shard_failed(shard, cause)

    @property
    def ssh_is_failing(self) -> bool:
        """Whether the fault seems to be this computer's, such as a firewall, and not a host's."""
        return self._never_let_in > 0 and not any(m.heard_at for m in self.fleet.machines)

    def allow_fallback(self) -> None:
        self._may_fall_back = self.live

    def _fall_back(self, now: float) -> None:
        text = "SSH got through to no machine, so the run goes on over the logs link."
        self.actions.append(Notice(text, warning=True))
        self._may_fall_back = self.live = False
        for leg in self._going():
            shards = leg.scheduler.shards
            for shard in shards:
                self.fleet.close_slot(shard, EndReason.REPLACED, now)
            leg.scheduler = self._make_scheduler(leg.model, leg.plan, leg.suite)
            leg.scheduler.begin(len(shards))

    # The outcome, once the run is over.

    def not_run(self) -> list[NotRun]:
        return [each for leg in self.legs.values() for each in leg.not_run(self.stop_reason)]

    def survivors(self) -> list[Machine]:
        return self.fleet.inventory.present()

    def cost_to_finish(self, now: float) -> float | None:
        """What a run of all the tests would cost at this run's pace, if it has shown one."""
        used = [machine for machine in self.fleet.machines if Phase.TESTING in machine.phases]
        finished = self.tests_finished
        if not used or not finished:
            return None
        testing = sum(
            m.offer.price_per_hour
            * (m.phases.get(Phase.ENDING, now) - m.phases[Phase.TESTING])
            / 3600
            for m in used
        )
        spent = sum(budget.likely_cost(machine, now) for machine in self.fleet.machines)
        return spent + testing * (self.tests_known - finished) / finished
