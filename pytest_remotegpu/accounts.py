"""The settings that say where a run's machines are, and the commands that must repeat them."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

ACCOUNT_SETTINGS = ("provider", "hosts", "account", "endpoint")


def account_options(table: Mapping[str, object]) -> list[str]:
    """`table` is that of `Settings.for_report`, or a run report's copy of it."""
    options = []
    for name in ACCOUNT_SETTINGS:
        if value := table.get(name):
            text = ",".join(value) if isinstance(value, (list, tuple)) else value
            options.append(f"--{name}={text}")
    return options


def command_for(name: str, table: Mapping[str, object]) -> str:
    """What to tell the user to run. It finds the machines whatever the project's settings are."""
    return shlex.join(["remotegpu", name, *account_options(table)])
