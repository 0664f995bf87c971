"""`remotegpu runs`: the runs from this computer, and what they have cost."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time
from datetime import datetime
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ..text import count, dollars, format_duration
from .commands import add_command
from .listing import Columns, print_listing

if TYPE_CHECKING:
    from ..state.spending import Spending
    from .commands import Commands

_RUNS_SHOWN, _MONTHS_SHOWN = 20, 12
_RUN_COLUMNS: Columns = {
    "id": ("Run", str),
    "started": ("Started", lambda text: text[5:16].replace("T", " ")),
    "project": ("Project", lambda path: PurePath(path).name),
    "result": ("Result", str),
    "gpu": ("GPU", str),
    "duration_s": ("Time", format_duration),
    "cost": ("Cost", str),
}
_MONTH_COLUMNS: Columns = {"month": ("Month", str), "runs": ("Runs", str), "cost": ("Cost", str)}


def add_commands(commands: Commands) -> None:
    text = "list the runs from this computer, with their dollars"
    parser = add_command(commands, "runs", text, _runs, json=True)
    parser.add_argument("--all", action="store_true", help=f"not only the last {_RUNS_SHOWN}")


def _row(run: Spending, now: float) -> dict[str, Any]:
    from ..state.spending import KILLED

    cost = run.cost(now)
    return {
        "id": run.id,
        "started": datetime.fromtimestamp(run.started).astimezone().isoformat(timespec="seconds"),
        "project": run.project,
        "provider": run.provider,
        "detached": run.detached,
        "result": run.result,
        "exit_code": run.exit_code,
        "tests": run.tests,
        "gpus": run.gpus,
        "duration_s": run.duration_s,
        "cost_usd": cost and round(cost, 6),
        # Nobody saw its machines end, so they count until the time that they were paid for.
        "cost_is_upper_bound": run.result == KILLED and bool(run.billing),
        "still_billing": run.is_billing(now),
    }


def _cells_of_run(row: dict[str, Any]) -> dict[str, Any]:
    cost = "unknown" if row["cost_usd"] is None else dollars(row["cost_usd"])
    cost = f"up to {cost}" if row["cost_is_upper_bound"] else cost
    gpus = [gpu if number == 1 else f"{number} x {gpu}" for gpu, number in row["gpus"].items()]
    return {
        **row,
        "gpu": ", ".join(gpus) or f"({row['provider']})",
        "cost": f"{cost} so far" if row["still_billing"] else cost,
    }


def _cells_of_month(row: dict[str, Any]) -> dict[str, Any]:
    unknown = row["runs_without_price"]
    rest = f", and {count(unknown, 'run')} without a price" if unknown else ""
    return {**row, "cost": dollars(row["cost_usd"]) + rest}


def _runs(options: argparse.Namespace) -> int:
    from ..state.spending import read_spending

    now = time.time()
    records, totals, unreadable = read_spending(now)
    if unreadable:
        print(
            f"remotegpu: left out: {count(unreadable, 'record')}, damaged or from a later version.",
            file=sys.stderr,
        )
    runs = [_row(run, now) for run in records]
    months = [
        {"month": name, **dataclasses.asdict(month), "cost_usd": round(month.cost_usd, 6)}
        for name, month in totals.items()
    ]
    if options.json:
        print(json.dumps({"runs": runs, "months": months}, indent=2))
        return 0
    if not options.all:
        if len(runs) > _RUNS_SHOWN:
            print(f"The last {_RUNS_SHOWN} of {len(runs)} runs; --all lists the others too.\n")
        runs, months = runs[-_RUNS_SHOWN:], months[-_MONTHS_SHOWN:]
    print_listing([*map(_cells_of_run, runs)], _RUN_COLUMNS, False, "No runs from this computer.")
    if months:
        print()
        print_listing([*map(_cells_of_month, months)], _MONTH_COLUMNS, False, "")
    return 0
