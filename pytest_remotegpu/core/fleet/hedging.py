"""When a slow boot is worth a rival. The first of the two to speak stays."""

from __future__ import annotations

from ..model import Limits, Machine, State

OUTPACED = "outpaced"
# A rival must leave the lion's share of the money to the machines that work.
SHARE_FOR_A_RIVAL = 0.25
_LEAST_PATIENCE_S = 60.0
_SLOW = 1.25
# Twice what sshd has been seen to take.
_LOGIN_PATIENCE_S = 80.0


def patience(expected_boot: float) -> float:
    return max(_LEAST_PATIENCE_S, _SLOW * expected_boot)


def is_slow(machine: Machine, limits: Limits, live: bool, now: float) -> bool:
    """A machine that waits in a queue is not slow: its rival would wait behind it."""
    if machine.state is not State.UP or machine.heard_at or machine.is_queued or machine.was_warm:
        return False
    if machine.running_at:
        # A log may take minutes to show what is there already.
        return live and now >= machine.running_at + _LOGIN_PATIENCE_S
    since = machine.queued_at or machine.answered_at or now
    return now >= since + patience(machine.offer.boot_s or limits.typical_boot)
