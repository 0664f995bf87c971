"""A collected test: as a row in the journal, and as the schedulers see it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

from .requirements import NO_REQUIREMENTS, Requirements

T = TypeVar("T")

# `[id, line]`, and `Extra` as a third value if it is not empty. In a listing of the whole suite,
# `[start, stop]` stands for those rows of the machine's previous listing.
Row = list[Any]
# The keys of the ties of pytest-dependency and pytest-order begin with these. Their later tests
# need the earlier ones to have run in the same process. Any other tie only keeps its tests on one
# worker, in order.
DEPENDENCY, ORDER = "dependency ", "order "


class Extra(TypedDict, total=False):
    """Whatever does not follow from the id. The names are those of `Item`."""

    path: str
    domain: str
    ties: list[str]
    needs: list[Any]
    failed_before: bool
    tree: list[list[str]]


class Item(NamedTuple):
    nodeid: str
    # pytest's `location`.
    path: str = ""
    line: int | None = None
    domain: str = ""
    # Tests that share one of these keys are never separated.
    ties: tuple[str, ...] = ()
    needs: Requirements = NO_REQUIREMENTS
    # Only with `isolate=file`, where no single process can put the last failures first.
    failed_before: bool = False
    # Its collectors and itself as `--collect-only` prints them, each with its docstring.
    tree: tuple[tuple[str, str], ...] = ()


def item_of(row: Row) -> Item:
    """What scheduling needs of a row that this machine has written itself."""
    extra: Extra = row[2] if len(row) > 2 else {}
    return Item(
        row[0],
        ties=tuple(extra.get("ties", ())),
        needs=Requirements(*extra.get("needs", ())),
        failed_before=extra.get("failed_before", False),
    )


def abbreviate_rows(rows: list[Row], previous: list[Row]) -> list[Row]:
    """One id that differs in each process must not cost a whole listing each time."""
    places = {row[0]: index for index, row in enumerate(previous)}
    short: list[Row] = []
    for row in rows:
        index = places.get(row[0])
        if index is None or previous[index] != row:
            short.append(row)
        elif short and type(short[-1][0]) is int and short[-1][1] == index:
            short[-1][1] += 1
        else:
            short.append([index, index + 1])
    return short


def expand_rows(rows: Sequence[T | range], previous: Sequence[T]) -> Iterator[T]:
    """The reverse, once each `[start, stop]` has been read as a range."""
    for row in rows:
        yield from previous[row.start : row.stop] if isinstance(row, range) else [row]
