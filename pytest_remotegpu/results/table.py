"""A table of plain text cells, which each medium renders its own way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..text import dollars, format_duration, one_line
from .entries import Report

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Table:
    """Without rows, its title is a message."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def make_table(
    title: str, headings: Iterable[str] = (), rows: Iterable[Iterable[str]] = ()
) -> Table:
    def cell(text: str) -> str:
        plain = text.isprintable() and len(text) < 1000 and "##[" not in text and text[:2] != "::"
        return text if plain else one_line(without_colour(text), 1000)

    return Table(cell(title), list(map(cell, headings)), [list(map(cell, row)) for row in rows])


def seconds(amount: float) -> str:
    return (
        format_duration(amount) if amount >= 100 else f"{amount:.{3 if 0 < amount < 0.1 else 2}f}s"
    )


def cost(report: Report, amount: float | None) -> str:
    """Where the provider has no prices, $0.00 would be false."""
    return dollars(amount or 0.0) if report.get("priced", True) else "$?"


def memory(megabytes: float | None) -> str:
    if megabytes is None:
        return ""
    return f"{megabytes / 1024:.1f} GB" if megabytes >= 10_240 else f"{megabytes:.0f} MB"
