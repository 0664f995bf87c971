"""What a run tells whoever shows it. All of it is immutable, so any thread may read it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.items import Item
from .model import NO_MATRIX, Variant
from .records import Extra, Listing, Report, Result


class Origin(NamedTuple):
    """The machine that something came from."""

    name: str
    gpu: str
    # The matrix entry that it works for.
    variant: Variant
    slot: int


@dataclass(frozen=True)
class SuiteCollected:
    """One matrix entry's collection, as the first processes have found it."""

    variant: Variant
    # What the first machine said before any test was collected.
    opening: Listing
    # By file with `isolate=file`; otherwise its one key is None.
    listings: dict[str | None, Listing]
    skipped_files: int
    # Whether several workers will run at once.
    is_parallel: bool


@dataclass(frozen=True)
class MoreCollected:
    """A later collection has tests or errors that the first did not."""

    origin: Origin
    tests: int
    errors: tuple[Report, ...]


@dataclass(frozen=True, slots=True)
class TestDone:
    item: Item
    result: Result
    origin: Origin
    # The failed attempts before this one.
    earlier: tuple[TestDone, ...] = ()


@dataclass(frozen=True)
class Rechecked:
    """A new failure has run again. Its result stays as it was."""

    failure: TestDone
    origin: Origin
    is_same_host: bool
    has_passed: bool


@dataclass(frozen=True)
class Delivered:
    origin: Origin
    record: Extra


@dataclass(frozen=True)
class NotRun:
    # A test, or else the name of a file that was never collected.
    what: Item | str
    cause: str
    variant: Variant = NO_MATRIX


Output = MoreCollected | TestDone | Rechecked | Delivered
