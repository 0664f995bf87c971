"""`remotegpu attach` and `remotegpu cancel`: follow or end a detached run."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import INCOMPLETE, RemoteGpuError
from ..text import count, make_safe
from .commands import add_command, for_accounts

if TYPE_CHECKING:
    from ..state.detached import RunFolder
    from .commands import Commands

_POLL_S = 0.1
_REMIND_AFTER_S, _GIVE_UP_AFTER_S = 10.0, 300.0


def add_commands(commands: Commands) -> None:
    text = "show a detached run from its start, and pass on its exit code"
    attach = add_command(commands, "attach", text, _attach)
    cancel = add_command(commands, "cancel", "end a detached run, and its machines", _cancel)
    for parser in (attach, cancel):
        text = "its id, or the start of it; by default this project's latest"
        parser.add_argument("name", nargs="?", metavar="RUN", help=text)
    attach.add_argument("--junitxml", "--junit-xml", metavar="PATH", help="write JUnit XML here")
    attach.add_argument("--report", "--remote-gpu-report", help="write the run report here")
    attach.add_argument("-v", "--verbose", action="count", default=0, help="as in pytest")
    attach.add_argument("-q", "--quiet", action="count", default=0, help="as in pytest")
    attach.add_argument("-r", metavar="CHARS", help="as in pytest")
    attach.add_argument("--durations", type=int, metavar="N", help="as in pytest")
    attach.add_argument("--color", choices=("yes", "no", "auto"), help="as in pytest")


def _attach(options: argparse.Namespace) -> int:
    from ..frontend.detached.attached import attach
    from ..state.detached import find_detached

    given = {
        "--junitxml=": options.junitxml,
        "-r": options.r,
        "--durations=": options.durations,
        "--color=": options.color,
    }
    args = [f"{option}{value}" for option, value in given.items() if value not in (None, "")]
    if options.verbose or options.quiet:
        args.append(f"--verbosity={options.verbose - options.quiet}")
    return attach(*find_detached(options.name, Path.cwd()), args, options.report)


def _cancel(options: argparse.Namespace) -> int:
    from ..frontend.detached import journal
    from ..state.detached import alive_in, find_detached
    from ..state.spending import find_run

    folder, submission = find_detached(options.name, Path.cwd())
    if was_alive := folder.is_alive():
        folder.cancel()
        _wait_for_end(folder)
    spending = find_run(folder.id)
    if was_alive:
        for entry in journal.read(folder):
            if isinstance(entry, journal.Line) and any(entry.markup.values()):
                print(make_safe(entry.text))
        print(f"Run {folder.id} has ended. `remotegpu attach {folder.id}` shows its results.")
    else:
        print(f"Run {folder.id} had ended already{f': {spending.result}' if spending else ''}.")
    for other in alive_in(submission.root):
        print(f"Run {other.id} of this project goes on. `remotegpu cancel {other.id}` ends it.")
    is_settled = spending and spending.exit_code is not None and not spending.billing
    if submission.account is None or is_settled:
        return 0
    labels = {each.label for each in spending.billing} if spending else set()
    return _destroy_leftovers(folder.id, labels, submission.account)


def _wait_for_end(folder: RunFolder) -> None:
    began, has_reminded = time.monotonic(), False
    while folder.is_alive():
        waited = time.monotonic() - began
        if waited > _GIVE_UP_AFTER_S:
            raise RemoteGpuError(
                f"Run {folder.id} has been told to end, and has not yet. See `remotegpu ps`, and "
                f"{folder.output}"
            )
        if waited > _REMIND_AFTER_S and not has_reminded:
            has_reminded = True
            print("Waiting until its machines are gone. Ctrl-C ends only the wait.", flush=True)
        time.sleep(_POLL_S)


def _destroy_leftovers(run_id: str, labels: set[str], account: tuple[str, ...]) -> int:
    """`labels` are for the machines that it took over, which still bear an earlier run's id."""
    from ..engine.reap import destroy_confirmed, find_machines, reap_command
    from ..providers import load_provider
    from .account import account_settings, masking

    parser = add_command(
        argparse.ArgumentParser().add_subparsers(), "", "", _cancel, *for_accounts()
    )
    provider = load_provider(account_settings(parser.parse_args(account)))
    with masking(provider):
        instances = [
            found.instance
            for found in find_machines(provider)
            if found.abandoned and (found.label.run == run_id or found.instance.label in labels)
        ]
        left = destroy_confirmed(provider, instances)
    if destroyed := len(instances) - len(left):
        print(f"Destroyed {count(destroyed, 'machine')} that it had left.")
    if left:
        ids = ", ".join(each.id for each in left)
        advice = f"Run `{reap_command(provider)}`, or end them at the provider."
        print(f"remotegpu: not confirmed destroyed: {ids}. {advice}", file=sys.stderr)
    return INCOMPLETE if left else 0
