"""The script that an instance runs when it starts, and again after every restart."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from ..base import Launch
from ..boot import literal, python_script_without_dollars, standalone, watchdog_orders
from . import login, watchdog

# For each variable that is sent in pieces: its name, and the range of their numbers.
Pieces = Sequence[tuple[str, tuple[int, int]]]
# Vast's specification has a limit of 256 on `env`, without saying of what.
_PIECE_LENGTH = 250


def split_variables(variables: Mapping[str, str]) -> tuple[dict[str, str], Pieces]:
    """The same variables as many short ones, which the watchdog joins again."""
    texts: list[str] = []
    pieces = []
    for name, value in variables.items():
        first = len(texts)
        texts += (value[at : at + _PIECE_LENGTH] for at in range(0, len(value), _PIECE_LENGTH))
        pieces.append((name, (first, len(texts))))
    return {f"_{number:x}": text for number, text in enumerate(texts)}, pieces


def onstart_script(launch: Launch, api: str, first_lease: float, pieces: Pieces = ()) -> str:
    orders = {**watchdog_orders(launch, first_lease), "api": api}
    if launch.loader:
        source = standalone(watchdog)
        call = f"VastWatchdog({literal({**orders, 'pieces': pieces})}).run()"
    else:
        source = standalone(login)
        call = f"LoginWatchdog({literal({**orders, 'public_key': launch.public_key})}).run()"
    return "#!/bin/sh\n" + python_script_without_dollars(source, call, self_destroy_command(api))


def self_destroy_command(api: str) -> str:
    """For an image in which the watchdog cannot run."""
    return (
        'curl -sS -m 10 -X DELETE -H "Authorization: Bearer ${CONTAINER_API_KEY:-}" '
        + shlex.quote(api)
        + '"/api/v0/instances/${CONTAINER_ID:-}/"'
    )
