"""From the daemon to the controller: the records of a journal.

`w` is a worker's number, and `i` a test's index in the collection of that worker's process. A list
that may be too long for one record goes ahead of its event, in `Part`s.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

from .commands import Ranges
from .items import Row

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# Why pytest left its loop early: a usage error, `pytest.exit`, Ctrl-C or `session.shouldstop`,
# `--maxfail` or `session.shouldfail`, an internal error.
StopReason = Literal["usage", "exit", "interrupt", "fail", "internal"]
PartKind = Literal["files", "rows", "reports", "warnings", "properties", "chunks"]


class Report(TypedDict, total=False):
    """A test report or collect report of pytest's. Tracebacks travel as rendered text."""

    when: str
    # pytest-forked's report of a crash names none. It counts as the call, but JUnit has an error.
    no_phase: bool
    outcome: str
    ms: int
    # Only for a collect report.
    nodeid: str
    # At most one of these three. `skip` and `crash` are a path, a line and a message.
    traceback: str
    message: str
    skip: list[Any]
    coloured: str
    crash: list[Any]
    keywords: list[str]
    # Captured output, after the first `repeats` sections of the report before.
    sections: list[list[str]]
    repeats: int
    wasxfail: str
    properties: list[list[Any]]
    # The heading of a subtest.
    subtest: str
    # A plugin's category, letter and word for this outcome.
    status: list[str]
    # As JSON: each of pytest-html's extras, and what pytest-json-report has gathered.
    extras: list[str]
    details: str


class Warned(TypedDict):
    message: str
    category: str
    path: str
    line: int
    source: str
    when: str
    nodeid: str


# The machine.


class Hello(TypedDict):
    """The daemon has started, perhaps again after a restart of its container."""

    t: Literal["hello"]


class Phase(TypedDict):
    t: Literal["phase"]
    name: str


class MachineInfo(TypedDict):
    t: Literal["machine"]
    root: str
    # Each GPU's model, MiB and compute capability.
    gpus: list[list[Any]]


class SetupLog(TypedDict):
    t: Literal["log"]
    step: str
    text: str


class SetupProgress(TypedDict):
    """The latest line of the step that is running; with `setup_output`, all its new lines."""

    t: Literal["progress"]
    text: str


class Failed(TypedDict):
    """Setting up failed, a GPU dropped out, or the agent has a bug."""

    t: Literal["failed"]
    step: str
    text: str
    # Whether another host may do better.
    host: bool


class Ready(TypedDict):
    """The workers wait for commands. With `isolate=file`, the test files have gone ahead."""

    t: Literal["ready"]
    workers: int
    header: list[str]
    # With `isolate=file`: how many files `--lf` has left out, and how the search for files ended.
    skipped_files: int
    status: Status | None


class Marker(TypedDict):
    """`end`: nothing more will come. `gpu_used`: a test has started CUDA."""

    t: Literal["end", "gpu_used"]


class Kept(TypedDict):
    t: Literal["kept"]
    # Why its watchdog could not end it; empty if the watchdog has just shown that it can.
    obstacle: str


# A worker's process.


class Part(TypedDict):
    t: Literal["part"]
    w: int
    of: PartKind
    values: list[str] | list[Row] | list[Report] | list[Warned]


class Listing(TypedDict):
    """What pytest would print of a collection. Its rows, reports and warnings have gone ahead."""

    count: int
    deselected: int
    header: list[str]
    # What plugins add after "collected N items".
    notes: list[str]


class Collected(TypedDict):
    t: Literal["collected"]
    w: int
    file: str | None
    digest: str
    # Its session has ended already, without reaching the loop. `Ended` follows.
    ends: bool
    # Left out if the digest is the known one, or that of this machine's previous listing.
    listing: NotRequired[Listing]


class Measures(TypedDict, total=False):
    # Peak GPU memory, and the CPU's milliseconds.
    mb: int
    cpu: int
    # The first test of its process, which pays for starting CUDA and for the fixtures.
    cold: bool


class Passed(Measures):
    """Most results: three phases that passed, with nothing else to say."""

    t: Literal["pass"]
    w: int
    i: int
    ms: list[int]


