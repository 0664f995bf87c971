"""What became of each attempt to rent, as far as the provider's answers and listings tell."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ...errors import RemoteGpuError
from ...protocol.commands import Keep
from ...text import one_line
from ..model import (
    Action,
    Connect,
    DestroyAnswered,
    Disconnect,
    Instance,
    KeepFailed,
    LeaveWarm,
    Limits,
    List,
    Listed,
    Notice,
    Send,
    Status,
)
from .machine import End, EndReason, Machine, Phase, State, Trigger
from .teardown import Teardown

# How long a new machine may be missing from listings.
LISTING_LAG_S = 60.0
DESTROY_PATIENCE_S = 60.0
# How long a machine gets to confirm that it will end itself.
_KEEP_PATIENCE_S = 15.0
# An unreachable host may come back, and a new machine may read as stopped for a moment.
_POLLS_TO_RECOVER = {Status.UNREACHABLE: 6, Status.REVOKED: 1}
_FIRST_PHASES = {Status.RUNNING: Phase.CONNECTING, Status.QUEUED: Phase.QUEUED}


class Inventory:
    """Follows every machine until it is gone, and calls `on_trouble` for one that is failing."""

    def __init__(
        self,
        limits: Limits,
        actions: list[Action],
        on_trouble: Callable[[Machine, str, Status], None],
    ) -> None:
        self.limits = limits
        self.machines: list[Machine] = []
        self.teardown = Teardown(actions)
        self.listing_error: RemoteGpuError | None = None
        self.listing_fails_since: float | None = None
        self._actions = actions
        self._on_trouble = on_trouble
        self._asked_at = float("-inf")
        self._listing = False
        self._list_now = False
        self._closed_at: float | None = None
        self._swept = False

    def present(self) -> list[Machine]:
        return [machine for machine in self.machines if machine.is_present]

    def wanted(self) -> list[Machine]:
        return [machine for machine in self.machines if machine.is_wanted]

    def release(self, machine: Machine, end: End, now: float) -> None:
        """Destroy a machine, now or as soon as it turns out to exist."""
        machine.mark_released(end, now)
        self._actions.append(Disconnect(machine.number))
        if machine.state in (State.UP, State.KEPT):
            self.teardown.begin(machine)

    def keep(self, machine: Machine, now: float) -> None:
        """Leave a machine up until its paid-until time, provided that it confirms it."""
        machine.mark_released(End(EndReason.KEPT), now)
        until = machine.paid_until
        self._actions.append(
            Send(machine.number, Keep(do="keep", until=until, seconds=until - now))
        )

    def _being_kept(self) -> list[Machine]:
        return [m for m in self.machines if m.end_reason is EndReason.KEPT and m.state is State.UP]

    def keep_answered(self, machine: Machine, obstacle: str, now: float) -> None:
        """No controller will watch a kept machine, so it must have shown that it can end itself."""
        if machine not in self._being_kept():
            return
        if obstacle:
            self._destroy_instead(machine, one_line(obstacle), now)
        else:
            machine.fire(Trigger.KEPT)
            machine.gone_at = now
            self._actions.extend([Disconnect(machine.number), LeaveWarm(machine.number)])

    def keep_failed(self, event: KeepFailed, now: float) -> None:
        self._destroy_instead(self.machines[event.machine], event.reason, now)

    def _destroy_instead(self, machine: Machine, why: str, now: float) -> None:
        self.release(machine, End(EndReason.FINISHED), now)
        self._actions.append(Notice(f"{machine.name} cannot be kept: {why}.", warning=True))

    def keep_none(self, reason: EndReason, now: float) -> None:
        """Destroy the machines that have not yet confirmed that they are kept."""
        for machine in self._being_kept():
            self.release(machine, End(reason), now)

    def close(self, now: float) -> None:
        """Nothing more will be rented. One last listing looks for machines that we missed."""
        if self._closed_at is None:
            self._closed_at = now
            self.teardown.hurry()

    def adopt(self, machine: Machine, instance: Instance, now: float) -> None:
        """Take note that an attempt has turned into this instance."""
        machine.ends_by = machine.ends_by or instance.ends_by
        if machine.id is not None:
            return
        machine.id = instance.id
        machine.fire(Trigger.FOUND)
        machine.answered_at = machine.starting_at = machine.answered_at or now
        if not machine.is_wanted:
            self.teardown.begin(machine)
        else:
            machine.enter(_FIRST_PHASES.get(instance.status, Phase.PULLING), now)
            machine.status = instance.status
            self._list_now = True

    def destroy_answered(self, event: DestroyAnswered, now: float) -> None:
        self.teardown.answered(event, now)
        self._list_now = True

    def listed(self, event: Listed, now: float) -> None:
        self._listing = False
        self._swept = self._closed_at is not None and self._asked_at >= self._closed_at
        self.listing_error = event.error
        if event.error:
            self.listing_fails_since = self.listing_fails_since or now
            return
        self.listing_fails_since = None
        by_id = {instance.id: instance for instance in event.instances}
        self._match_labels(event.instances, now)
        for machine in self.machines:
            if machine.id in by_id:
                machine.listed_at = now
                self._seen(machine, by_id[machine.id], now)
            else:
                self._unseen(machine, now)

    def _match_labels(self, instances: list[Instance], now: float) -> None:
        """Adopt each instance that has the label of one of our attempts, and an unknown id."""
        known = {machine.id for machine in self.machines}
        by_label = {machine.label: machine for machine in reversed(self.machines)}
        for instance in instances:
            machine = by_label.get(instance.label)
            if machine is None or instance.id in known:
                continue
            if machine.id is not None:
                machine = dataclasses.replace(
                    machine, number=len(self.machines), state=State.CREATING, id=None, phases={}
                )
                machine.mark_released(End(EndReason.DUPLICATE), now)
                self.machines.append(machine)
            self.adopt(machine, instance, now)

    def _seen(self, machine: Machine, instance: Instance, now: float) -> None:
        if machine.state is State.GONE:
            self.teardown.begin(machine)
        if not machine.is_wanted:
            return
        if instance.status is Status.QUEUED and instance.detail != machine.detail:
            text = f"{machine.name} is queued: {one_line(instance.detail)}"
            self._actions.append(Notice(text, warning=True))
        machine.detail, machine.status = instance.detail, instance.status
        machine.queued_at = now if machine.status is Status.QUEUED else machine.queued_at
        if instance.status in (Status.QUEUED, Status.STARTING):
            machine.starting_at = now
        if instance.status is Status.RUNNING:
            self.note_running(machine, now)
        if instance.status in (Status.QUEUED, Status.STARTING, Status.RUNNING):
            machine.trouble_at = None
            self._actions.append(Connect(machine.number, instance))
            return
        machine.trouble_at = machine.trouble_at or now
        # A machine that has been working gets time to deliver its last results.
        polls = max(_POLLS_TO_RECOVER.get(instance.status, 0), 2 if machine.heard_at else 0)
        if now >= machine.trouble_at + polls * self.limits.poll:
            self._on_trouble(machine, instance.detail or instance.status.value, instance.status)

    def note_running(self, machine: Machine, now: float) -> None:
        if machine.running_at is None:
            machine.running_at = ((machine.starting_at or now) + now) / 2

    def _unseen(self, machine: Machine, now: float) -> None:
        overdue = self._asked_at >= (machine.answered_at or now) + LISTING_LAG_S
        if machine.state is State.UNCLEAR and overdue:
            machine.fire(Trigger.ABSENT)
            machine.gone_at = now
        elif machine.state is State.UP and (machine.listed_at is not None or overdue):
            self._on_trouble(machine, "it has vanished from the provider's list", Status.FAILED)
        elif machine.state is State.DESTROYING:
            self.teardown.absent(machine, self._asked_at, now)

    def step(self, now: float) -> None:
        for machine in self._being_kept():
            if now >= machine.phases[Phase.ENDING] + _KEEP_PATIENCE_S:
                self._destroy_instead(machine, "it has not confirmed its new deadline", now)
        self.teardown.step(now)
        present = self.present()
        settling = any(machine.state is not State.UP for machine in present)
        interval = min(self.limits.poll, 1.0) if settling else self.limits.poll
        last_sweep = self._closed_at is not None and not self._swept and not present
        due = self._list_now or last_sweep or (present and now >= self._asked_at + interval)
        if due and self.machines and not self._listing:
            self._listing, self._list_now, self._asked_at = True, False, now
            self._actions.append(List(tuple(dict.fromkeys(m.label for m in self.machines))))

    def settled(self, now: float) -> bool:
        """After `close`: whether all is gone, or there is no point in trying longer."""
        assert self._closed_at is not None
        present = self.present()
        if not present and (self._swept or not self.machines):
            return True
        if any(machine.state is State.CREATING for machine in present):
            return False
        if self.teardown.key_refused and self.teardown.all_answered:
            return True
        latest = max([self._closed_at, *(machine.answered_at or 0 for machine in present)])
        unclear = any(machine.state is State.UNCLEAR for machine in present)
        patience = self.limits.destroy_delay + DESTROY_PATIENCE_S + (15 if unclear else 0)
        return now > latest + patience
