"""`remotegpu bisect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import INCOMPLETE, UsageError
from ..options import NOT_FOR_BISECTING, RERUNS_FOR_BISECTING, SETTINGS
from ..registry import all_settings
from .commands import add_command

if TYPE_CHECKING:
    from ..results.model import Bisection
    from .commands import Commands

_FOUND, _NOT_CONFIRMED, _INTERRUPTED = 0, 1, 2


def add_commands(commands: Commands) -> None:
    settings = [name for name in all_settings() if name not in NOT_FOR_BISECTING]
    text = "find the commit that broke some tests, on one machine"
    parser = add_command(commands, "bisect", text, _bisect, *settings, json=True)
    parser.add_argument("--good", required=True, metavar="REV", help="a commit where they pass")
    parser.add_argument("--bad", default="HEAD", metavar="REV", help="one where they fail (HEAD)")
    reruns = dataclasses.replace(SETTINGS["reruns"], default=str(RERUNS_FOR_BISECTING))
    parser.add_argument("--reruns", reruns.option, **reruns.argument_spec())
    parser.usage = "%(prog)s --good REV [--bad REV] [--json] [SETTINGS] [-- PYTEST-ARGS]"
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- PYTEST-ARGS")


def _commit(top: Path, option: str, revision: str) -> str:
    from ..project.git import git

    found = git(top, "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not found:
        raise UsageError(
            f"{option} names {revision!r:.80}, which is no commit here. Fetch it, or name another."
        )
    return found


def _exit_code(result: Bisection) -> int:
    findings = result["findings"]
    if result["interrupted"]:
        return _INTERRUPTED
    if result["problems"] or any(each["problem"] and each["suspects"] for each in findings):
        return INCOMPLETE
    return _NOT_CONFIRMED if all(each["problem"] for each in findings) else _FOUND


def _bisect(options: argparse.Namespace) -> int:
    from ..bisection.checkout import Checkout
    from ..bisection.history import read_history
    from ..bisection.search import bisect
    from ..job.arguments import expand_files
    from ..project.git import git, refusal_of_owner
    from ..providers import load_provider
    from ..results.bisection import as_lines
    from ..settings import load_settings
    from ..text import make_safe
    from .account import masking
    from .launcher import local_arguments, split_settings

    def say(line: str) -> None:
        print(make_safe(line), file=sys.stderr, flush=True)

    if not (found := git(Path.cwd(), "rev-parse", "--show-toplevel")):
        raise UsageError(refusal_of_owner(Path.cwd()) or "Run this inside a git repository.")
    top = Path(found).resolve()
    good, bad = _commit(top, "--good", options.good), _commit(top, "--bad", options.bad)
    history = read_history(top, good, bad)
    words = list(expand_files(options.words[options.words[:1] == ["--"] :]))
    local = local_arguments(words)
    given = split_settings(local.args)[0]
    vars(given).update((name, value) for name, value in vars(options).items() if value is not None)
    settings = load_settings(given, os.environ, local.config.rootpath)
    if settings.dry_run:
        raise UsageError("A bisection has no dry run. Leave out `dry-run`.")
    if settings.profiles and not settings.profile:
        names = ", ".join(settings.profiles)
        raise UsageError(f"Choose the profile in which the tests fail, with --profile: {names}.")
    provider = load_provider(settings)
    if history.good != good:
        say(f"{options.good} is on another branch, which parted at {history.good[:7]}.")
    if options.bad == "HEAD" and git(top, "--no-optional-locks", "status", "--porcelain", "-uno"):
        say("Only commits are tested, and not your uncommitted changes.")
    with masking(provider), tempfile.TemporaryDirectory(prefix="remotegpu-") as scratch:
        checkout = Checkout(top, Path(scratch))
        result = bisect(checkout, history, provider, split_settings(words)[1], say)
    if options.json:
        print(json.dumps({"version": 1, **result}, indent=2))
    else:
        print(make_safe("\n".join(["", *as_lines(result)])))
    return _exit_code(result)
