"""What a journal says, once `validation` has checked it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Requirements(NamedTuple):
    """What a test asks of its machine, beyond the settings."""

    vram: float = 0.0
    cards: int = 1
    capability: float = 0.0
    exclusive: bool = False

    @property
    def hardware(self) -> Requirements:
        return self._replace(exclusive=False) if self.exclusive else self

    @property
    def alone(self) -> bool:
        return self.exclusive or self.cards > 1

    def joined(self, other: Requirements) -> Requirements:
        return Requirements._make(map(max, self, other))

    def __str__(self) -> str:
        names = ("vram", "count", "capability")
        asked = zip(names, self, NO_REQUIREMENTS, strict=False)
        return ", ".join(f"{name}={value:g}" for name, value, usual in asked if value != usual)


NO_REQUIREMENTS = Requirements()


class Gpu(NamedTuple):
    name: str
    memory_mib: int = 0
    capability: float = 0.0


class Item(NamedTuple):
    """One collected test."""

    nodeid: str
    path: str = ""
    line: int | None = None
    domain: str = ""
    group: str | None = None
    # Its collectors and itself as `--collect-only` prints them, each with its docstring.
    tree: tuple[tuple[str, str], ...] = ()
    needs: Requirements = NO_REQUIREMENTS


class Report(NamedTuple):
    when: str
    outcome: str
    seconds: float = 0.0
    nodeid: str = ""
    traceback: str | None = None
    coloured: str | None = None
    crash: tuple[str, int, str] | None = None
    message: str | None = None
    skip: tuple[str, int, str] | None = None
    keywords: tuple[str, ...] = ()
    sections: tuple[tuple[str, str], ...] = ()
    wasxfail: str | None = None
    properties: tuple[tuple[str, object], ...] = ()
    subtest: str | None = None
    status: tuple[str, str, str] | None = None


class Warned(NamedTuple):
    message: str
    category: str
    path: str
    line: int
    source: str
    when: str
    nodeid: str


@dataclass(frozen=True)
class Listing:
    """One collection of a file."""

    cases: tuple[Item, ...]
    count: int = 0
    deselected: int = 0
    failed_before: tuple[int, ...] = ()
    reports: tuple[Report, ...] = ()
    warnings: tuple[Warned, ...] = ()


@dataclass(frozen=True)
class Hello:
    pass


@dataclass(frozen=True)
class Phase:
    name: str


@dataclass(frozen=True)
class MachineInfo:
    cards: tuple[Gpu, ...]


@dataclass(frozen=True)
class Failed:
    """Setting up failed, or the agent did."""

    step: str
    text: str
    blames_host: bool


@dataclass(frozen=True)
class Aborted:
    """pytest ended a session by itself: usage, exit, interrupt, fail or internal."""

    reason: str
    text: str
    code: int | None


@dataclass(frozen=True)
class Discovered:
    files: tuple[str, ...]
    workers: int = 1
    header: tuple[str, ...] = ()
    empty_code: int = 5
    skipped_files: int = 0
    reports: tuple[Report, ...] = ()
    warnings: tuple[Warned, ...] = ()


@dataclass(frozen=True)
class Collected:
    worker: int
    file: str
    digest: str
    # None if the digest was known already.
    listing: Listing | None
    seconds: float = 0.0


@dataclass(frozen=True)
class Started:
    worker: int


@dataclass(frozen=True, slots=True)
class Result:
    worker: int
    position: int
    reports: tuple[Report, ...]
    warnings: tuple[Warned, ...] = ()
    peak_memory_mb: int | None = None
    cpu_seconds: float = 0.0
    # The first of its process, which pays for starting CUDA and for the fixtures.
    cold: bool = False
    # What pytest-benchmark has measured.
    numbers: tuple[tuple[str, float], ...] = ()
    # It ran out of GPU memory on a card that other workers were using.
    crowded: bool = False

    @property
    def failures(self) -> int:
        return sum(report.outcome == "failed" for report in self.reports)


@dataclass(frozen=True)
class Yielded:
    worker: int
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Idle:
    worker: int


@dataclass(frozen=True)
class End:
    """The exit sentinel."""


@dataclass(frozen=True)
class Kept:
    """The machine has stopped working, and will wait for the next run."""

    # Why its watchdog could not end it; empty if the watchdog has just shown that it can.
    obstacle: str


@dataclass(frozen=True)
class GpuUsed:
    """A test process has started CUDA."""


@dataclass(frozen=True)
class SetupLog:
    step: str
    text: str


@dataclass(frozen=True)
class Output:
    text: str


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Closing:
    """What a process's plugins said after its last test."""

    summary: str
    properties: tuple[tuple[str, str], ...]
    warnings: tuple[Warned, ...]


@dataclass(frozen=True)
class BadExit:
    file: str
    text: str
    code: int


@dataclass(frozen=True)
class Covered:
    path: str
    # Line numbers as 1-tuples, or arcs.
    points: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Artifact:
    path: str
    offset: int
    data: bytes


# These decide nothing; the core only passes them on.
Extra = Output | Note | GpuUsed | Closing | BadExit | Covered | Artifact
Work = Discovered | Collected | Started | Result | Yielded | Idle | End
Record = Hello | Phase | MachineInfo | SetupLog | Failed | Aborted | Kept | Work | Extra
