"""One pass over the suite: the whole run, or one entry of a matrix."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..errors import INCOMPLETE
from ..protocol.items import Item
from .fleet.failures import FailureClassifier
from .model import Variant
from .outputs import NotRun, SuiteCollected
from .records import Ready
from .sessions import EarlyEnd
from .shards.base import Shards
from .shards.plan import Plan
from .tally import Tally


@dataclass(frozen=True)
class Stop:
    """Why a run, or a matrix entry, ended early."""

    # One line on what did not run. Empty where plain pytest would have stopped too.
    cause: str = ""
    # Shown once, such as the output of a failed install.
    details: str = ""
    exit_code: int = INCOMPLETE
    # Set if pytest on a machine has stopped by itself.
    by_pytest: EarlyEnd | None = None
    # Set if the job is at fault, and not a host: the step of the set-up that failed, or `pytest`.
    failed_step: str = ""
    # The user is still at the desk, so `keep` holds for machines that are at work.
    may_keep: bool = False


@dataclass(eq=False)
class MatrixEntry:
    variant: Variant
    plan: Plan
    tally: Tally
    shards: Shards
    failures: FailureClassifier = field(default_factory=FailureClassifier)
    # Set once the collection is complete, or will never be.
    collected: SuiteCollected | None = None
    stop_reason: Stop | None = None
    over: bool = False

    def close_collection(self) -> None:
        tally, ready = self.tally, self.tally.ready or Ready()
        tally.is_collected = True
        listings = {s: tally.listings[s] for s in tally.suite.references if s in tally.listings}
        is_parallel = self.plan.most_shards * ready.workers > 1
        self.collected = self.collected or SuiteCollected(
            self.variant, ready.listing, listings, ready.skipped_files, is_parallel
        )

    def end(self) -> None:
        self.over = True
        self.close_collection()
        self.tally.suite.settle(self.tally.suite.tests)

    def not_run(self, run_stop: Stop | None) -> list[NotRun]:
        """What has no result although it should: each of these must be reported as an error."""
        stop, tally = self.stop_reason or run_stop, self.tally
        stop_cause = stop.cause if stop else ""
        general = stop_cause or self.shards.last_cause or "no machine ran it"
        # Where plain pytest stops too, the tests after that point are simply not run.
        as_in_plain_pytest = stop is not None and not stop_cause
        if stop and stop.by_pytest and as_in_plain_pytest:
            return []
        files = [file for file, found in tally.suite.references.items() if file and not found]
        files += self.shards.unheard_of()
        if not (files or tally.listings or (tally.ready and self.shards.policy.isolate == "file")):
            files = list(self.plan.weights) or ["."]
        missing: list[tuple[Item | str, str]] = [
            (file, tally.uncollected_causes.get(file, general))
            for file in files
            if file in tally.uncollected_causes or not as_in_plain_pytest
        ]
        for test in () if as_in_plain_pytest else tally.suite.tests:
            if not test.done and tally.is_wanted(test):
                cause = test.cause or stop_cause or tally.disputed.get(test, general)
                missing.append((test.item, cause))
        return [NotRun(what, cause, self.variant) for what, cause in missing]