class Result(Measures):
    """Its reports and warnings have gone ahead."""

    t: Literal["result"]
    w: int
    i: int
    # What pytest-benchmark has measured.
    numbers: NotRequired[list[list[Any]]]
    # It ran out of GPU memory while other workers shared the GPU.
    crowded: NotRequired[bool]
    # It crashed, timed out or corrupted CUDA, which pytest itself does not report.
    fatal: NotRequired[bool]


class Released(TypedDict):
    t: Literal["released"]
    w: int
    tests: Ranges


class EarlyStop(TypedDict):
    reason: StopReason
    text: str
    # It came in the teardown of the process's last test, so it kept no test from running.
    at_end: bool
    # The first of its tests that did not run. The daemon adds this.
    before: NotRequired[int]


class Status(TypedDict):
    """How a pytest session ended."""

    code: int
    # The code that its results imply. A hook may have set another.
    implied: int
    # It was told to end without having been given a test.
    idle: bool
    stop: EarlyStop | None


def stops_the_run(status: Status | None) -> bool:
    """Whether pytest has left tests undone, and failed: then no other process need go on."""
    return bool(
        status
        and status["code"]
        and not status["idle"]
        and status["stop"]
        and not status["stop"]["at_end"]
    )


class Ended(TypedDict):
    """The worker has no process any more."""

    t: Literal["ended"]
    w: int
    # None if the process crashed or was interrupted, or if its status means nothing.
    status: Status | None
    # Tests that the project's own `pytest_runtestloop` was given, and did not run.
    left_out: Ranges


# These decide nothing about who runs what.


class Text(TypedDict):
    """`output`: what a process printed. `note`: a warning of the agent's own."""

    t: Literal["output", "note"]
    text: str


class Summary(TypedDict):
    """What a process's plugins said after its last test.

    Its warnings come ahead as parts, and so do the properties for JUnit's `testsuite` element.
    """

    t: Literal["summary"]
    w: int
    text: str


class BadExit(TypedDict):
    """A process died after its last test."""

    t: Literal["bad_exit"]
    file: str
    text: str
    code: int


class Coverage(TypedDict):
    t: Literal["coverage"]
    path: str
    # Line numbers as lists of one, or arcs.
    points: list[tuple[int, ...]]


class Artifact(TypedDict):
    t: Literal["artifact"]
    path: str
    offset: int
    # In base64.
    data: str


# Of all that one machine sends with `Written`, unpacked.
MOST_WRITTEN_BYTES = 256 << 20


class Written(TypedDict):
    """A process has ended, and this is its part of the job's output file number `n`.

    Chunks have gone ahead, unless the part is past the size limit. Joined, they are base64 of zlib
    data: a line of JSON with each file's size by its name, and then those files. The name is "."
    unless the output is a folder.
    """

    t: Literal["written"]
    w: int
    n: int
    # It was given no test.
    idle: bool
    crashed: bool


class FilePart(TypedDict):
    """Like `Artifact`, for `sync-back`. Its path is relative to the root."""

    t: Literal["file_part"]
    path: str
    offset: int
    data: str


# A file's path from the root; what became of it; and its digest, if it may be as it was before.
# The parts of one that was `sent` have gone ahead.
Change = tuple[str, Literal["sent", "written", "deleted"], str]


class Changes(TypedDict):
    """Files of the project that have changed since the install and the build."""

    t: Literal["changes"]
    files: list[Change]


# It has output, or has just begun; it waits for a line; or it has let the test go on.
DebuggerState = Literal["prints", "asks", "left"]


class Debugger(TypedDict):
    """A process is in the debugger. `n` counts the machine's stays in one."""

    t: Literal["debugger"]
    n: int
    state: DebuggerState
    # Whole lines of output, or the prompt.
    text: str


Event = Union[
    Hello,
    Phase,
    MachineInfo,
    SetupLog,
    SetupProgress,
    Failed,
    Ready,
    Marker,
    Kept,
    Part,
    Collected,
    Passed,
    Result,
    Released,
    Ended,
    Text,
    Summary,
    BadExit,
    Coverage,
    Artifact,
    Written,
    FilePart,
    Changes,
    Debugger,
]
