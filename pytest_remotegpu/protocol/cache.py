"""How a machine asks the controller for cached files, and hands it new ones. Live links only.

The machine makes one request at a time. Neither a request nor its reply is journaled, since they
carry gigabytes that are of no use afterwards. Each side repeats its latest on a new connection.

An entry of the store is named `KEY-TOOLS`: two digests, of what is known before the install and of
what is known after it. It holds packs, which never change, and which only machines can read.
"""

from __future__ import annotations

from typing import Literal, TypedDict, Union

# Starts a line that holds a request's number and its JSON.
REQUEST_TAG = b"CACHE "
MAX_CHUNK_BYTES = 4 << 20
MAX_ENTRY_BYTES = 4 << 30
# The values of the `cache` setting that are no folder.
COMPILE, BUILD = "compile", "build"


class CacheSpec(TypedDict):
    # The `cache` setting. If it is empty, the machine only measures how long it compiles.
    parts: list[str]
    image: str


class Find(TypedDict):
    """The newest entry whose name starts so. The reply has `entry` and `packs`, if there is one."""

    ask: Literal["find"]
    prefix: str


class Get(TypedDict):
    ask: Literal["get"]
    entry: str
    pack: str
    offset: int
    size: int


class Begin(TypedDict):
    """A new pack of `size` bytes. Refused if another machine of the run has the same `digest`."""

    ask: Literal["begin"]
    entry: str
    size: int
    digest: str
    # The packs that it adds to, and whether it holds all that they hold.
    parents: list[str]
    replaces: bool


class Put(TypedDict):
    """The next bytes of that pack, in base64."""

    ask: Literal["put"]
    data: str


class Discard(TypedDict):
    """The entry is damaged."""

    ask: Literal["discard"]
    entry: str


class Claim(TypedDict):
    """Whether this machine may compile now. If not, another is building the same: ask again."""

    ask: Literal["claim"]
    key: str
    cores: int


class Release(TypedDict):
    """This machine has built what it claimed, and stored the result."""

    ask: Literal["release"]


Setback = Literal["slow", "large", "cut_short", "no_ccache", "failed"]


class Report(TypedDict):
    """What the cache has done on this machine. It comes once, at the end."""

    ask: Literal["report"]
    # Seconds that it spent compiling, and that the cached files which it used took to compile.
    compiled: int
    saved: int
    setbacks: list[Setback]


Request = Union[Find, Get, Begin, Put, Discard, Claim, Release, Report]


class Answer(TypedDict, total=False):
    ok: bool
    entry: str
    # Their sizes by name. Names sort by age.
    packs: dict[str, int]


class Reply(TypedDict):
    """So many bytes follow this line."""

    do: Literal["cache"]
    number: int
    answer: Answer
    size: int
