"""Prints a listing, as a table or as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..text import one_line

# By key: the heading, and how to show a value.
Columns = Mapping[str, tuple[str, Callable[[Any], str]]]


def print_listing(
    rows: Sequence[Mapping[str, Any]], columns: Columns, as_json: bool, if_empty: str
) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    if not rows:
        print(if_empty)
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading, _ in columns.values():
        table.add_column(heading, overflow="fold")
    for row in rows:
        cells = ("" if row[key] is None else show(row[key]) for key, (_, show) in columns.items())
        table.add_row(*(Text(one_line(cell)) for cell in cells))
    Console(width=None if sys.stdout.isatty() else 500).print(table)
