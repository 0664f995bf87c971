"""The workers on a live link: what is known of each, and the orders that they get."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..protocol.ids import to_ranges
from .fleet.machine import Machine, Phase
from .model import Action, Send
from .pieces import Piece, weigher
from .records import NO_REQUIREMENTS, Requirements
from .shards.plan import Plan
from .suite import File, Suite, View


class Doing(enum.Enum):
    NOTHING = enum.auto()
    COLLECTING = enum.auto()
    OPENING = enum.auto()  # Collecting again, to run part of a file.
    RUNNING = enum.auto()
    OPENING_TO_HELP = enum.auto()
    WAITING_TO_HELP = enum.auto()


@dataclass(eq=False)
class Worker:
    machine: Machine
    index: int
    doing: Doing = Doing.NOTHING
    file: str = ""
    view: View | None = None
    # The book's positions that it must still report, in order; then the rest of its task.
    owed: dict[int, None] = field(default_factory=dict)
    whole: bool = False
    later: list[Piece] = field(default_factory=list)
    needs: Requirements = NO_REQUIREMENTS
    started_at: float | None = None
    reported: int = 0
    estimate: float = 0.0
    # Who waits for it to give up which tests.
    asked: deque[tuple[Worker, list[int]]] = field(default_factory=deque)
    keeps_the_rest: bool = False
    # The process that has collected one of these files may still be there to run it.
    collected: set[str] = field(default_factory=set)

    @property
    def is_free(self) -> bool:
        return self.doing is Doing.NOTHING and not self.asked

    def spare_tests(self) -> int:
        if self.doing is not Doing.RUNNING or self.keeps_the_rest:
            return 0
        return len(self.owed) - 2 - sum(len(positions) for _, positions in self.asked)


class Crew:
    def __init__(self, suite: Suite, plan: Plan, actions: list[Action]) -> None:
        self.of: dict[Machine, list[Worker]] = {}
        self._suite, self._plan, self._actions = suite, plan, actions

    def __iter__(self) -> Iterator[Worker]:
        return iter([worker for workers in self.of.values() for worker in workers])

    def file_of(self, worker: Worker) -> File:
        file = self._suite.files[worker.file]
        assert file
        return file

    def send(self, worker: Worker, action: str, **fields: object) -> None:
        self._actions.append(
            Send(worker.machine.number, {"do": action, "w": worker.index, **fields})
        )

    def assign(self, worker: Worker, file: str, doing: Doing) -> None:
        worker.doing, worker.file, worker.view = doing, file, None
        worker.whole, worker.keeps_the_rest, worker.started_at = False, False, None

    def open(self, worker: Worker, file: File, doing: Doing, fresh: bool = False) -> None:
        self.assign(worker, file.name, doing)
        self._order(worker, "open", fresh=fresh)

    def _order(self, worker: Worker, action: str, **fields: object) -> None:
        file, needs = self.file_of(worker), worker.needs
        alone = needs.cards if needs.alone else 0
        self.send(worker, action, file=file.name, digest=file.digest, alone=alone, **fields)

    def run(self, worker: Worker, positions: list[int], now: float) -> None:
        """Run these tests in the worker's open process, or else the whole file in a new one."""
        file = self.file_of(worker)
        worker.doing, worker.owed, worker.reported = Doing.RUNNING, dict.fromkeys(positions), 0
        recorded = file.cases[positions[0]].nodeid in self._plan.durations
        worker.estimate = sum(map(weigher(file, self._plan), positions)) if recorded else 0.0
        worker.machine.enter(Phase.TESTING, now)
        part = {"positions": to_ranges(worker.view.from_book(positions))} if worker.view else {}
        self._order(worker, "run", **part)

    def has_room(self, machine: Machine, needs: Requirements) -> bool:
        busy = [w for w in self.of[machine] if w.doing is not Doing.NOTHING or w.later]
        return not (busy and (needs.alone or any(worker.needs.alone for worker in busy)))
