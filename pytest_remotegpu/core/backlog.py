"""The tasks that wait on a live link, and which machines may take them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Container, Iterable

from ..protocol.requirements import fits
from .fleet.machine import Machine
from .fleet.slots import Slot
from .pieces import Task
from .records import NO_REQUIREMENTS, Gpu, Requirements

_LOOK_AHEAD = 32
_ALMOST = 0.7


def has(machine: Machine, needs: Requirements) -> bool:
    """Whether its cards fit. Until it has told them, its offer's word is taken."""
    offer = machine.offer
    if machine.gpus is not None:
        return fits(needs, machine.gpus)
    if not offer.vram_gb or needs.joined(machine.kind.needs).hardware == machine.kind.needs:
        return True
    return fits(needs, [Gpu("", round(offer.vram_gb * 1024), offer.capability)] * offer.count)


def describe_cards(machine: Machine) -> str:
    if not machine.gpus:
        return "no GPU"
    card = min(machine.gpus, key=lambda card: card.memory_mib)
    memory = f"{card.memory_mib / 1024:.0f} GB"
    return f"{len(machine.gpus)} x {card.name} ({memory}, capability {card.capability:g})"


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[Requirements, deque[Task]] = {}
        # Set once no ordinary machine can be had.
        self.any_machine_will_do = False

    def fill(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._queues.setdefault(task.needs, deque()).append(task)

    def put_first(self, task: Task) -> None:
        self._queues.setdefault(task.needs, deque()).appendleft(task)

    def needs(self) -> list[Requirements]:
        """What few machines can run goes first, and what keeps a machine to itself last."""
        waiting = (needs for needs, tasks in self._queues.items() if tasks)
        return sorted(waiting, key=lambda needs: (not needs.alone, needs), reverse=True)

    def tasks(self, needs: Requirements) -> deque[Task]:
        return self._queues[needs]

    def suits(self, shard: Slot, needs: Requirements) -> bool:
        """Cheap tests stay on cheap cards."""
        own = shard.kind.needs
        if needs.hardware == NO_REQUIREMENTS:
            return own == NO_REQUIREMENTS or self.any_machine_will_do
        if shard.machine:
            return has(shard.machine, needs)
        return needs.joined(own).hardware == own

    def next_for(self, shard: Slot, acceptable: Callable[[Task], bool]) -> Task | None:
        queues = (self._queues[needs] for needs in self.needs() if self.suits(shard, needs))
        return next((task for tasks in queues for task in tasks if acceptable(task)), None)

    def at_hand(self, first: Task, files: Container[str]) -> Task:
        """`first`, or a task almost as long whose file is one of `files`."""
        if not first.weight:
            return first
        for task in itertools.islice(self._queues[first.needs], _LOOK_AHEAD):
            if task.weight >= _ALMOST * first.weight and task.pieces[0].file.name in files:
                return task
        return first

    def remove(self, task: Task) -> None:
        self._queues[task.needs].remove(task)
