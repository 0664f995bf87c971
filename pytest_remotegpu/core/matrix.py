"""One pass over the suite: the whole run, or the part of a matrix that has one GPU model."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..errors import INCOMPLETE
from .fleet.failures import FailureClassifier
from .records import Aborted, Item
from .shards.base import Scheduler
from .shards.plan import Plan
from .suite import Suite


@dataclass(frozen=True)
class Stop:
    """Why a run, or a leg, ended early."""

    # One line on what did not run. Empty where plain pytest would have stopped too.
    cause: str = ""
    # Shown once, such as the output of a failed install.
    details: str = ""
    exit_code: int = INCOMPLETE
    aborted: Aborted | None = None


@dataclass(frozen=True)
class NotRun:
    # A test, or else the name of a file that was never collected.
    what: Item | str
    cause: str
    model: str = ""


@dataclass(eq=False)
class MatrixEntry:
    # Empty outside a matrix.
    model: str
    plan: Plan
    suite: Suite
    scheduler: Scheduler
    failures: FailureClassifier = field(default_factory=FailureClassifier)
    stop_reason: Stop | None = None
    over: bool = False

    def end(self) -> None:
        self.over = self.suite.is_collected = True
        self.suite.settle(self.suite.collected_files())

    def not_run(self, run_stop: Stop | None) -> list[NotRun]:
        """What has no result although it should: each of these must be reported as an error."""
        stop, suite = self.stop_reason or run_stop, self.suite
        general = (stop.cause if stop else "") or self.scheduler.last_cause or "no machine ran it"
        # Where plain pytest stops too, the tests after that point are simply not run.
        as_in_plain_pytest = stop is not None and not stop.cause
        if stop and stop.aborted and as_in_plain_pytest:
            return []
        missing: list[tuple[Item | str, str]] = [
            (name, suite.uncollected_causes.get(name, general))
            for name, file in suite.files.items()
            if file is None
        ]
        if not suite.discovered and not missing:
            missing = [(name, general) for name in self.plan.weights or ["."]]
        else:
            missing += [(name, general) for name in self.scheduler.unheard_of()]
        if not as_in_plain_pytest:
            for file, position in suite.without_result():
                missing.append((file.cases[position], file.causes.get(position, general)))
        return [NotRun(what, cause, self.model) for what, cause in missing]
