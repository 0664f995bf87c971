"""Our own lines on the terminal, and the fleet view below them."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from ...core.fleet.machine import Phase
from ...core.model import Notice
from ...engine.events import Progress
from ...github.output import GitHubOutput
from ...text import Masker, make_safe
from .. import compat
from .fleetview import describe_machine, fleet_table, phases_line, progress_line

PREFIX = "remote-gpu: "
_LONGEST_SILENCE_S = 30.0
_REDRAW_S = 0.1


class _Screen:
    """Stands in for pytest's output file: it outlives a closed terminal, and holds an overlay.

    The overlay is drawn below the cursor, which stays where pytest left it.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.broken = self.batching = False
        self.overlay = ""
        self.written_at = time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        self.written_at = time.monotonic()
        if "\n" in text or "\r" in text:
            self.erase()
        self._guarded(self._file.write, text)

    def flush(self) -> None:
        if not self.batching:
            self._guarded(self._file.flush)

    def _guarded(self, call: Callable[..., object], *args: str) -> None:
        try:
            if not self.broken:
                call(*args)
        except OSError:
            self.broken = True

    def erase(self) -> None:
        if self.overlay:
            self.overlay = ""
            self._guarded(self._file.write, "\x1b[J")

    def draw(self, overlay: str, column: int) -> None:
        if overlay != self.overlay:
            lines = overlay.splitlines()
            body = "".join(f"\n{line}\x1b[K" for line in lines)
            self._guarded(self._file.write, f"{body}\x1b[J\x1b[{len(lines)}A\x1b[{column + 1}G")
            self.flush()
            self.overlay = overlay


class Console:
    """Writes through pytest's terminal reporter; without one, to stderr."""

    def __init__(self, mask: Masker, reporter: Any = None) -> None:
        self.mask = mask
        self._reporter = reporter
        self._writer: Any = reporter and reporter.config.get_terminal_writer()
        wrapped = reporter and compat.wrap_terminal_file(reporter.config, _Screen)
        self._screen: _Screen = wrapped or _Screen(sys.stdout if reporter else sys.stderr)
        self.has_colour = bool(self._reporter and self._reporter.hasmarkup)
        self.verbose = bool(self._reporter and self._reporter.verbosity >= 0)
        self.quiet_about_machines = False
        # What plugins on this side have said at the top, which the machines need not repeat.
        self.local_header: set[str] = set()
        # Gets each of our own lines, with its markup.
        self.copy_line: Callable[[str, dict[str, bool]], None] | None = None
        self._is_terminal = bool(wrapped and self.has_colour and self._screen.isatty())
        self._drawn_at = 0.0
        self._phases: dict[int, Phase] = {}
        self.github = GitHubOutput(self._raw_line) if os.environ.get("GITHUB_ACTIONS") else None

    @property
    def broken(self) -> bool:
        return self._screen.broken

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """pytest would flush after each dot."""
        self._screen.batching = True
        try:
            yield
        finally:
            self._screen.batching = False
            self._screen.flush()

    def lose_terminal(self) -> None:
        self._screen.broken = True

    def safe(self, text: str) -> str:
        return make_safe(self.mask(text))

    def masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.masked(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.masked(each) for each in value]
        return self.mask(value) if isinstance(value, str) else value

    def line(self, text: str, **markup: bool) -> None:
        if self.copy_line:
            self.copy_line(text, markup)
        self._raw_line(self.safe(text), **markup)

    def _raw_line(self, text: str, **markup: bool) -> None:
        reporter = self._reporter
        if reporter:
            if self._writer.width_of_current_line:
                self._writer.line()
            reporter.currentfspath = None
            self._writer.line(text, **markup)
        else:
            self._screen.write(text + "\n")
        self._screen.flush()

    def header(self, text: str) -> None:
        if self.verbose:
            self.line(text)

    def show(self, notice: Notice, always: bool = False) -> None:
        if always or notice.warning or self.verbose:
            self.line(PREFIX + notice.text, yellow=notice.warning)

    def plain(self, text: str) -> None:
        self.line(text)

    def alert(self, text: str) -> None:
        self.line(PREFIX + text, red=True, bold=True)

    def last_line(self, text: str) -> None:
        self.line(PREFIX + text, bold=True)

    def output(self, machine: str, text: str) -> None:
        if lines := [f"[{machine}] {line}" for line in text.split("\n") if line.strip()]:
            self.line("\n".join(lines))

    def setup_output(self, machine: str, text: str) -> None:
        if self._reporter and self._reporter.verbosity > 0:
            self.output(machine, text)

    def leave_out_file_names(self) -> None:
        """Results of several files arrive mixed, so each dot would start a new line."""
        if self._reporter:
            self._reporter.showfspath = False

    def hide_fleet(self) -> None:
        self._screen.erase()

    def step_aside(self) -> None:
        """Ahead of a prompt: the fleet view goes, and the rest of this batch is written at once."""
        self.hide_fleet()
        self._screen.batching = False
        if self._reporter and self._writer.width_of_current_line:
            self._writer.line()
            self._reporter.currentfspath = None
        self._screen.flush()

    def release_stdin(self) -> None:
        if self._reporter:
            compat.release_stdin(self._reporter.config)

    def reset_colours(self) -> None:
        """A machine's text may have left one on."""
        if self._is_terminal:
            self._screen.write("\x1b[0m")
            self._screen.flush()

    def update(self, progress: Progress) -> None:
        moment = time.monotonic()
        if moment < self._drawn_at + _REDRAW_S or progress.is_over:
            return
        self._drawn_at = moment
        if self._is_terminal and not self.quiet_about_machines:
            writer = self._writer
            table = fleet_table(progress, writer.fullwidth - 1, self.safe)
            self._screen.draw(table, writer.width_of_current_line)
            return
        wanted = [machine for machine in progress.machines if machine.is_wanted]
        for machine in [] if self.quiet_about_machines else wanted:
            # Once the dots have begun, only what goes wrong interrupts them.
            if self._phases.get(machine.number) != machine.phase and not progress.tests_finished:
                self._phases[machine.number] = machine.phase
                self.show(Notice(describe_machine(machine)))
        if moment > self._screen.written_at + _LONGEST_SILENCE_S:
            self.line(f"{PREFIX}{progress_line(progress)}; {phases_line(progress)}")
