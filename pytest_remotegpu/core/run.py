"""One run, from the first search until every machine is gone."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence

from ..errors import INCOMPLETE
from ..protocol.commands import Typed
from ..scheduling.suite import Unexpected
from ..text import count, dollars, format_duration
from . import records
from .dispatch import Dispatcher
from .fleet import budget
from .fleet.fleet import Fleet, FleetEvents
from .fleet.machine import EndReason, Machine
from .fleet.offers import Demand
from .matrix import MatrixEntry, Stop
from .model import (
    Action,
    Created,
    Debugging,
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
    Send,
    Variant,
    WarmMachine,
)
from .outputs import NotRun, Output
from .shards import autoscale
from .shards.base import Policy, Shards
from .shards.live import LiveShards
from .shards.plan import Plan
from .shards.static import StaticShards
from .tally import Tally

# How long stopped machines get to tear down their fixtures, and to send their artifacts.
_WIND_DOWN_S = 20.0
_ARTIFACTS_S = 300.0


class Run:
    def __init__(
        self,
        limits: Limits,
        plans: Mapping[Variant, Plan],
        policy: Policy,
        identity: tuple[str, str],
        now: float,
        *,
        live: bool,
        last_gpu: str | None = None,
        warm: Sequence[WarmMachine] = (),
    ) -> None:
        """`plans` has one for each entry of a matrix; otherwise its one key is `NO_MATRIX`."""
        self.actions: list[Action] = []
        # To be replayed once the suite is collected.
        self.outputs: deque[Output] = deque()
        self.limits, self.policy, self.live = limits, policy, live
        self.fleet = Fleet(limits, identity, now, self.actions, last_gpu, warm)
        self.entries: dict[Variant, MatrixEntry] = {}
        for variant, plan in plans.items():
            demand = plan.demand if live else Demand(plan.most_shards, plan.demand.seconds)
            self.fleet.offers.of(MachineSpec(variant)).demand = demand
            kept = sum(each.kind == MachineSpec(variant) for each in warm)
            if live and plan.grows_to and 0 < kept < plan.shards:
                # They can begin at once, and will show whether more are worth their boot.
                plan = dataclasses.replace(plan, shards=kept)
            tally = Tally(policy.reruns, self.outputs, self.actions)
            self.entries[variant] = MatrixEntry(
                variant, plan, tally, self._make_shards(variant, plan, tally)
            )
        self.stop_reason: Stop | None = None
        # Set once no more results can come.
        self.over = False
        self._dispatcher = Dispatcher(
            self.fleet, self.actions, self.outputs, self._wind_down, self._give_up
        )
        self._begun = self._may_fall_back = False
        self._never_let_in = 0
        self._give_up_at = self.fleet.deadline
        self._first_searches: dict[Variant, Searched | None] = {}
        for entry in self.entries.values():
            if len(self._warm_for(entry)) < entry.plan.shards:
                self._first_searches[entry.variant] = None
                self.fleet.search(MachineSpec(entry.variant))

    def _make_shards(self, variant: Variant, plan: Plan, tally: Tally) -> Shards:
        kind = LiveShards if self.live else StaticShards
        return kind(variant, self.fleet, tally, plan, self.policy, self.actions)

    def _warm_for(self, entry: MatrixEntry) -> list[WarmMachine]:
        return [warm for warm in self.fleet.warm if warm.kind == MachineSpec(entry.variant)]

    def _going(self) -> list[MatrixEntry]:
        return [entry for entry in self.entries.values() if not entry.over]

    @property
    def is_collected(self) -> bool:
        return all(entry.collected for entry in self.entries.values())

    @property
    def tests_known(self) -> int:
        return sum(entry.tally.suite.size for entry in self.entries.values())

    @property
    def tests_finished(self) -> int:
        return sum(entry.tally.suite.finished for entry in self.entries.values())

    @property
    def details(self) -> str:
        return self._dispatcher.details

    def place_of(self, machine: Machine) -> tuple[int, int]:
        """Its shard's number, and how many shards its matrix entry has so far."""
        slots = self.entries[machine.kind.variant].shards.slots
        return machine.slot, len({slot.number for slot in slots})

    def handle(self, event: Event | None, now: float) -> None:
        """Take in an event, or just the time. Afterwards, empty `actions` and `outputs`."""
        fleet = self.fleet
        fleet.advance(now)
        match event:
            case Searched():
                fleet.searched(event)
                self._first_searches[event.kind.variant] = event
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
        # All entries begin together, so that they share the money fairly.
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
        """End at once: destroy every machine, or keep it, without waiting for its results."""
        if self.over:
            return
        self.stop_reason = self.stop_reason or stop
        if not stop.may_keep:
            self.fleet.inventory.keep_none(EndReason.STOPPED, now)
        self._end(EndReason.STOPPED, now, stop.may_keep)
        self.fleet.inventory.step(now)

    def type_into(self, debugger: Debugging, line: str | None) -> None:
        if self.fleet.machines[debugger.machine].is_wanted:
            command = Typed(do="typed", n=debugger.number, line=line)
            self.actions.append(Send(debugger.machine, command))

    def settled(self, now: float) -> bool:
        return self.over and self.fleet.inventory.settled(now)

    def _end(self, reason: EndReason, now: float, may_keep: bool = False) -> None:
        self.over = True
        self.fleet.halt(reason, now, may_keep)
        for entry in self._going():
            entry.end()

    def _give_up(self, entry: MatrixEntry, stop: Stop, now: float) -> None:
        """The other entries of a matrix go on."""
        if stop.exit_code != INCOMPLETE:
            self.abandon(stop, now)
            return
        for slot in entry.shards.open_slots():
            self.fleet.close_slot(slot, EndReason.STOPPED, now, may_keep=True)
        entry.stop_reason = entry.stop_reason or self.stop_reason or stop
        entry.end()
        if not entry.variant:
            self.stop_reason = entry.stop_reason
        if not self._going():
            self._end(EndReason.STOPPED, now)

    def _begin(self, now: float) -> None:
        self._begun, limits = True, self.limits
        offers = {}
        for entry in self._going():
            available = self.fleet.offers.of(MachineSpec(entry.variant)).available
            if found := [*(warm.offer for warm in self._warm_for(entry)), *available]:
                offers[entry] = found
            elif not self.over:
                searched = self._first_searches[entry.variant]
                error = searched.error if searched else None
                cause = str(error or "no offer was found")
                self._give_up(entry, Stop(cause, "", error.exit_code if error else INCOMPLETE), now)
        if self.over:
            return
        chosen = []
        hourly = sum(found[0].price_per_hour for found in offers.values())
        for entry, found in offers.items():
            money = limits.budget * (found[0].price_per_hour / hourly if hourly else 1)
            # Kept machines have no start to pay for.
            plan = (
                dataclasses.replace(entry.plan, seconds=0) if self._warm_for(entry) else entry.plan
            )
            most, why = autoscale.most_machines(plan, found, money, limits.typical_boot)
            shards = entry.shards.begin(most)
            chosen += found[:shards]
            if most < entry.plan.shards:
                which = f" for {entry.variant}" if entry.variant else ""
                self.actions.append(Notice(f"Using {count(shards, 'machine')}{which}: {why}."))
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
                    self._dispatcher.take(self.entries[machine.kind.variant], machine, record, now)
                    self._heed_maxfail(now)
        except Unexpected as error:
            self.fleet.lose(machine, f"it reported {error}", now, suspect_test=False)

    def _heed_maxfail(self, now: float) -> None:
        maxfail = self.policy.maxfail
        if maxfail and maxfail <= sum(
            e.tally.suite.failures for e in self.entries.values() if e.collected
        ):
            self._wind_down(Stop(), now)

    def _wind_down(self, stop: Stop, now: float) -> None:
        if self.stop_reason is None:
            self.stop_reason = stop
            sends_files = self.policy.artifacts or self.policy.sync_back
            patience = _WIND_DOWN_S + (_ARTIFACTS_S if sends_files else 0)
            self._give_up_at = min(self._give_up_at, now + patience)
            for entry in self._going():
                entry.shards.stop(now)

    def _decide(self, now: float) -> None:
        if now >= self._give_up_at:
            self.abandon(
                Stop(f"the timeout of {format_duration(self.limits.timeout)} is used up"), now
            )
            return
        self._pass_on_fleet_events(now)
        if self.over:
            return
        for entry in self._going():
            if not (entry.collected or self.stop_reason):
                self._close_collection(entry, now)
        self._heed_maxfail(now)
        for entry in self._going():
            entry.shards.step(now)
        self.fleet.step(now)
        if self.fleet.events != FleetEvents():
            self._decide(now)
            return
        self._end_idle_entries(now)
        if not self._going():
            self._end(EndReason.FINISHED, now)

    def _end_idle_entries(self, now: float) -> None:
        """A host for rechecks is rented only once no entry needs the money for its tests."""
        idle = [entry for entry in self._going() if not entry.shards.open_slots()]
        are_all_idle = len(idle) == len(self._going())
        peers = [entry.shards for entry in self.entries.values()]
        for entry in idle:
            failures = entry.shards.to_recheck_elsewhere(peers)
            if not failures:
                entry.end()
            elif are_all_idle:
                entry.shards.rent_to_recheck(failures, now)

    def _close_collection(self, entry: MatrixEntry, now: float) -> None:
        if not entry.shards.collection_is_complete():
            return
        entry.close_collection()
        broken = entry.tally.has_collection_errors and not self.policy.despite_collection_errors
        if broken or self.policy.collect_only:
            # On a one-way link other shards have run ahead, where plain pytest runs nothing.
            others = [each for each in self.outputs if each.origin.variant != entry.variant]
            self.outputs.clear()
            self.outputs.extend(others)
            for test in entry.tally.suite.tests:
                test.attempts = ()
            if entry.variant:
                entry.stop_reason = Stop()
                entry.shards.stop(now)
            else:
                self._wind_down(Stop(), now)

    def _pass_on_fleet_events(self, now: float) -> None:
        events, self.fleet.events = self.fleet.events, FleetEvents()
        for machine, suspect_test in events.lost:
            entry = self.entries[machine.kind.variant]
            entry.shards.machine_lost(machine, suspect_test)
            if machine.tests_done and self.policy.coverage:
                entry.tally.warn(machine, "Coverage may be too low, since this machine was lost.")
            if machine.tests_done and self.policy.artifacts:
                entry.tally.warn(machine, "This machine was lost, and its artifacts with it.")
            if machine.tests_done and self.policy.sync_back:
                entry.tally.warn(
                    machine, "This machine was lost, and what its tests wrote with it."
                )
            self._never_let_in += machine.running_at is not None and machine.heard_at is None
        if events.fatal:
            self.abandon(Stop(str(events.fatal), exit_code=events.fatal.exit_code), now)
        elif self._may_fall_back and self.ssh_is_failing and self._never_let_in > 1:
            self._fall_back(now)
        else:
            for slot, cause in events.failed_slots:
                self.entries[slot.kind.variant].shards.slot_failed(slot, cause)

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
        for entry in self._going():
            slots = entry.shards.slots
            for slot in slots:
                self.fleet.close_slot(slot, EndReason.REPLACED, now)
            entry.shards = self._make_shards(entry.variant, entry.plan, entry.tally)
            entry.shards.begin(len(slots))

    # The outcome, once the run is over.

    def not_run(self) -> list[NotRun]:
        return [each for entry in self.entries.values() for each in entry.not_run(self.stop_reason)]

    def survivors(self) -> list[Machine]:
        return self.fleet.inventory.present()

    def cost_to_finish(self, now: float) -> float | None:
        machines = self.fleet.machines
        return budget.cost_of_all_tests(machines, self.tests_finished, self.tests_known, now)
