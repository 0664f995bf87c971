"""Units of work: lists of tests that one worker takes whole, and the queue in which they wait."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from operator import attrgetter

from ..protocol.requirements import Requirements
from .suite import Test, connect

# A file that takes less than this stays in one process, with its fixtures.
LONG_S = 1.0
_SHORTEST_PIECE_S = 0.05
_BY_RANK = attrgetter("rank")


class Unit:
    def __init__(self, tests: list[Test], is_piece: bool = False) -> None:
        self.tests = tests
        self.needs = tests[0].item.needs
        self.weight = sum(test.weight for test in tests)
        self.recorded = sum(test.recorded for test in tests)
        # Part of a long file, whose other parts are units too.
        self.is_piece = is_piece
        # For a rerun: the machine where the test failed.
        self.failed_on: object = None
        # Set if no other machine may take it.
        self.only_on: object = None
        # The queue goes by this, and then by pytest's order.
        self.priority = 0.0


def bundles(tests: Iterable[Test]) -> list[list[Test]]:
    """Each file's tests with the same needs, joined with the files that they are tied to."""
    files: defaultdict[tuple[str, Requirements], list[Test]] = defaultdict(list)
    for test in tests:
        files[test.file, test.item.needs].append(test)
    joined = connect(files, lambda key: [key, *(t for test in files[key] for t in test.item.ties)])
    return [sorted((test for key in keys for test in files[key]), key=_BY_RANK) for keys in joined]


def split(
    tests: list[Test], seconds: Callable[[Test], float], least: float, workers: int
) -> tuple[list[Test], list[Unit]]:
    """Cut up the files that take `least` seconds or more. Returns the other tests, and the pieces.

    The pieces get smaller towards the end, so that workers who take them in order finish together.
    """
    per_file: defaultdict[str, float] = defaultdict(float)
    members: Counter[tuple[int, str]] = Counter()
    for test in tests:
        per_file[test.file] += seconds(test)
        members[id(test.group), test.file] += 1
    rest, atoms = [], []
    for test in tests:
        # A group can be part of a piece only if all of it is here, in one file.
        if per_file[test.file] < least or members[id(test.group), test.file] < len(test.group):
            rest.append(test)
        elif not test.group or test is test.group[0]:
            atoms.append(test.group or [test])
    left = sum(seconds(test) for atom in atoms for test in atom)
    pieces: list[list[Test]] = []
    room = -1.0
    for atom in atoms:
        size = sum(map(seconds, atom))
        if size > room:
            pieces.append([])
            room = max(left / (3 * workers), _SHORTEST_PIECE_S)
        pieces[-1] += atom
        room, left = room - size, left - size
    return rest, [Unit(sorted(piece, key=_BY_RANK), True) for piece in pieces]


def untangle(units: list[Unit], workers: int) -> list[Unit]:
    """Where pytest's order mixes the files, as `--ff` does, make one unit for each worker.

    Otherwise a worker would have to go back, and so start a new process, for every file.
    """
    ends: list[float] = []
    for unit in sorted(units, key=lambda unit: unit.tests[0].rank):
        while ends and ends[0] < unit.tests[0].rank:
            heapq.heappop(ends)
        heapq.heappush(ends, unit.tests[-1].rank)
        if len(ends) > workers:
            break
    else:
        return units
    shares: list[list[Test]] = [[] for _ in range(workers)]
    loads = [0.0] * workers
    for unit in sorted(units, key=lambda unit: -unit.weight):
        lightest = loads.index(min(loads))
        shares[lightest] += unit.tests
        loads[lightest] += unit.weight
    return [Unit(sorted(share, key=_BY_RANK)) for share in shares if share]


class Queue:
    def __init__(self) -> None:
        self.by_needs: dict[Requirements, list[Unit]] = {}
        self.tests = 0
        self.recorded = 0.0
        # The units that are known to be long, longest first.
        self._long: list[Unit] = []

    def put(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self.by_needs.setdefault(unit.needs, []).append(unit)
            self._count(unit, 1)
            if unit.recorded >= LONG_S:
                self._long.append(unit)
        for waiting in self.by_needs.values():
            waiting.sort(key=lambda unit: (-unit.priority, unit.tests[0].rank))
        self._long.sort(key=lambda unit: -unit.recorded)

    def remove(self, unit: Unit) -> None:
        self.by_needs[unit.needs].remove(unit)
        self._count(unit, -1)
        if unit.recorded >= LONG_S:
            self._long.remove(unit)

    def _count(self, unit: Unit, sign: int) -> None:
        self.tests += sign * len(unit.tests)
        self.recorded += sign * unit.recorded

    def kinds(self) -> list[Requirements]:
        """What few machines can run goes first, and what keeps a machine to itself last."""
        waiting = (needs for needs, units in self.by_needs.items() if units)
        return sorted(waiting, key=lambda needs: (not needs.alone, needs), reverse=True)

    def waiting(self, suits: Callable[[Requirements], bool]) -> Iterable[Unit]:
        return (unit for needs in self.kinds() if suits(needs) for unit in self.by_needs[needs])

    def more_urgent(
        self, first: Unit, accepts: Callable[[Unit], bool], seconds_left: float, restart: float
    ) -> Unit:
        """`first`, or a later unit so long that it would end the run late if it waited."""
        for unit in self._long:
            if unit.recorded <= max(seconds_left - first.recorded, first.recorded + restart):
                break
            if (unit.needs, unit.priority) == (first.needs, first.priority) and accepts(unit):
                return unit
        return first

    def at_hand(
        self, first: Unit, accepts: Callable[[Unit], bool], files: Container[object]
    ) -> Unit:
        """`first`, or a unit almost as long whose file is one of `files`."""
        for unit in itertools.islice(self.by_needs[first.needs], 32):
            is_as_long = unit.priority >= 0.7 * first.priority > 0
            if is_as_long and unit.tests[0].scope in files and accepts(unit):
                return unit
        return first
