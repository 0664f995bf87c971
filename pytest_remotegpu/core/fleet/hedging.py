"""When a slow boot is hedged with a second machine. The one that reports first stays."""

from __future__ import annotations

from ..model import Limits, Status
from .machine import Machine, State
from .slots import LeasePolicy

# The most of the remaining money that one hedge may reserve. The rest is for running tests.
MOST_OF_THE_MONEY = 0.25
_LEAST_PATIENCE_S = 60.0
_SLOW = 1.25
# Twice as long as sshd has been seen to take.
_LOGIN_PATIENCE_S = 80.0


def patience(expected_boot: float) -> float:
    """The seconds after which a boot counts as slow."""
    return max(_LEAST_PATIENCE_S, _SLOW * expected_boot)


def is_slow(machine: Machine, limits: Limits, lease: LeasePolicy, now: float) -> bool:
    """A queued machine is not slow: its hedge would wait in the same queue."""
    is_queued = machine.status is Status.QUEUED
    if machine.state is not State.UP or machine.heard_at or is_queued or machine.was_warm:
        return False
    if machine.running_at:
        # On a one-way link silence proves nothing, since the provider's log can lag by minutes.
        return lease.renewable and now >= machine.running_at + _LOGIN_PATIENCE_S
    since = machine.queued_at or machine.answered_at or now
    return now >= since + patience(machine.offer.boot_s or limits.typical_boot)
