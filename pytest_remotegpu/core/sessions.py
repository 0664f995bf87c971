"""What the pytest sessions on the machines say of the exit code, beyond their results.

A session's code usually follows from its results, and then it adds nothing. But a hook may set
another, and a test may call `pytest.exit`. With one session, its code is the run's. With several,
any of them can fail the run, and the run passes in spite of failures only if each session that had
one says so.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..protocol.events import Status, StopReason


@dataclass(frozen=True)
class EarlyEnd:
    """pytest has left its loop by itself."""

    reason: StopReason
    text: str
    code: int


@dataclass(frozen=True)
class SessionCode:
    """What the sessions of one matrix entry say of the exit code."""

    # None if they leave it to the results.
    code: int | None
    has_failures: bool
    # If set, `code` holds only where the results imply this one.
    instead_of: int | None = None

    def given(self, implied: int) -> int | None:
        """`implied` is what the results of all sessions make of it. None if that stands."""
        return self.code if self.instead_of in (None, implied) else None


class Sessions:
    def __init__(self) -> None:
        self._raised: int | None = None
        self._exit: EarlyEnd | None = None
        self._exit_without_tests: EarlyEnd | None = None
        # The first session that ended without having been given a test.
        self._idle: Status | None = None
        self._any_worked = self._any_lowered = self._any_upheld = self._any_fatal = False
        # The workers whose present process has reported a failure.
        self._failing: set[Hashable] = set()

    def failed(self, worker: Hashable, fatal: bool) -> None:
        """No hook has seen a `fatal` failure, so none can excuse it."""
        self._failing.add(worker)
        self._any_fatal |= fatal

    def ended(self, worker: Hashable, status: Status | None) -> None:
        has_failed = worker in self._failing
        self._failing.discard(worker)
        self._any_upheld |= has_failed and (not status or status["code"] != 0)
        if not status:
            return
        if status["idle"]:
            self._idle = self._idle or status
            return
        code, stop = status["code"], status["stop"]
        self._any_worked = True
        # Reaching `--maxfail` says no more than the failures do.
        if code and (code != status["implied"] or (stop and stop["reason"] != "fail")):
            self._raised = self._raised or code
        self._any_lowered |= not code and status["implied"] != 0
        if stop and stop["reason"] == "exit":
            end = EarlyEnd("exit", stop["text"], code)
            if stop["at_end"] or "before" in stop:
                self._exit = self._exit or end
            else:
                self._exit_without_tests = end

    def exit(self, has_tests: bool) -> EarlyEnd | None:
        """A call of `pytest.exit` that did not have to stop the other processes.

        One that came before its process had any test says nothing of the tests that others ran.
        """
        idle = None if self._any_worked else self._idle
        if idle and idle["stop"] and idle["stop"]["reason"] == "exit":
            return EarlyEnd("exit", idle["stop"]["text"], idle["code"])
        return self._exit or (None if has_tests else self._exit_without_tests)

    def code(self) -> SessionCode:
        has_failures = self._any_upheld or self._any_fatal or bool(self._failing)
        if self._raised or self._any_fatal:
            return SessionCode(self._raised, has_failures)
        if not self._any_worked and (idle := self._idle):
            code = None if idle["code"] == idle["implied"] else idle["code"]
            return SessionCode(code, has_failures, instead_of=idle["implied"])
        is_lowered = self._any_lowered and not has_failures
        return SessionCode(0 if self._exit or is_lowered else None, has_failures)


def combined_code(entries: Sequence[SessionCode], implied: int) -> int | None:
    """For a matrix: no entry's sessions can excuse the failures of another's."""
    codes = [each.given(implied) for each in entries]
    if raised := next(filter(None, codes), None):
        return raised
    is_upheld = any(code is None and e.has_failures for code, e in zip(codes, entries, strict=True))
    return 0 if 0 in codes and not is_upheld else None
