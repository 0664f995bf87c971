"""Between the daemon and one test process.

    Order  ->                       in a file, before the process is forked
           <-  Collecting ...
           <-  Collected
    Begin  ->                       or the end of the stream, if there is no test for it
           <-  Next                 \\
    Batch  ->                        | repeated, until a batch or the stream ends the tests
           <-  Result ...           /
           <-  Ending
           <-  Finished

If the project's own `pytest_runtestloop` runs the tests, there are no batches. The process then
announces each test with `Started`.
"""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Any, Literal, Optional, TypedDict, Union

from .commands import Ranges
from .events import DebuggerState, EarlyStop, Listing, Measures, Report, Warned
from .items import Row

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# Holds a process's scratch folder. Whatever the process starts inherits it, and is found by it.
PROCESS_VARIABLE = "REMOTE_GPU_PROCESS"
# A file in that folder: the process has asked for everything that was preloaded.
ALL_TAKEN = "preloaded"
# A named pipe in that folder, for the replies to `Debugger`.
REPLIES = "/replies"
# Follows that folder's path, and is followed by an index in the job's `output_files`.
OUTPUT_FILE = "/remotegpu-output-"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (" (perhaps it ran out of memory)" if code == -9 else "")


class FileOrder(TypedDict):
    """With `isolate=file`: what to collect."""

    # None to import no file, and to find them all.
    path: str | None
    # Folders whose conftests act on the whole session.
    hooked: list[str]
    # How `--lf` selects: not at all, by deselecting, or by leaving out as well.
    lf: Literal["", "only", "prune"]


class Order(TypedDict):
    # A folder of the process's own.
    scratch: str
    # The parent of all processes' `tmp_path` folders, where there are several workers.
    temp: str
    env: dict[str, str]
    # The digest of a collection whose rows the daemon does not need.
    known: str | None
    # Collectors that have killed an earlier process, each with the error to report in its place.
    broken: dict[str, str]
    # The worker's number in the whole run, and how many workers there are.
    worker: int
    workers: int
    # Whether other workers use its GPU, and its share of the machine's memory in bytes.
    shared: bool
    memory: int
    file: FileOrder | None


class Begin(TypedDict):
    """The tests that it has been given so far."""

    tests: Ranges


# Tests to run, each followed by pytest's `nextitem` for it. The process stops after a while, and
# after anything but a pass. None at the end says that the test before it is the last.
Batch = list[Optional[int]]


class Collecting(TypedDict):
    t: Literal["collecting"]
    # The file or folder whose code runs now, or "" for none.
    name: str


class FileFacts(TypedDict):
    """With `isolate=file`: what the process has learnt of the other files, and of its own."""

    # The absolute path of each file that pytest would collect, by its name.
    found: dict[str, str]
    hooked: list[str]
    # Whether it has no thread and no CUDA, and whether a conftest sets up or cleans up.
    quiet: bool
    sets_up: bool
    # Whether a test has failed before, and whether one outside a class has.
    has_failed: bool
    failed_at_top_level: bool


class Collected(TypedDict):
    t: Literal["collected"]
    digest: str
    # None if the digest is the known one.
    rows: list[Row] | None
    listing: Listing
    reports: list[Report]
    warnings: list[Warned]
    # False if the session has ended already, without reaching the loop.
    waits: bool
    file: NotRequired[FileFacts]


class Next(TypedDict):
    t: Literal["next"]
    # Whether the next test is in another file than the one that began the last batch.
    new_file: bool


class Started(TypedDict):
    t: Literal["started"]
    i: int


class Result(TypedDict):
    t: Literal["result"]
    i: int
    reports: list[Report]
    warnings: list[Warned]
    measures: Measures
    # Whether it has gone on to the next test of the batch.
    more: NotRequired[bool]
    numbers: NotRequired[list[list[Any]]]
    gpu_used: NotRequired[bool]
    oom: NotRequired[bool]
    # Every later CUDA call in this process would fail, so it ends.
    corrupted: NotRequired[bool]


class Ending(TypedDict):
    """It has left the loop, so whatever happens next is no test's fault."""

    t: Literal["ending"]


class Finished(TypedDict):
    """pytest has returned."""

    t: Literal["finished"]
    code: int
    implied: int
    stop: EarlyStop | None
    summary: str
    properties: list[list[str]]
    warnings: list[Warned]
    notes: list[str]
    # Lines or arcs, by absolute path.
    coverage: NotRequired[dict[str, list[Any]]]


class Debugger(TypedDict):
    """At any time. It waits for a reply: its serial, and the `line` of `commands.Typed`."""

    t: Literal["debugger"]
    state: DebuggerState
    serial: int


Message = Union[Debugger, Collecting, Collected, Next, Started, Result, Ending, Finished]
