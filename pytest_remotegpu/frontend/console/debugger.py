"""Gives the terminal to a debugger on a machine, and holds back all else until it is done.

Only lines travel. They are edited here, and what comes back is printed as any text of a machine's
is, so the machine never has the terminal itself.
"""

from __future__ import annotations

import os
import re
import signal
import time
from collections import deque
from functools import cached_property

from ...core.fleet.budget import runs_out_at
from ...core.fleet.machine import Machine
from ...core.model import Debugging, Notice
from ...engine.engine import Engine
from ...engine.events import EngineEvent, Progress
from ...providers.base import Provider
from ...text import dollars, format_duration
from .keyboard import Keyboard, handling
from .terminal import Console

_WAIT_S = 0.05
_WARN_WITH_S_LEFT = (300, 60, 15)
_PRESSES_TO_END = 3
# For how long input that may have nobody behind it gets to deliver its first line.
_FIRST_LINE_S = 30.0
_LONGEST_PROMPT = 200
_NO_INPUT = (
    "The debugger has no terminal and no input, so it quits. Run this in a terminal, or pipe its "
    "commands in. To pass over every breakpoint(), add --remote-gpu-env=PYTHONBREAKPOINT=0."
)


def _as_prompt(text: str) -> str:
    """Its last character is a space, so that no text after it can complete a workflow command."""
    plain = re.sub(r"\x1b\[[0-9;]*m|\n", "", text)[-_LONGEST_PROMPT:].lstrip(": \t")
    return plain and plain.removesuffix(" ") + " "


