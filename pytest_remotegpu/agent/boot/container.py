"""The main program of a container behind a provider's proxy."""

from __future__ import annotations

import threading

from .gateway import Gateway, GatewayServer
from .mirror import mirror_journal
from .watchdog import Watchdog


def run_container(watchdog: Watchdog) -> None:
    """The gateway runs on threads of its own, so its failure cannot stop the watchdog."""
    orders = watchdog.orders
    # Set on a Vast serverless worker, whose own server forwards requests to the gateway.
    listen = watchdog.environment.pop("REMOTE_GPU_LISTEN", f"0.0.0.0:{orders['port']}")

    def open_gateway() -> None:
        gateway = Gateway(orders["token_hash"], watchdog.environment)
        host, _, port = listen.rpartition(":")
        GatewayServer(gateway, (host, int(port))).serve_forever(60)

    if orders["live"]:
        if orders["mirror"]:
            journal = watchdog.home + "/journal"
            threading.Thread(target=mirror_journal, args=[journal], daemon=True).start()
        threading.Thread(target=open_gateway, daemon=True).start()
    watchdog.run()
