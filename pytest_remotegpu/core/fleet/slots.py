"""A slot, which is a scheduler's request for one machine, and how its machines are paid for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from ...protocol.spec import Shard
from ..model import Limits, MachineSpec
from .machine import End, Machine

# A fixed lease cannot be shortened later, so this part of the money is held back for replacements.
_HELD_FOR_REPLACEMENTS = 0.15


@dataclass(frozen=True)
class RenewableLease:
    """For a two-way link: a short lease, which the controller keeps extending."""

    renewable: ClassVar[bool] = True

    def assignment(self) -> None:
        """The machine gets its work over the link."""

    def first_term(self, limits: Limits) -> float:
        """The seconds to reserve for a new machine, if the budget allows."""
        return limits.boot_timeout + limits.lease

    def hedge_term(self, limits: Limits, slow: Machine) -> float:
        return self.first_term(limits)

    def spendable(self, dollars: float) -> float:
        return dollars


@dataclass(frozen=True)
class FixedLease:
    """For a one-way link: the deadline and the work are fixed in the create request."""

    renewable: ClassVar[bool] = False
    # Describes the work that is left, at the moment when a machine is rented for it.
    assignment: Callable[[], Shard]

    def first_term(self, limits: Limits) -> float:
        return limits.timeout

    def hedge_term(self, limits: Limits, slow: Machine) -> float:
        """A hedge has the same tests to run as the slow machine, so it needs the same time."""
        return slow.paid_until - slow.created_at

    def spendable(self, dollars: float) -> float:
        return dollars * (1 - _HELD_FOR_REPLACEMENTS)


LeasePolicy = RenewableLease | FixedLease


@dataclass(eq=False)
class Slot:
    number: int
    kind: MachineSpec
    lease: LeasePolicy = RenewableLease()
    # Whether the fleet is to keep a machine in it.
    open: bool = False
    # Whether the fleet has given up on it. It cannot be opened again.
    failed: bool = False
    machine: Machine | None = None
    # How many of its machines have failed.
    failures: int = 0
    # How many offers in a row were taken by someone else before we could rent them.
    offers_missed: int = 0
    # How its latest machine ended.
    last_end: End | None = None
    # A second machine, rented while the first is slow to boot, and how many there have been.
    hedge: Machine | None = None
    hedges: int = 0
    # Set by the scheduler when the other machines will finish before a new one could begin.
    too_late: bool = False
