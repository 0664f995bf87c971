"""Turns the signals that end a process into a request to stop, which no repeat can cut short."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import Any


class Signals:
    def __init__(self) -> None:
        self.received: str | None = None
        # Until it is set nothing is rented, and a signal interrupts as Ctrl-C usually does.
        self.on_signal: Callable[[str], None] | None = None
        self._before: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
            number = getattr(signal, name, None)
            under_nohup = name == "SIGHUP" and number and signal.getsignal(number) is signal.SIG_IGN
            if number and not under_nohup:
                self._before[number] = signal.signal(number, self._handle)

    def restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _handle(self, number: int, frame: object) -> None:
        first, self.received = self.received is None, self.received or signal.Signals(number).name
        if self.on_signal:
            self.on_signal(self.received)
        elif first:
            raise KeyboardInterrupt(self.received)
