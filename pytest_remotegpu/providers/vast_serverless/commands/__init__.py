"""`remotegpu endpoint`: creates, lists and deletes Vast serverless endpoints.

This is an entry point above `cli/`, although it lies beside the provider that it serves.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .... import values
from ....cli.commands import FOR_HARDWARE, add_command

if TYPE_CHECKING:
    from ....cli.commands import Commands

_ACCOUNT = ("config", "profile", "debug", "endpoint")


def _checked(parse: Callable[[object], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def add_commands(commands: Commands) -> None:
    text = "manage the endpoints of provider vast-serverless"
    parser = commands.add_parser("endpoint", help=text, description=text)
    actions: Any = parser.add_subparsers(dest="action", required=True)
    text = "make an endpoint that scales to zero"
    create = add_command(actions, "create", text, _run, *_ACCOUNT, *FOR_HARDWARE)
    create.add_argument(
        "--max-workers",
        type=_checked(values.bounded_int(1, 64)),
        help="the most workers at once (default: the `shards` setting, or 4)",
    )
    create.add_argument(
        "--idle",
        type=_checked(values.duration),
        default=120.0,
        help="the least time that workers stay warm, and bill, after a run (default: 2m)",
    )
    create.add_argument("--dry-run", action="store_true", help="only show what would be made")
    text = "delete an endpoint that this tool made, with its workers"
    delete = add_command(actions, "delete", text, _run, *_ACCOUNT)
    delete.add_argument("--force", action="store_true", help="even if a run is using it")
    for each in (create, delete):
        each.add_argument("name", nargs="?", help="by default the `endpoint` setting")
    text = "show this tool's endpoints, and what their workers cost now"
    add_command(actions, "list", text, _run, "config", "profile", "debug", json=True).set_defaults(
        name=None
    )


def _run(options: argparse.Namespace) -> int:
    from .actions import run

    return run(options)
