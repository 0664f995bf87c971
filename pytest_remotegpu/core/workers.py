"""What the queue knows of each worker on a live link."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass, field

from .model import Machine
from .pieces import Piece
from .records import NO_NEEDS, Needs
from .suite import View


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
    needs: Needs = NO_NEEDS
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
