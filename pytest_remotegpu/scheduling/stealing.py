"""What can be taken from a busy worker, and when that is worth it.

An idle worker does not take tests from its victim directly. The victim gives back all that it has
not begun, the scheduler returns to it what must stay, and the rest goes into the queue in small
units. All workers then take those in pytest's order, so none has to go back twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from .suite import Test
from .units import LONG_S, Unit, bundles, split
from .workers import Process, Worker

# What is left of a file that has been split already may be shorter, and still be split again.
_SPLIT_AGAIN_S = 0.4
_LEAST_GAIN_S = 0.25


def divide(
    victim: Process, tests: list[Test], seconds: Callable[[Test], float], workers: int
) -> tuple[list[Test], list[Unit]]:
    """Of the tests that a victim gives back: those that must stay, and units of the others."""
    offered = set(tests)
    begun = victim.files_begun | {test.file for test in victim.pending if test not in offered}
    least = _SPLIT_AGAIN_S if victim.has_piece else LONG_S
    staying, units = [], []
    for bundle in bundles(tests):
        groups = {id(test.group): test.group for test in bundle}.values()
        if all(map(offered.issuperset, groups)) and not any(t.file in begun for t in bundle):
            units.append(Unit(bundle))
        else:
            rest, pieces = split(bundle, seconds, least, workers)
            staying += rest
            units += pieces
    return sorted(staying, key=lambda test: test.rank), units


def estimator(victim: Process, now: float) -> Callable[[Test], float]:
    running, pace = victim.running, victim.file_pace.seconds_each(now)
    return lambda test: test.recorded or (pace if running and test.file == running.file else 0.0)


def victims_for(
    thief: Worker, own: Process | None, workers: Iterable[Worker]
) -> Iterable[tuple[Worker, Process]]:
    """The workers with tests to spare that the thief could run in `own`, or in a new process."""
    for worker in workers:
        victim = worker.process
        if victim and victim.spare:
            test = next(reversed(victim.pending))
            # A thief that has run tests keeps its process only by going forward.
            if own and own.last and (own.scope != test.scope or own.last.rank > test.rank):
                continue
            is_beside = worker.host is thief.host and victim.alone
            if thief.knows(test) and thief.host.suits(test.item.needs) and not is_beside:
                yield worker, victim


def choose_victim(
    thief: Worker, workers: Iterable[Worker], restart: float, now: float
) -> Worker | None:
    """`restart` is how long it takes to start a process."""
    least = max(_LEAST_GAIN_S, 0 if thief.process else 2 * restart)
    if thief.process and not thief.is_busy:
        least = -1  # It has collected and has nothing to do, so any gain is free.
    candidates = [
        (victim.seconds_left(now), worker, victim)
        for worker, victim in victims_for(thief, thief.process, workers)
        if victim.pace and not victim.is_releasing and now >= victim.look_again
    ]
    for left, worker, victim in sorted(candidates, key=lambda each: -each[0]):
        if left <= least:
            break
        spare = list(itertools.islice(victim.pending, 2, None))
        if divide(victim, spare, estimator(victim, now), 1)[1]:
            return worker
        # Looking takes time in proportion to the number of tests.
        could_ever = divide(victim, spare, lambda test: LONG_S, 1)[1]
        victim.look_again = now + 0.1 + len(spare) / 20_000 if could_ever else float("inf")
    return None
