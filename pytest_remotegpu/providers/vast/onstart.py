"""The script that an instance runs when it starts, and again after every restart."""

from __future__ import annotations

import shlex

from ..base import Launch
from ..boot import literal, python_script, standalone, watchdog_orders
from . import watchdog


def onstart_script(launch: Launch, api: str, lease: float) -> str:
    orders = {**watchdog_orders(launch, lease), "api": api, "public_key": launch.public_key}
    destroy = (
        'curl -sS -m 10 -X DELETE -H "Authorization: Bearer ${CONTAINER_API_KEY:-}" '
        + shlex.quote(api)
        + '"/api/v0/instances/${CONTAINER_ID:-}/"'
    )
    call = f"VastWatchdog({literal(orders)}).run()"
    return "#!/bin/sh\n" + python_script(standalone(watchdog), call, destroy)
