"""A machine's events, once `decode` has checked them. `protocol/events.py` says what they mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.events import Status
from ..protocol.items import Item


class Gpu(NamedTuple):
    name: str
    memory_mib: int = 0
    capability: float = 0.0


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
    # As JSON. `null` stands for one that could not be read.
    extras: tuple[str, ...] = ()
    details: str = ""
    no_phase: bool = False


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
    """What one process has collected."""

    items: tuple[Item, ...] = ()
    count: int = 0
    deselected: int = 0
    reports: tuple[Report, ...] = ()
    warnings: tuple[Warned, ...] = ()
    header: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def errors(self) -> list[Report]:
        return [report for report in self.reports if report.outcome == "failed"]


@dataclass(frozen=True)
class Hello:
    pass


@dataclass(frozen=True)
class Phase:
    name: str


@dataclass(frozen=True)
class MachineInfo:
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class Failed:
    """Setting up failed, or the agent did."""

    step: str
    text: str
    blames_host: bool


@dataclass(frozen=True)
class Ready:
    workers: int = 1
    # With `isolate=file`, the test files. `listing` has what the search for them has printed.
    files: tuple[str, ...] = ()
    listing: Listing = Listing()
    skipped_files: int = 0
    status: Status | None = None


@dataclass(frozen=True)
class Collected:
    worker: int
    file: str | None
    digest: str
    # None if the digest was known already.
    listing: Listing | None


@dataclass(frozen=True, slots=True)
class Result:
    worker: int
    index: int
    reports: tuple[Report, ...]
    warnings: tuple[Warned, ...] = ()
    peak_memory_mb: int | None = None
    cpu_seconds: float = 0.0
    # The first of its process, which pays for starting CUDA and for the fixtures.
    cold: bool = False
    # What pytest-benchmark has measured.
    numbers: tuple[tuple[str, float], ...] = ()
    # It ran out of GPU memory on a GPU that other workers were using.
    crowded: bool = False
    fatal: bool = False

    @property
    def failures(self) -> int:
        return sum(report.outcome == "failed" for report in self.reports)


@dataclass(frozen=True)
class Released:
    worker: int
    indices: tuple[int, ...]


@dataclass(frozen=True)
class Ended:
    worker: int
    status: Status | None = None
    left_out: tuple[int, ...] = ()
    # If the session ended while it collected. Nothing may be decided on the collection alone.
    collected: Collected | None = None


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
class SetupProgress:
    text: str


@dataclass(frozen=True)
class Output:
    text: str


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Summary:
    """What a process's plugins said after its last test."""

    worker: int
    text: str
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


@dataclass(frozen=True)
class Began:
    """A process has its first result. The core makes this, so that a missing `Written` shows."""

    worker: int


@dataclass(frozen=True)
class Written:
    """One process's part of one of the job's `output_files`."""

    worker: int
    index: int
    # By name. None if they were past the size limit.
    files: dict[str, bytes] | None
    idle: bool = False
    crashed: bool = False


@dataclass(frozen=True)
class FilePart:
    path: str
    offset: int
    data: bytes


class Change(NamedTuple):
    path: str
    kind: str
    digest: str


@dataclass(frozen=True)
class Changes:
    files: tuple[Change, ...]


@dataclass(frozen=True)
class Debugger:
    number: int
    state: str
    text: str


# These decide nothing; the core only passes them on.
_Files = Artifact | FilePart | Changes | Began | Written
Extra = Output | Note | GpuUsed | Summary | BadExit | Covered | _Files
Work = Debugger | Ready | Collected | Result | Released | Ended | End
Record = Hello | Phase | MachineInfo | SetupLog | SetupProgress | Failed | Kept | Work | Extra
