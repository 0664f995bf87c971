"""What an engine tells its reader. None of it changes once it is posted.

A run's events come in this order, with lines for the user (`ForUser`) anywhere before the last:

    Collected       once
    Output          any number: results, and what else the machines send (`core/outputs.py`)
    Ended           once: no more results will come, and the machines are being destroyed
    Settled         once: they are gone, or are named

`Progress` is no event. Only the latest is of use, and that is `Engine.progress`.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from ..core.fleet.machine import Machine
from ..core.matrix import Stop
from ..core.model import ForUser
from ..core.outputs import NotRun, Output, SuiteCollected
from ..core.run import Run
from ..core.sessions import EarlyEnd, SessionCode
from ..protocol.ids import file_of
from .sync_back import SyncResult


@dataclass(frozen=True)
class Progress:
    # Times are on the provider's clock.
    started: float
    now: float
    deadline: float
    budget: float
    # Copies, which the engine does not touch again.
    machines: tuple[Machine, ...]
    tests_known: int
    tests_finished: int
    is_collected: bool
    is_over: bool
    # False on the logs link, to which a run may fall back.
    live: bool


@dataclass(frozen=True)
class Collected:
    """The collection of every matrix entry is complete, or will never be."""

    suites: tuple[SuiteCollected, ...]
    # Set if the run has already stopped.
    stop: Stop | None


@dataclass(frozen=True)
class Ended:
    stop: Stop | None
    # Each of these must be reported as an error.
    not_run: tuple[NotRun, ...] = ()
    # What makes the run incomplete, although every test may have a result.
    problems: tuple[str, ...] = ()
    # Shown once, such as the output of a failed install.
    details: str = ""
    # One for each matrix entry.
    session_codes: tuple[SessionCode, ...] = ()
    # A call of `pytest.exit` that has ended every matrix entry without stopping the run.
    exit_call: EarlyEnd | None = None
    # The files in which no test was deselected or left without a result.
    whole_files: frozenset[str] = frozenset()
    is_out_of_money: bool = False
    # What a run of all the tests would cost at this run's pace, if it has shown one.
    cost_to_finish: float | None = None
    artifacts: int = 0
    artifacts_folder: Path | None = None
    # The patterns of `artifacts` for which no file has come.
    unmatched_artifacts: tuple[str, ...] = ()
    synced: SyncResult = field(default_factory=SyncResult)


@dataclass(frozen=True)
class Settled:
    progress: Progress
    # The machines that may still be billing, and why they are not known to be gone.
    survivors: tuple[str, ...]
    why_not_gone: str
    # The provider's own figures in dollars, by machine id, where it has them.
    transfer_costs: dict[str, float] = field(default_factory=dict)


EngineEvent = ForUser | Collected | Output | Ended | Settled


def progress_of(run: Run, started: float, now: float) -> Progress:
    return Progress(
        started,
        now,
        run.fleet.deadline,
        run.limits.budget,
        tuple(dataclasses.replace(m, phases=dict(m.phases)) for m in run.fleet.machines),
        run.tests_known,
        run.tests_finished,
        run.is_collected,
        run.over,
        run.live,
    )


def _whole_files(run: Run) -> frozenset[str]:
    whole, partial = set[str](), set[str]()
    for entry in run.entries.values():
        for test in entry.tally.suite.tests:
            is_whole = test.done and not entry.tally.listings[test.scope].deselected
            (whole if is_whole else partial).add(file_of(test.item.nodeid))
    return frozenset(whole - partial)


def end_of(run: Run, now: float) -> Ended:
    stop, tallies = run.stop_reason, [entry.tally for entry in run.entries.values()]
    exit_calls = [tally.sessions.exit(bool(tally.suite.size)) for tally in tallies]
    return Ended(
        stop,
        tuple(run.not_run()),
        tuple(problem for tally in tallies for problem in tally.problems),
        (stop and stop.details) or run.details,
        tuple(tally.sessions.code() for tally in tallies),
        # In a matrix, one entry's `pytest.exit` must not decide for the others.
        exit_calls[0] if all(exit_calls) else None,
        _whole_files(run),
        run.fleet.out_of_money,
        run.cost_to_finish(now),
    )
