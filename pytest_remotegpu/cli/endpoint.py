"""`remotegpu endpoint`: creates and deletes a Vast serverless endpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .commands import Commands


def add_commands(commands: Commands) -> None:
    pass
