"""Reads a line from the user, in a way that news from the run can break into."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_TICK_S = 0.05


class _Woken(Exception):
    pass


def has_input() -> bool:
    """Whether stdin is a terminal, a pipe or a file, rather than closed or the null device."""
    try:
        return os.isatty(0) or not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:
        return False


@contextlib.contextmanager
def handling(name: str, handler: Callable[[int, Any], None]) -> Iterator[Any]:
    """Yields the signal's former handler, or None where this signal cannot be handled."""
    number = getattr(signal, name, None)
    if not number or threading.current_thread() is not threading.main_thread():
        yield None
        return
    before = signal.signal(number, handler) or signal.SIG_DFL
    try:
        yield before
    finally:
        signal.signal(number, before)


class Keyboard:
    def __init__(self) -> None:
        self.is_terminal = os.isatty(0)
        # What was typed when a read was broken off. The next read begins with it.
        self.draft = ""
        self._readline: Any = None
        if self.is_terminal and sys.stdout.isatty():
            # Once it is imported, `input` has line editing and history.
            with contextlib.suppress(ImportError):
                self._readline = importlib.import_module("readline")

    def read(self, prompt: str, has_news: Callable[[], bool]) -> str | None:
        """A line with its end, or "" at the end of the input, or None once there is news."""
        may_wake = True

        def tick(number: int, frame: object) -> None:
            nonlocal may_wake
            if not may_wake:
                return
            # The next tick may come before this one is over.
            may_wake = False
            if has_news():
                self.draft = self._readline.get_line_buffer() if self._readline else ""
                raise _Woken
            may_wake = True

        # `input` runs signal handlers while it waits, and restores the terminal if one raises.
        with handling("SIGALRM", tick) as before, self._with_draft():
            try:
                try:
                    if before is not None:
                        signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
                    return input(prompt) + "\n"
                finally:
                    may_wake = False
                    if before is not None:
                        signal.setitimer(signal.ITIMER_REAL, 0)
            except _Woken:
                return None
            except (EOFError, OSError, RuntimeError, ValueError):
                return ""

    @contextlib.contextmanager
    def _with_draft(self) -> Iterator[None]:
        draft, self.draft, readline = self.draft, "", self._readline
        if readline:
            readline.set_startup_hook(lambda: readline.insert_text(draft))
        try:
            yield
        finally:
            if readline:
                readline.set_startup_hook()
