"""Passes a debugger's output to the controller, and the user's lines to the debugger."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from typing import TYPE_CHECKING

from ...protocol import events, runner
from ...protocol.journal import dump

if TYPE_CHECKING:
    from .session import Session

# How soon a debugger that waits for the user notices that the run has stopped.
_POLL_S = 0.2


class DebuggerRelay:
    """Reads the messages of one test process in its session's place."""

    def __init__(self, session: Session) -> None:
        self.session, self.process = session, session.process
        self.supervisor = session.supervisor
        self.usual_output = self.process.on_output
        # Set while the process is in the debugger: its key in `Supervisor.debuggers`.
        self.number: int | None = None
        self.paused_until = 0.0
        # The serial of the message that waits for the user's line.
        self.question: int | None = None
        self.lock = threading.Lock()

    def receive(self, timeout: float, wake: int | None = None) -> runner.Message | None:
        """As `TestProcess.receive`, but time in the debugger counts for no limit."""
        process, deadline = self.process, time.monotonic() + timeout
        while True:
            if self.supervisor.stopped:
                self._answer("")
            is_paused = self.number is not None and not self.supervisor.stopped
            message = process.receive(_POLL_S if is_paused else deadline - time.monotonic(), wake)
            if is_paused:
                deadline += self._postpone_limits()
            if message and message["t"] == "debugger":
                self._heard(message)
                continue
            # After `--trace` or `next`, a test can end without a word from its debugger.
            if process.code is not None or (message and self.question is None):
                self.leave()
            is_woken = wake is not None and select.select([wake], [], [], 0)[0]
            if message or is_woken or process.code is not None or not is_paused:
                return message

    def _postpone_limits(self) -> float:
        seconds = time.monotonic() - self.paused_until
        self.paused_until += seconds
        for timed in (self.session, self.session.watch):
            if timed and timed.since:
                timed.since += seconds
        return seconds

    def _heard(self, message: runner.Debugger) -> None:
        process, state = self.process, message["state"]
        if process.pipe in process.sources and select.select([process.pipe], [], [], 0)[0]:
            process.read_from(process.pipe)
        if state == "left":
            self.leave()
        elif self.number is None:
            self._enter()
        if state == "asks":
            prompt, process.unsent = process.unsent, b""
            self.question = message["serial"]
            self._report("asks", prompt.decode(errors="replace"))
        else:
            self._reply(message["serial"], "")

    def _enter(self) -> None:
        process, debuggers = self.process, self.supervisor.debuggers
        with self.supervisor.journal.changed:
            self.number = len(debuggers)
            debuggers.append(self)
        self.paused_until = time.monotonic()
        # Unless output is streamed, the debugger's first lines are among what is kept for the end.
        kept = b"" if self.usual_output else process.output[: process.output.rfind(b"\n") + 1]
        process.on_output = lambda text: self._report("prints", text)
        self._report("prints", kept.decode(errors="replace"))

    def leave(self) -> None:
        if self.number is not None:
            self._report("left", "")
            self.number = self.question = None
            self.process.on_output = self.usual_output
            if self.process.code is None:
                self.process.output = b""

    def _report(self, state: events.DebuggerState, text: str) -> None:
        journal = self.supervisor.journal
        if self.number is not None and (state != "prints" or journal.output_left > 0):
            event = events.Debugger(t="debugger", n=self.number, state=state, text=text)
            self.supervisor.answer(journal.fit(event))

    def typed(self, number: int, line: str | None) -> None:
        """Called on the thread that reads the commands."""
        if number == self.number and not self._answer(line) and line is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGINT)

    def _answer(self, line: str | None) -> bool:
        with self.lock:
            serial, self.question = self.question, None
        if serial is not None:
            self._reply(serial, line)
        return serial is not None

    def _reply(self, serial: int, line: str | None) -> None:
        def write() -> None:
            with contextlib.suppress(OSError):
                # It fails at once if the process is dead.
                pipe = os.open(self.process.scratch + runner.REPLIES, os.O_WRONLY | os.O_NONBLOCK)
                os.set_blocking(pipe, True)
                with open(pipe, "wb") as file:
                    file.write(dump([serial, line]) + b"\n")

        # A long line may block, and our caller must not.
        threading.Thread(target=write, daemon=True).start()
