"""The tables that close a run, as plain text cells that each medium renders its own way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]


def tables_of(report: Mapping[str, Any]) -> list[Table]:
    """The matrix and regression tables of a run report."""
    return []
