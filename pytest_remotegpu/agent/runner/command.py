"""Stands in for a test process under `remotegpu exec`: its one test is the user's command."""

from __future__ import annotations

import os
import subprocess
import time

from ...protocol import runner
from ...protocol.events import Listing, Report
from ...protocol.ids import digest
from ...protocol.journal import dump
from ...protocol.spec import COMMAND, EXIT_CODE


def run_command(control: int, command: list[str]) -> int:
    def send(message: runner.Message) -> None:
        os.write(control, dump(message) + b"\n")

    listing = Listing(count=1, deselected=0, header=[], notes=[])
    send(
        runner.Collected(
            t="collected",
            digest=digest([COMMAND]),
            rows=[[COMMAND, None]],
            listing=listing,
            reports=[],
            warnings=[],
            waits=True,
        )
    )
    status = 0
    if os.fdopen(control, "rb", closefd=False).readline():
        began = time.monotonic()
        # Through a shell, which says what is wrong with a program that cannot be started.
        code = subprocess.call(["sh", "-c", 'exec "$@"', "remotegpu", *command])
        report = Report(when="call", outcome="passed", ms=round((time.monotonic() - began) * 1000))
        if code:
            report["outcome"], report["message"] = (
                "failed",
                f"The command {runner.describe_exit(code)}.",
            )
            status = 1
        numbers = [[EXIT_CODE, code if code >= 0 else 128 - code]]
        send(
            runner.Result(
                t="result", i=0, reports=[report], warnings=[], measures={}, numbers=numbers
            )
        )
    send(runner.Ending(t="ending"))
    send(
        runner.Finished(
            t="finished",
            code=status,
            implied=status,
            stop=None,
            summary="",
            properties=[],
            warnings=[],
            notes=[],
        )
    )
    return status
