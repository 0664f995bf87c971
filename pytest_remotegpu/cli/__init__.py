"""The `remotegpu` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import USAGE, RemoteGpuError
from ..providers.vast_serverless import commands as endpoint
from . import bisect, detached, remote, results, runs, selftest
from .commands import add_command, for_accounts, for_offers


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        self.print_usage(sys.stderr)
        self.exit(USAGE, f"{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="remotegpu", description="Run pytest on rented GPUs.")
    commands: Any = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, *settings: str) -> argparse.ArgumentParser:
        settings = settings or (*for_accounts(),)
        return add_command(commands, name, text, _run_command, *settings, json=True)

    commands.add_parser("run", help="pytest --remote-gpu, for a config that cannot load here")
    command("offers", "show what can be rented, by GPU model", *for_offers())
    command("ps", "list this tool's machines")
    reap = command("reap", "destroy the machines of runs that are dead or expired")
    reap.add_argument("--label", help="instead, destroy all machines with this `label` setting")
    reap.add_argument("--all", action="store_true", help="those of live runs too, anyone's")
    reap.add_argument(
        "--kept",
        nargs="?",
        const=True,
        metavar="FOLDER",
        help="those kept for a next run too; or only those kept for the project in FOLDER",
    )
    reap.add_argument("--dry-run", action="store_true", help="only show what would be destroyed")
    command("logs", "show a machine's output").add_argument("machine", help="its id in `ps`")
    command("doctor", "check the key, credit, ssh, git and settings", *for_offers())
    selftest.add_commands(commands)
    runs.add_commands(commands)
    detached.add_commands(commands)
    remote.add_commands(commands)
    bisect.add_commands(commands)
    results.add_commands(commands)
    endpoint.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = list(sys.argv[1:] if argv is None else argv)
    try:
        if args[:1] == ["run"]:
            from .launcher import run_pytest

            return run_pytest(args[1:])
        options = _parser().parse_args(args)
        return int(options.run(options))
    except RemoteGpuError as error:
        print(f"remotegpu: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 2


def _run_command(options: argparse.Namespace) -> int:
    from . import doctor, machines

    return doctor.doctor(options) if options.command == "doctor" else machines.run(options)
