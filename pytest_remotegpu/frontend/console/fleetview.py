"""The state of the fleet, as a table for a terminal and as lines for a log."""

from __future__ import annotations

import io
from collections.abc import Callable

from ...core.fleet.budget import likely_cost
from ...core.fleet.machine import Machine, Phase
from ...engine.events import Progress
from ...text import count, dollars, format_duration

_MOST_ROWS = 8
_FIXED_COLUMNS = 5
_STYLES = {Phase.TESTING: "green", Phase.ENDING: "dim"}


def _price(machine: Machine) -> str:
    price = machine.offer.price_per_hour
    return f"${price:.3f}/h" if price else machine.offer.host


def describe_machine(machine: Machine) -> str:
    facts = ", ".join(filter(None, [machine.kind.variant.profile, machine.gpu, _price(machine)]))
    return f"{machine.name} ({facts}) {machine.phase.value}"


def progress_line(progress: Progress) -> str:
    machines, now = progress.machines, progress.now
    total, finished = progress.tests_known, progress.tests_finished
    if not progress.is_collected:
        parts = [f"collected {count(total, 'test')} so far" if total else "no tests collected yet"]
    else:
        parts = [f"{finished}/{total} tests" if finished else f"{count(total, 'test')} to run"]
    began = min(
        (m.phases[Phase.TESTING] for m in machines if Phase.TESTING in m.phases), default=None
    )
    if began is not None and 0 < finished < total:
        left = (now - began) * (total - finished) / finished
        parts.append(f"about {format_duration(left)} left")
    if any(machine.offer.price_per_hour for machine in machines):
        spent = sum(likely_cost(machine, now) for machine in machines)
        parts.append(f"{dollars(spent)} of {dollars(progress.budget)}")
    return ", ".join([*parts, f"timeout in {format_duration(progress.deadline - now)}"])


def phases_line(progress: Progress) -> str:
    """Each machine's phase, and the output of the first that is being set up."""
    machines = [machine for machine in progress.machines if machine.is_wanted]
    phases = ", ".join(f"{machine.name} {machine.phase.value}" for machine in machines)
    outputs = (f"; {each.name}: {each.last_line}" for each in machines if each.last_line)
    return phases + next(outputs, "")


def fleet_table(progress: Progress, width: int, safe: Callable[[str], str]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    # Only the last column gives way to a narrow terminal.
    for is_last in (False,) * _FIXED_COLUMNS + (True,):
        table.add_column(no_wrap=not is_last)
    machines = [machine for machine in progress.machines if machine.is_present]
    for machine in machines[:_MOST_ROWS]:
        phase = machine.phase
        cells = [
            (machine.name, "bold"),
            (" ".join(filter(None, [machine.kind.variant.profile, machine.gpu])), ""),
            (_price(machine), ""),
            (phase.value, _STYLES.get(phase, "yellow")),
            (format_duration(progress.now - machine.phases[phase]), "dim"),
        ]
        texts = [Text(safe(text), style, no_wrap=True) for text, style in cells]
        last = f"{machine.tests_done} done" if machine.tests_done else safe(machine.last_line)
        table.add_row(*texts, Text.from_ansi(last, no_wrap=True, overflow="ellipsis"))
    more = f"{len(machines) - _MOST_ROWS} more machines; " if len(machines) > _MOST_ROWS else ""
    buffer = io.StringIO()
    console = Console(file=buffer, width=width, force_terminal=True, color_system="standard")
    console.print()
    if machines:
        console.print(table)
    console.print(Text(more + progress_line(progress), "cyan"), no_wrap=True, overflow="ellipsis")
    return buffer.getvalue()
