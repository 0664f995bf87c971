"""The settings that say where a run's machines are, and the commands that must repeat them."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from . import registry
from .options import SETTINGS


def account_options(table: Mapping[str, object]) -> list[str]:
    """`table` is that of `Settings.for_report`, or a run report's copy of it."""
    entry = registry.providers().get(str(table.get("provider")))
    options: list[str] = []
    for setting in (*SETTINGS.values(), *(entry.own_settings if entry else ())):
        if setting.finds_machines and (value := table.get(setting.name)):
            parts = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
            texts = parts if setting.repeatable else [",".join(parts)]
            options += (f"--{setting.name}={text}" for text in texts)
    return options


def command_for(name: str, table: Mapping[str, object]) -> str:
    """What to tell the user to run. It finds the machines whatever the project's settings are."""
    return shlex.join(["remotegpu", name, *account_options(table)])
