"""Reads the options of syrupy and inline-snapshot, which may or may not be installed here."""

from __future__ import annotations

import itertools

import pytest

from ...job.arguments import Arguments
from ...job.snapshots import INLINE, UPDATE


def updates_snapshots(config: pytest.Config, arguments: Arguments) -> bool:
    return UPDATE in arguments.unknown or getattr(config.option, "update_snapshots", False)


def inline_snapshot_flags(config: pytest.Config, arguments: Arguments) -> tuple[str, ...]:
    flags = getattr(config.option, "inline_snapshot", None) or ""
    for arg, following in itertools.pairwise([*arguments.unknown, *arguments.forwarded, ""]):
        option, equals, value = arg.partition("=")
        if option == INLINE:
            flags = value if equals else following
    return tuple(filter(None, flags.split(",")))