class Debugger:
    """A `Feed` in front of the engine."""

    def __init__(self, engine: Engine, console: Console, provider: Provider) -> None:
        self._engine, self._console, self._provider = engine, console, provider
        # The debugger that has the terminal, or that had it last.
        self._current: Debugging | None = None
        # What it has sent, up to its end; and all other events, which wait.
        self._own: deque[Debugging] = deque()
        self._held: deque[EngineEvent] = deque()
        self._has_left = False
        self._warnings = deque(_WARN_WITH_S_LEFT)
        # Presses of Ctrl-C since the last line, and how many of them have been passed on.
        self._presses = self._presses_sent = 0
        self._has_had_input = self._has_no_input = False

    @property
    def was_used(self) -> bool:
        return self._current is not None

    @property
    def progress(self) -> Progress:
        return self._engine.progress

    def interrupt(self, cause: str) -> None:
        self._engine.interrupt(cause)

    def next_event(self, timeout: float) -> EngineEvent | None:
        event = self._held.popleft() if self._held else self._engine.next_event(timeout)
        if not isinstance(event, Debugging):
            return event
        if self._engine.progress.machines[event.machine].is_wanted:
            self._begin(event)
            with handling("SIGINT", self._on_ctrl_c) as self._usual_on_ctrl_c:
                self._converse()
            self._console.reset_colours()
        return None

    @cached_property
    def _keyboard(self) -> Keyboard:
        self._console.release_stdin()
        return Keyboard()

    @property
    def _machine(self) -> Machine:
        assert self._current
        return self._engine.progress.machines[self._current.machine]

    def _begin(self, first: Debugging) -> None:
        is_same_machine = self._current and self._current.machine == first.machine
        self._current, self._has_left = first, False
        self._presses = self._presses_sent = 0
        self._own.clear()
        events, self._held = [first, *self._held], deque()
        for event in events:
            self._sort(event)
        self._console.step_aside()
        if not is_same_machine:
            machine, price = self._machine, self._machine.offer.price_per_hour
            facts = ", ".join(filter(None, [machine.gpu, f"{dollars(price)}/h" if price else ""]))
            name = f"{machine.name} ({facts})" if facts else machine.name
            self._console.show(Notice(f"Debugging on {name}. {self._end()[1]}."), always=True)

    def _sort(self, event: EngineEvent) -> None:
        current = self._current
        if (
            isinstance(event, Debugging)
            and current
            and (event.machine, event.number) == (current.machine, current.number)
            and not self._has_left
        ):
            self._own.append(event)
            self._has_left = event.state == "left"
        else:
            self._held.append(event)

    def _gather(self, timeout: float) -> None:
        until = time.monotonic() + _WAIT_S
        while event := self._engine.next_event(timeout):
            self._sort(event)
            timeout = 0
            if time.monotonic() > until:
                break

    def _converse(self) -> None:
        """Returns once the debugger has let its test go on, or its machine is gone."""
        console = self._console
        prompt: str | None = None
        while True:
            machine = self._machine
            self._gather(0 if self._own or prompt is not None else _WAIT_S)
            while self._own:
                event = self._own.popleft()
                if event.state == "left":
                    return
                if event.state == "asks":
                    prompt = _as_prompt(event.text)
                elif event.text:
                    console.plain(event.text.removesuffix("\n"))
            if machine.end:
                console.alert(f"The debugger has ended with its machine ({machine.end}).")
                return
            if console.broken:
                return
            self._warn_of_the_end()
            if self._presses > self._presses_sent:
                self._pass_on_ctrl_c()
                prompt = None
            elif prompt is not None and (line := self._read(prompt)) is not None:
                self._send(line)
                prompt = None

    def _send(self, line: str | None) -> None:
        assert self._current
        self._engine.type_into(self._current, line)

    # The user's input.

    def _read(self, prompt: str) -> str | None:
        """None if there is something to attend to first."""
        keyboard, console = self._keyboard, self._console
        is_attended = self._has_had_input or (keyboard.is_terminal and not os.environ.get("CI"))
        give_up_at = float("inf") if is_attended else time.monotonic() + _FIRST_LINE_S

        def has_news() -> bool:
            self._gather(0)
            is_due = self._is_warning_due() or time.monotonic() > give_up_at
            return bool(
                is_due or self._own or self._machine.end or self._presses > self._presses_sent
            )

        console.reset_colours()
        line = "" if self._has_no_input else keyboard.read(prompt, has_news)
        if line is None and time.monotonic() > give_up_at:
            line = ""
        if line is None or (line == "" and not is_attended):
            console.plain("")
        if line == "" and not is_attended and not self._has_no_input:
            self._has_no_input = True
            console.show(Notice(_NO_INPUT, warning=True))
        if line and any(key in line for key in self._provider.secrets):
            console.alert("That line holds the account key, which no machine gets.")
            return None
        if line:
            self._has_had_input = True
            self._presses = self._presses_sent = 0
        return line

    def _on_ctrl_c(self, number: int, frame: object) -> None:
        """A machine must not be able to keep the user at its prompt."""
        if os.isatty(0) and self._presses + 1 < _PRESSES_TO_END:
            self._presses += 1
        elif callable(self._usual_on_ctrl_c):
            self._usual_on_ctrl_c(signal.SIGINT, frame)

    def _pass_on_ctrl_c(self) -> None:
        self._presses_sent, self._keyboard.draft = self._presses, ""
        self._send(None)
        if self._presses + 1 == _PRESSES_TO_END:
            self._console.show(Notice("One more Ctrl-C ends the run.", warning=True))

    # Money and time.

    def _end(self) -> tuple[float, str]:
        """The seconds until the run must end, and a sentence that says so."""
        progress = self._engine.progress
        out_of_money = runs_out_at(progress.machines, progress.budget, progress.now)
        seconds = min(out_of_money, progress.deadline) - progress.now
        is_money = out_of_money < progress.deadline
        limit = f"`budget` of {dollars(progress.budget)}" if is_money else "`timeout`"
        return seconds, f"The {limit} ends this run in {format_duration(seconds)}"

    def _is_warning_due(self) -> bool:
        return bool(self._warnings) and self._end()[0] < self._warnings[0]

    def _warn_of_the_end(self) -> None:
        if self._is_warning_due():
            text = f"{self._end()[1]}, and the debugger with it."
            self._console.show(Notice(text, warning=True))
        while self._is_warning_due():
            self._warnings.popleft()
