"""Destroying machines until a listing confirms that they are gone."""

from __future__ import annotations

from dataclasses import dataclass

from ...errors import KeyRefused
from ..model import Action, Destroy, DestroyAnswered
from .machine import Machine, Trigger

# A destroyed machine may stay listed for about this long.
_RETRY_AFTER_S = 3.0


@dataclass
class _Attempt:
    """The destroy requests for one machine."""

    in_flight: int = 0
    answered_at: float | None = None
    accepted_at: float | None = None
    # Success for a batch does not prove that each machine in it was destroyed.
    accepted_singly: bool = False
    failed: bool = False


class Teardown:
    def __init__(self, actions: list[Action]) -> None:
        self._actions = actions
        self._attempts: dict[Machine, _Attempt] = {}
        self._urgent = False
        self.key_refused = False
        self.last_error = ""

    def begin(self, machine: Machine) -> None:
        machine.fire(Trigger.DESTROY)
        machine.gone_at = None
        self._attempts[machine] = _Attempt()

    def hurry(self) -> None:
        """Send one request for all, since single requests may be waiting at a rate limit."""
        self._urgent = True

    @property
    def all_answered(self) -> bool:
        return all(attempt.answered_at is not None for attempt in self._attempts.values())

    def answered(self, event: DestroyAnswered, now: float) -> None:
        self.key_refused = isinstance(event.error, KeyRefused)
        if event.error:
            self.last_error = str(event.error)
        for machine, attempt in self._attempts.items():
            if machine.id in event.ids:
                attempt.in_flight = max(0, attempt.in_flight - 1)
                attempt.answered_at, attempt.failed = now, event.error is not None
                if not event.error:
                    attempt.accepted_at = now
                    attempt.accepted_singly |= len(event.ids) == 1

    def absent(self, machine: Machine, asked_at: float, now: float) -> None:
        """A listing that was requested at `asked_at` lacks this machine.

        New machines are listed late. So one that was never listed counts as gone only if the
        provider has also accepted a request to destroy only it.
        """
        attempt = self._attempts[machine]
        accepted = attempt.accepted_at is not None and attempt.accepted_at <= asked_at
        was_listed = machine.listed_at is not None
        if was_listed or (accepted and attempt.accepted_singly):
            machine.fire(Trigger.ABSENT)
            machine.confirmed_at = now
            seen_since = was_listed and (machine.listed_at or 0) > (attempt.accepted_at or 0) + 2
            machine.gone_at = now if seen_since else attempt.accepted_at or now
            del self._attempts[machine]

    def step(self, now: float) -> None:
        together: list[str] = []
        singly: list[str] = []
        for machine, attempt in self._attempts.items():
            assert machine.id is not None
            fresh = attempt.answered_at is None
            due = not attempt.in_flight and (
                attempt.answered_at is None or now >= attempt.answered_at + _RETRY_AFTER_S
            )
            if due or (self._urgent and fresh):
                attempt.in_flight += 1
                (together if fresh else singly).append(machine.id)
        self._urgent = False
        if together:
            self._actions.append(Destroy(tuple(together)))
        failed = [m.id for m, a in self._attempts.items() if m.id in singly and a.failed]
        # After an error, many machines would take too long one by one.
        if len(failed) > 4:
            self._actions.append(Destroy(tuple(filter(None, failed))))
            singly = [each for each in singly if each not in failed]
        self._actions.extend(Destroy((each,)) for each in singly)
