"""Pieces of work for the shared queue: making them, weighing them and splitting them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .fleet.machine import Machine
from .records import NO_REQUIREMENTS, Requirements
from .shards.plan import Plan
from .suite import File

_LONG_TEST_S = 1.0


@dataclass(frozen=True)
class Piece:
    file: File
    # None for the whole of a file that nobody has begun, whatever its ids turn out to be.
    positions: tuple[int, ...] | None = None

    def expand(self) -> Sequence[int]:
        return range(len(self.file.cases)) if self.positions is None else self.positions


@dataclass(frozen=True, eq=False)
class Task:
    # One worker must run them in order, because they share an `xdist_group`.
    pieces: tuple[Piece, ...]
    needs: Requirements = NO_REQUIREMENTS
    # For a test that runs again: the machine where it failed.
    failed_on: Machine | None = None
    # Only where nothing but this decides its place in the queue.
    weight: float = 0.0


def weigher(file: File, plan: Plan) -> Callable[[int], float]:
    """Estimates the seconds of the test at a position."""
    average = plan.weights.get(file.name, len(file.cases)) / max(1, len(file.cases))
    cases = file.cases
    return lambda position: plan.durations.get(cases[position].nodeid, average) + 0.001


def make_tasks(files: list[File], plan: Plan, failed_first: bool, in_order: bool) -> list[Task]:
    """The queue: known failures first if asked for, then pytest's order or longest first."""
    bundles: list[list[File]] = []
    bundle_of: dict[str, list[File]] = {}
    order = {file: index for index, file in enumerate(files)}
    for file in files:
        bundle = [file]
        for group in {case.group for case in file.cases if case.group is not None}:
            other = bundle_of.get(group)
            if other and other is not bundle:
                bundle.extend(other)
                other.clear()
                bundle_of.update({g: bundle for g, each in bundle_of.items() if each is other})
            bundle_of[group] = bundle
        bundles.append(bundle)

    first: list[Task] = []
    rest: list[Task] = []
    for bundle in bundles:
        for task in _by_needs(sorted(bundle, key=order.__getitem__)):
            piece, *others = task.pieces
            file = piece.file
            failed = set(file.listing.failed_before).intersection(piece.expand())
            if not (failed_first and (failed or any(p.file.listing.failed_before for p in others))):
                rest.append(task)
            elif others or len(failed) == len(piece.expand()) or any(c.group for c in file.cases):
                first.append(task)
            else:
                passed = tuple(position for position in piece.expand() if position not in failed)
                first.append(Task((Piece(file, tuple(sorted(failed))),), task.needs))
                rest.append(Task((Piece(file, passed),), task.needs))
    if not in_order:
        rest = [Task(task.pieces, task.needs, weight=weight_of(task, plan)) for task in rest]
        rest.sort(key=lambda task: -task.weight)
    return first + rest


def weight_of(task: Task, plan: Plan) -> float:
    return sum(sum(map(weigher(piece.file, plan), piece.expand())) for piece in task.pieces)


def _by_needs(files: list[File]) -> Iterator[Task]:
    """A task for each kind of need. A group needs whatever any of its tests does."""
    of_group: defaultdict[str, Requirements] = defaultdict(Requirements)
    for file in files:
        for case in file.cases:
            if case.group is not None:
                of_group[case.group] = of_group[case.group].joined(case.needs)
    pieces: defaultdict[Requirements, list[Piece]] = defaultdict(list)
    for file in files:
        positions: defaultdict[Requirements, list[int]] = defaultdict(list)
        for position, case in enumerate(file.cases):
            positions[case.needs if case.group is None else of_group[case.group]].append(position)
        for needs, found in positions.items():
            pieces[needs].append(Piece(file, tuple(found) if len(positions) > 1 else None))
    return (Task(tuple(found), needs) for needs, found in pieces.items())


def shared_groups(files: list[File]) -> set[str]:
    """The groups that span files. Their tests are never taken over."""
    files_of: defaultdict[str, set[str]] = defaultdict(set)
    for file in files:
        for case in file.cases:
            if case.group is not None:
                files_of[case.group].add(file.name)
    return {group for group, names in files_of.items() if len(names) > 1}


def choose_tail(
    file: File, owed: list[int], share: float, fixed_groups: set[str], plan: Plan
) -> list[int]:
    """About `share` of the time in `owed`, from its end, and groups only whole."""
    weigh = weigher(file, plan)
    # The first is running, and pytest has been told that the second is next.
    movable = set(owed[2:])
    members: defaultdict[str, list[int]] = defaultdict(list)
    for position, case in enumerate(file.cases):
        if case.group is not None:
            members[case.group].append(position)
    wanted = share * sum(map(weigh, owed))
    chosen: set[int] = set()
    for position in reversed(owed[2:]):
        group = file.cases[position].group
        together = [position] if group is None else members[group]
        if position in chosen or group in fixed_groups or not movable.issuperset(together):
            continue
        weight = sum(map(weigh, together))
        if chosen and weight > 2 * wanted:
            break
        chosen.update(together)
        wanted -= weight
    return sorted(chosen)


def long_cases_first(file: File, positions: list[int], plan: Plan) -> list[int]:
    """A long test that starts last keeps the whole run waiting. Parametrized ones may be moved."""
    weigh = weigher(file, plan)
    long = max(_LONG_TEST_S, 3 * sum(map(weigh, positions)) / len(positions))
    movable = (p for p in positions if file.cases[p].group is None and "[" in file.cases[p].nodeid)
    first = sorted((p for p in movable if weigh(p) >= long), key=weigh, reverse=True)
    return list(dict.fromkeys([*first, *positions]))
