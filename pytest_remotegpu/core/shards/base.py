"""What the live link's shards and the logs link's have in common."""

from __future__ import annotations

import abc
from collections.abc import Collection
from dataclasses import dataclass

from ...protocol.requirements import Requirements
from ..fleet.fleet import Fleet
from ..fleet.machine import Machine
from ..fleet.slots import Slot
from ..model import Action, Variant
from ..records import Collected, End, Ended, Ready, Released, Result
from ..tally import Tally
from .plan import Plan
from .rechecks import Failure, RecheckPolicy, Rechecks

LEFT_OUT = "the project's own `pytest_runtestloop` did not run it"


@dataclass(frozen=True)
class Policy:
    """pytest's options and our settings, as far as they decide who runs what."""

    isolate: str = "none"
    maxfail: int = 0
    collect_only: bool = False
    despite_collection_errors: bool = False
    artifacts: bool = False
    sync_back: bool = False
    debugger: bool = False
    coverage: bool = False
    reruns: int = 0
    rechecks: RecheckPolicy | None = None


def unmet(needs: Requirements, cause: str) -> str:
    return f"its marker needs {needs}, and no such machine could be had: {cause}"


class Shards(abc.ABC):
    """The handlers raise `Unexpected` for a record that does not follow from the machine's work."""

    def __init__(
        self,
        variant: Variant,
        fleet: Fleet,
        tally: Tally,
        plan: Plan,
        policy: Policy,
        actions: list[Action],
    ) -> None:
        self.variant = variant
        self.slots: list[Slot] = []
        self.fleet = fleet
        self.tally = tally
        self.suite = tally.suite
        self.plan = plan
        self.policy = policy
        self.actions = actions
        self.rechecks = Rechecks(policy.rechecks)
        self.stopping = False
        self.last_cause = ""

    def open_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.open]

    @abc.abstractmethod
    def begin(self, most_machines: int) -> int:
        """Open the first slots, and return how many."""

    @abc.abstractmethod
    def ready(self, machine: Machine, record: Ready, now: float) -> None: ...

    @abc.abstractmethod
    def collected(self, machine: Machine, record: Collected, now: float) -> None: ...

    @abc.abstractmethod
    def result(self, machine: Machine, record: Result, now: float) -> None: ...

    @abc.abstractmethod
    def released(self, machine: Machine, record: Released, now: float) -> None: ...

    @abc.abstractmethod
    def ended(self, machine: Machine, record: Ended, now: float) -> None: ...

    @abc.abstractmethod
    def end(self, machine: Machine, record: End, now: float) -> None: ...

    @abc.abstractmethod
    def machine_lost(self, machine: Machine, suspect_test: bool) -> None: ...

    def slot_failed(self, slot: Slot, cause: str) -> None:
        self.last_cause = cause

    def to_recheck_elsewhere(self, peers: Collection[Shards]) -> list[Failure]:
        """Once no slot is open: the new failures for which `rent_to_recheck` is still to come."""
        return []

    def rent_to_recheck(self, failures: list[Failure], now: float) -> None:
        raise NotImplementedError

    def unheard_of(self) -> list[str]:
        """Files that are due but not in the suite, because no machine has reported on them."""
        return []

    @abc.abstractmethod
    def collection_is_complete(self) -> bool: ...

    @abc.abstractmethod
    def step(self, now: float) -> None:
        """Hand out work, and close the slots that have none. The entry ends with the last."""

    @abc.abstractmethod
    def stop(self, now: float) -> None:
        """Start no more tests. A machine may stay to end its sessions and send its artifacts."""
