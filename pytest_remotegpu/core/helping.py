"""How a worker with nothing to do takes over the end of another's file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..errors import ProtocolError
from ..protocol.ids import to_ranges
from .backlog import Backlog
from .fleet.machine import Machine
from .fleet.slots import Slot
from .pieces import Piece, Task, choose_tail, long_cases_first
from .records import Yielded
from .shards.plan import Plan
from .suite import View
from .workers import Crew, Doing, Worker

# A file that ends sooner than this is left in one process, with its fixtures.
_LEAST_TIME_TO_SPLIT_S = 1.0
_LEAST_TIME_TO_SPLIT_AGAIN_S = 0.4


class Helping:
    """The helper collects the file, the owner is asked for tests, and the helper runs them."""

    def __init__(self, crew: Crew, backlog: Backlog, shards: Sequence[Slot], plan: Plan) -> None:
        self._crew, self._backlog, self._shards, self._plan = crew, backlog, shards, plan
        self.fixed_groups: set[str] = set()
        self._cannot_help: set[tuple[Machine, str]] = set()

    def owners_for(self, shard: Slot) -> Iterator[Worker]:
        """The workers that have tests to spare for this shard's machine, now or soon."""
        return (
            owner
            for owner in self._crew
            if owner.spare_tests() > 0
            and self._crew.file_of(owner).stable
            and (shard.machine, owner.file) not in self._cannot_help
            and self._backlog.suits(shard, owner.needs)
        )

    def _time_left(self, owner: Worker, now: float) -> float:
        """Zero unless it is worth another process."""
        if owner.started_at is None:
            return 0.0
        elapsed = now - owner.started_at
        left = owner.estimate * len(owner.owed) / (len(owner.owed) + owner.reported)
        if elapsed >= _LEAST_TIME_TO_SPLIT_S:
            left = max(left, elapsed / (owner.reported + 1) * len(owner.owed))
        least = _LEAST_TIME_TO_SPLIT_S if owner.whole else _LEAST_TIME_TO_SPLIT_AGAIN_S
        return left if left > max(least, 2 * self._crew.file_of(owner).collect_seconds) else 0.0

    def _helpers_opening(self, file: str) -> int:
        return sum(w.doing is Doing.OPENING_TO_HELP and w.file == file for w in self._crew)

    def offer(self, helper: Worker, now: float) -> None:
        gains = {
            owner: self._time_left(owner, now) / (1 + self._helpers_opening(owner.file))
            for owner in self.owners_for(self._shards[helper.machine.slot])
            if owner.spare_tests() > self._helpers_opening(owner.file)
            and self._crew.has_room(helper.machine, owner.needs)
        }
        if gains and max(gains.values()):
            owner = max(gains, key=gains.__getitem__)
            helper.needs = owner.needs
            self._crew.open(helper, self._crew.file_of(owner), Doing.OPENING_TO_HELP)

    def ask_for_tests(self, helper: Worker, view: View) -> None:
        if view.to_book is not None:
            self._cannot_help.add((helper.machine, helper.file))
        owners = [
            owner
            for owner in self.owners_for(self._shards[helper.machine.slot])
            if (owner.file, owner.needs) == (helper.file, helper.needs)
            and owner.started_at is not None
        ]
        if not owners:
            return
        owner = max(owners, key=Worker.spare_tests)
        promised = {position for _, positions in owner.asked for position in positions}
        owed = [position for position in owner.owed if position not in promised]
        share = 1 / (2 + self._helpers_opening(helper.file))
        positions = choose_tail(view.file, owed, share, self.fixed_groups, self._plan)
        if positions:
            helper.doing = Doing.WAITING_TO_HELP
            owner.asked.append((helper, positions))
            self._crew.send(owner, "yield", positions=to_ranges(positions))
        else:
            owner.keeps_the_rest = True

    def yielded(self, owner: Worker, record: Yielded, now: float) -> None:
        if not owner.asked:
            raise ProtocolError("tests that nobody asked for")
        helper, asked = owner.asked[0]
        given = sorted(set(record.positions))
        if not set(asked).intersection(owner.owed).issuperset(given):
            raise ProtocolError("tests that are not its own")
        owner.asked.popleft()
        helper.doing = Doing.NOTHING
        if not given:
            owner.keeps_the_rest = bool(owner.owed) and asked[-1] in owner.owed
            return
        owner.estimate *= 1 - len(given) / (len(owner.owed) + owner.reported)
        owner.whole = False
        for position in given:
            del owner.owed[position]
        file = self._crew.file_of(owner)
        if helper.machine in self._crew.of:
            self._crew.run(helper, long_cases_first(file, given, self._plan), now)
        else:
            self._backlog.put_first(Task((Piece(file, tuple(given)),), helper.needs))
