"""What the two ways of handing out work have in common."""

from __future__ import annotations

import abc
from dataclasses import dataclass

from ..fleet.fleet import Fleet
from ..fleet.machine import Machine
from ..fleet.slots import Slot
from ..model import Action
from ..records import Requirements, Work
from ..suite import Suite, View
from .plan import Plan


@dataclass(frozen=True)
class Policy:
    """pytest's options and our settings, as far as they decide who runs what."""

    isolate: str = "file"
    maxfail: int = 0
    collect_only: bool = False
    despite_collection_errors: bool = False
    failed_first: bool = False
    artifacts: bool = False
    coverage: bool = False
    reruns: int = 0


def not_collected_again(view: View) -> str:
    cause = "a later collection of its file did not have this test"
    return f"{cause}\n{view.trouble}" if view.trouble else cause


def unmet(needs: Requirements, cause: str) -> str:
    return f"its marker needs {needs}, and no such machine could be had: {cause}"


class Scheduler(abc.ABC):
    def __init__(
        self,
        model: str,
        fleet: Fleet,
        suite: Suite,
        plan: Plan,
        policy: Policy,
        actions: list[Action],
    ) -> None:
        self.model = model
        self.shards: list[Slot] = []
        self.fleet = fleet
        self.suite = suite
        self.plan = plan
        self.policy = policy
        self.actions = actions
        self.stopping = False
        self.last_cause = ""

    def open_shards(self) -> list[Slot]:
        return [shard for shard in self.shards if shard.open]

    @abc.abstractmethod
    def begin(self, most_machines: int) -> int:
        """Open the first shards, and return how many."""

    @abc.abstractmethod
    def receive(self, machine: Machine, record: Work, now: float) -> None:
        """Raises ProtocolError for a record that does not follow from the machine's orders."""

    @abc.abstractmethod
    def machine_lost(self, machine: Machine, suspect_test: bool) -> None: ...

    def shard_failed(self, shard: Slot, cause: str) -> None:
        self.last_cause = cause

    def unheard_of(self) -> list[str]:
        """Files that are due but not in the book, because no machine has reported on them."""
        return []

    @abc.abstractmethod
    def collection_is_complete(self) -> bool: ...

    @abc.abstractmethod
    def step(self, now: float) -> None:
        """Hand out work, and close the shards that have none. The run ends with the last."""

    @abc.abstractmethod
    def stop(self, now: float) -> None:
        """Start no more tests. A machine may stay to send its artifacts."""
