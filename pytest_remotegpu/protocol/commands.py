"""From the controller to the daemon.

A worker obeys its commands in order, and has at most one test process at a time:

    Collect   ->  events.Collected    the process has started, and waits for tests
    Run       ->  a result for each test; may be repeated until one says `last`
    Steal     ->  events.Released
              ->  events.Ended        at any time; what has no result by then was not run

Tests are named by their index in that process's collection.
"""

from __future__ import annotations

from typing import Literal, TypedDict, Union

from .cache import Reply
from .spec import JobSpec

# Half-open ranges of indices, in the order in which to run them.
Ranges = list[list[int]]


class Attach(TypedDict):
    """Not a command: it comes with the agent's code at the start of each connection."""

    # Whether the daemon outlives the connection, and whether this one may start it.
    detach: bool
    first: bool
    # The machine is thrown away afterwards, so there is no need to clean up.
    disposable: bool
    # For how many seconds the daemon waits for its first `Lease`.
    lease: float


class Start(TypedDict):
    """Get the machine ready. Answered by `events.Ready` or `events.Failed`."""

    do: Literal["start"]
    job: JobSpec


class Collect(TypedDict):
    do: Literal["collect"]
    w: int
    # With `isolate=file`, the file to collect. None stands for the whole suite.
    file: str | None
    # The digest of a collection that the controller has, and that need not be sent again.
    known: str | None
    # For a process that has the machine to itself, how many GPUs it sees. Otherwise 0.
    alone: int
    # No test will follow, so the process may end at once.
    only: bool


class Run(TypedDict):
    """Add tests to the process's queue. Ignored if its collection does not have this digest."""

    do: Literal["run"]
    w: int
    digest: str
    tests: Ranges
    # No more will come. Until this is said, the final test waits: pytest needs to know the next
    # test to decide which fixtures to tear down.
    last: bool


class Steal(TypedDict):
    """Give back the queued tests that pytest does not know of yet. If any, this undoes `last`."""

    do: Literal["steal"]
    w: int


class Stop(TypedDict):
    """Interrupt the running tests, and start no more."""

    do: Literal["stop"]


class Finish(TypedDict):
    """End all processes and send back the files. Answered by the `events.Marker` `end`."""

    do: Literal["finish"]


class Typed(TypedDict):
    """The user's input for the debugger of `events.Debugger` with this `n`."""

    do: Literal["typed"]
    n: int
    # A line with its end, or "" for the end of the input, or None for Ctrl-C.
    line: str | None


class Keep(TypedDict):
    """Stay up for a later run, until this time on the provider's clock."""

    do: Literal["keep"]
    until: float
    # The same from now, for a host that has no provider's clock.
    seconds: float


# The link sends the following by itself, and sends them again after a reconnect.


class Follow(TypedDict):
    """Send the journal, from the event after this number."""

    do: Literal["follow"]
    after: int


class Lease(TypedDict):
    do: Literal["lease"]
    until: float
    seconds: float


class Chunk(TypedDict):
    """So many bytes of the upload follow this line."""

    do: Literal["chunk"]
    size: int


class Quit(TypedDict):
    """On a machine that stays: leave no process and no file behind."""

    do: Literal["quit"]


WorkerCommand = Union[Collect, Run, Steal]
Command = Union[WorkerCommand, Start, Stop, Finish, Typed, Keep, Follow, Lease, Chunk, Reply, Quit]
