"""A pytest plugin that lets pdb, or any debugger built on it, read what the user types.

pytest's own debugging plugin does all the rest, so `--pdb`, `--trace` and `breakpoint()` behave as
in plain pytest. The debugger's output takes the way of all output, through the process's pipe.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Generator
from json import loads  # Bound now, out of reach of a test's mocks.
from typing import IO, TYPE_CHECKING, Any

import pytest

from ...protocol.events import DebuggerState
from ...protocol.runner import REPLIES, Debugger

if TYPE_CHECKING:
    from .plugin import Runner

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True
_DEBUGGERS = ("bdb", "pdb")


class DebuggerInput:
    """Create it before pytest begins to capture."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.stdout: Any = sys.stdout
        self.replies: IO[bytes] | None = None
        self.serial = 0
        self.lock = threading.RLock()
        # `input` calls this method, since stdin is no terminal. To tests, stdin stays empty.
        sys.stdin.readline = self.readline  # type: ignore[method-assign]

    def readline(self, size: int = -1) -> str:
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        line = self.tell("asks") if any(name in _DEBUGGERS for name in modules) else ""
        if line is None:
            raise KeyboardInterrupt
        return line

    def tell(self, state: DebuggerState) -> str | None:
        """Waits for the daemon's reply, so that later output cannot overtake the message."""
        if os.getpid() != self.runner.pid:
            return ""
        with self.lock:
            # As on a terminal, and with all that is pending written out.
            with contextlib.suppress(OSError, ValueError):
                self.stdout.reconfigure(line_buffering=True)
            if not self.replies:
                path = self.runner.order["scratch"] + REPLIES
                os.mkfifo(path)
                self.replies = os.fdopen(os.open(path, os.O_RDWR), "rb")
            self.serial += 1
            self.runner.send(Debugger(t="debugger", state=state, serial=self.serial))
            # An interrupt may have left the reply to an earlier message unread.
            replies = map(loads, self.replies)
            line: str | None = next(line for serial, line in replies if serial == self.serial)
            return line

    def pytest_enter_pdb(self) -> None:
        self.tell("prints")

    def pytest_leave_pdb(self) -> None:
        self.tell("left")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_exception_interact(self, node: pytest.Item) -> Generator[None, Any, Any]:
        """With `--pdb`, pytest's terminal shows the failure ahead of the prompt."""
        if not node.config.getoption("usepdb", False):
            return (yield)
        self.tell("prints")
        try:
            return (yield from self.runner.recorder.write_to(self.stdout))
        finally:
            self.tell("left")
