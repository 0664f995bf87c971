"""Stands in for a test process under `remotegpu exec`: its one test is the user's command."""

from __future__ import annotations

import os
import subprocess
import time

from ...protocol.journal import Record, dump
from ..daemon.process import describe_exit

NAME = "command"
EXIT_CODE = "exit code"


def run_command(order: Record, control: int, command: list[str]) -> int:
    def send(kind: str, **fields: object) -> None:
        os.write(control, dump({"t": kind, "reports": [], "warnings": [], **fields}) + b"\n")

    send(
        "collected",
        rows=[[NAME, None]],
        count=1,
        deselected=0,
        found={NAME: ""},
        header=[],
        hooked=[],
    )
    for _ in os.fdopen(control, "rb", closefd=False):
        began = time.monotonic()
        # Through a shell, which says what is wrong with a program that cannot be started.
        code = subprocess.call(["sh", "-c", 'exec "$@"', "remotegpu", *command])
        call = {"when": "call", "outcome": "failed" if code else "passed"}
        if code:
            call["message"] = f"The command {describe_exit(code)}."
        reports = [{**call, "ms": round((time.monotonic() - began) * 1000)}]
        send("result", reports=reports, numbers=[[EXIT_CODE, code if code >= 0 else 128 - code]])
    send("finished", code=0)
    return 0
