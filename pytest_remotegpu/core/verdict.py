"""The exit code of a run. Nothing else decides it."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import INCOMPLETE

OK, TESTS_FAILED, INTERRUPTED, NO_TESTS = 0, 1, 2, 5


@dataclass(frozen=True)
class Outcome:
    # What pytest makes of the results. Failures that a baseline knows are not counted.
    implied: int
    # The code of a stop from our side: a signal, or a setting or key that cannot work.
    stop_code: int | None = None
    # What the sessions on the machines say instead of `implied`. See `sessions.py`.
    session_code: int | None = None
    # The exit code of a process that died after its last test.
    crash_code: int = 0
    # Something that should have run did not. Those errors are part of `implied`.
    is_incomplete: bool = False
    # A test or a collector has really failed, and no baseline knows that.
    has_new_failures: bool = False
    # A machine may still be billing, or the run report could not be written.
    has_loose_ends: bool = False


def exit_code(outcome: Outcome) -> int:
    if outcome.stop_code is not None:
        return outcome.stop_code
    code = outcome.implied if outcome.session_code is None else outcome.session_code
    code = outcome.crash_code or code
    # A real failure says more than a test that did not run, so it keeps its code.
    if code == TESTS_FAILED and outcome.is_incomplete and not outcome.has_new_failures:
        return INCOMPLETE
    if code in (OK, NO_TESTS) and (outcome.is_incomplete or outcome.has_loose_ends):
        return INCOMPLETE
    return code
