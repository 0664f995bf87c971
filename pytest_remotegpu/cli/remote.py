"""`remotegpu exec` and `remotegpu shell`: other work than tests on the same machines."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..accounts import command_for
from ..errors import RemoteGpuError, UsageError
from ..providers import Instance, Provider, Route, load_provider
from ..registry import all_settings
from .commands import add_command

if TYPE_CHECKING:
    from .commands import Commands

_ONLY_FOR_TESTS = ("shards", "workers", "isolate", "preload", "baseline", "detach", "local-plugins")
# Runs on the machine, where the agent has noted the project's folder and variables.
_SHELL = """\
import json, os, shutil
folder, variables = json.load(open(os.path.expanduser({home!r} + "/shell")))
os.chdir(folder)
variables.update(TERM=os.environ.get("TERM", "dumb"), PS1="(remote-gpu) $ ")
variables.pop("COLUMNS", None)
command = {command!r} or (["bash", "--norc"] if shutil.which("bash") else ["sh"])
os.execvpe("sh", ["sh", "-c", 'exec "$@"', "remotegpu", *command], variables)
"""


def add_commands(commands: Commands) -> None:
    settings = [name for name in all_settings() if name not in _ONLY_FOR_TESTS]
    text = "run any command as the tests would be run, and pass on its exit code"
    parser = add_command(commands, "exec", text, _exec, *settings)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    text = "open a shell on a kept machine, in the project's folder and environment"
    parser = add_command(commands, "shell", text, _shell, "provider", "config", "profile")
    parser.add_argument("--machine", help="its id in `ps`; by default the one that is kept longest")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _command(options: argparse.Namespace) -> tuple[str, ...]:
    words = tuple(options.words[options.words[:1] == ["--"] :])
    return ("sh", "-c", *words) if len(words) == 1 and " " in words[0] else words


def _exec(options: argparse.Namespace) -> int:
    from ..frontend.command import run_command
    from .launcher import pytest_location

    command = _command(options)
    if not command:
        raise UsageError("Name a command, as in `remotegpu exec -- python train.py`.")
    return run_command(options, command, *pytest_location())


def _routes(provider: Provider, instance: Instance, source: str, key: Path) -> list[Route]:
    """A terminal needs a command to run, so a tunnel is of no use."""
    return [way for way in provider.connect(instance, source, key) if isinstance(way, Route)]


def _shell(options: argparse.Namespace) -> int:
    from ..engine.reap import instances_of
    from ..settings import load_settings
    from ..state.warm_pool import kept_machines
    from ..text import format_duration

    here = Path.cwd().resolve()
    provider = load_provider(load_settings(options, os.environ, here))
    if not provider.traits.has_shell:
        raise UsageError(f"Provider {provider.name} gives no terminal. Use `remotegpu exec`.")
    known = sorted(kept_machines(provider.account), key=lambda kept: -kept.until)
    listed = {(each.id, each.label): each for each in instances_of(provider)} if known else {}
    for kept in known:
        instance = listed.get((kept.instance.id, kept.instance.label))
        chosen = (
            options.machine == kept.instance.id
            if options.machine
            else here.is_relative_to(kept.root)
        )
        if not (instance and chosen and kept.claim() and kept.until > provider.now()):
            kept.release()
            continue
        left = format_duration(kept.until - provider.now())
        what = kept.offer.gpu or kept.offer.host
        print(f"remotegpu: machine {instance.id} ({what}) ends in {left}", file=sys.stderr)
        routes = _routes(provider, instance, "", kept.key)
        source = _SHELL.format(
            home=routes[0].home if routes else "", command=list(_command(options))
        )
        try:
            for probe, route in zip(
                routes, _routes(provider, instance, source, kept.key), strict=True
            ):
                tried = subprocess.run(
                    probe.command, env=probe.environment, input=b"", capture_output=True
                )
                if not tried.returncode:
                    terminal = "-t" if sys.stdin.isatty() else "-T"
                    words = [terminal if word == "-T" else word for word in route.command]
                    return subprocess.call(words, env=route.environment)
        finally:
            kept.release()
        ps = command_for("ps", provider.settings.for_report())
        raise RemoteGpuError(f"Machine {instance.id} does not answer. See `{ps}`.")
    raise UsageError(
        "No kept machine is free for this project. Run pytest with --remote-gpu-keep=10m first."
    )
