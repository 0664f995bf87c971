"""Reads an engine's events on the main thread, and shows its notices and its machines meanwhile."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

from ...core.model import ForUser, Notice, ShowLog, ShowProgress
from ...core.outputs import Output
from ...engine.events import Collected, Ended, EngineEvent, Progress, Settled
from ..console.terminal import Console

_FRAME_S = 0.05
_FIRST_REMINDER_S, _LATER_REMINDERS_S = 5.0, 20.0


class Feed(Protocol):
    """An engine, or what stands in for one."""

    @property
    def progress(self) -> Progress: ...

    def next_event(self, timeout: float) -> EngineEvent | None: ...

    def interrupt(self, cause: str) -> None: ...


class Watcher:
    def __init__(self, engine: Feed, console: Console) -> None:
        self._engine, self._console = engine, console
        self._collected: Collected | None = None
        self._ended: Ended | None = None
        self._settled: Settled | None = None

    def until_collected(self) -> Collected:
        while not self._collected:
            self._frame()
        return self._collected

    def until_ended(self, take: Callable[[Output], None] | None = None) -> Ended:
        """Without `take`, the outputs are dropped."""
        while not self._ended:
            self._frame(take)
        return self._ended

    def until_settled(self) -> Settled:
        remind_at = time.monotonic() + _FIRST_REMINDER_S
        while not self._settled:
            self._frame()
            present = [each.name for each in self._engine.progress.machines if each.is_present]
            if present and time.monotonic() > remind_at:
                remind_at += _LATER_REMINDERS_S
                text = f"Making sure that these are gone: {', '.join(present)}"
                self._console.show(Notice(text, warning=True))
        return self._settled

    def _frame(self, take: Callable[[Output], None] | None = None) -> None:
        """Show the events of a moment, but none beyond `Collected` or `Ended`."""
        console, engine = self._console, self._engine
        event = engine.next_event(_FRAME_S)
        until = time.monotonic() + _FRAME_S
        with console.batch():
            while event and self._show(event, take) and time.monotonic() < until:
                event = engine.next_event(0)
        if console.broken:
            engine.interrupt("the loss of its terminal")
        if not self._ended:
            console.update(engine.progress)

    def _show(self, event: EngineEvent, take: Callable[[Output], None] | None) -> bool:
        """Returns whether to go on to the next."""
        if isinstance(event, Output):
            if take:
                take(event)
            return True
        match event:
            case Notice():
                self._console.show(event)
            case ShowLog(machine, step, text) if self._console.github:
                self._console.github.setup_log(machine, step, text)
            case ShowProgress(machine, text):
                self._console.setup_output(machine, text)
            case Collected():
                self._collected = event
            case Ended():
                self._ended = event
            case Settled():
                self._settled = event
        return isinstance(event, ForUser)
