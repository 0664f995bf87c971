"""Tables as text for a terminal or a log."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable

from .tables import Table

MOST_ROWS = 50
_FIGURE = re.compile(r"(\$?-?\d[\d.,hmsxe%+ /-]*([MG]B)?)?")


def as_text(tables: Iterable[Table], width: int | None, most_rows: int | None = MOST_ROWS) -> str:
    """Without a `width`, no cell is wrapped, so that a node id can be copied or searched for."""
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    blocks = []
    for table in tables:
        rows, output = table.rows[:most_rows], io.StringIO()
        drawn = RichTable(box=None, pad_edge=False)
        for index, heading in enumerate(table.headings):
            figures = index and all(
                len(r[index]) < 40 and _FIGURE.fullmatch(r[index]) for r in rows
            )
            drawn.add_column(Text(heading), justify="right" if figures else "left", overflow="fold")
        for row in rows:
            drawn.add_row(*map(Text, row))
        if rows:
            Console(file=output, width=(width or 10_000) - 2, color_system=None).print(drawn)
        lines = [table.title, *(f"  {line}".rstrip() for line in output.getvalue().splitlines())]
        if len(table.rows) > len(rows):
            lines.append(f"  and {len(table.rows) - len(rows)} more")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
