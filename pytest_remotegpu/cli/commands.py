"""How a module declares its commands."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from ..accounts import ACCOUNT_SETTINGS
from ..options import argument_spec

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]

FOR_ACCOUNTS = (*ACCOUNT_SETTINGS, "config", "profile", "debug")
FOR_HARDWARE = (
    *("type", "vram", "count", "cuda", "capability", "disk", "ram", "cores"),
    *("filter", "max-price", "image"),
)
FOR_OFFERS = (*FOR_HARDWARE, "partition", "instance-type", "rate")


def add_command(
    commands: Commands,
    name: str,
    text: str,
    run: Callable[[argparse.Namespace], int],
    *settings: str,
    json: bool = False,
) -> argparse.ArgumentParser:
    """`run` returns the exit code. Each of `settings` gets an option, for `load_settings`."""
    parser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(run=run)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    for setting in settings:
        spec = argument_spec(setting)
        parser.add_argument(f"--{setting}", f"--remote-gpu-{setting}", **spec)  # type: ignore[arg-type]
    return parser
