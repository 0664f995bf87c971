"""How a module declares its commands."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from ..options import SETTINGS
from ..registry import all_settings

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]

FOR_HARDWARE = (
    *("type", "vram", "count", "cuda", "capability", "disk", "ram", "cores"),
    *("filter", "max-price", "image"),
)


def for_accounts() -> list[str]:
    """The settings that a command needs to find machines."""
    finding = [name for name, setting in all_settings().items() if setting.finds_machines]
    return [*finding, "config", "profile", "debug"]


def for_offers() -> list[str]:
    """Those, and the settings that choose machines."""
    of_providers = [name for name in all_settings() if name not in SETTINGS]
    return list(dict.fromkeys([*for_accounts(), *FOR_HARDWARE, "rate", *of_providers]))


def add_command(
    commands: Commands,
    name: str,
    text: str,
    run: Callable[[argparse.Namespace], int],
    *settings: str,
    json: bool = False,
) -> argparse.ArgumentParser:
    """`run` returns the exit code. Each of `settings` gets an option, for `load_settings`."""
    # With "resolve", a command's own option wins over the short form of a provider's setting.
    parser = commands.add_parser(name, help=text, description=text, conflict_handler="resolve")
    parser.set_defaults(run=run)
    known, group = all_settings(), parser.add_argument_group("settings")
    for setting in (known[name] for name in settings):
        group.add_argument(f"--{setting.name}", setting.option, **setting.argument_spec())
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
