"""Runs on the instance, from the onstart script: destroys it when its time is up.

Vast has no time limit of its own, and restarts a container that exits, so this never exits.
It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import os

from ...agent.boot.watchdog import Watchdog, read


class VastWatchdog(Watchdog):
    key_variable = "CONTAINER_API_KEY"
    trusts_host = False

    def variables(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in read("/proc/1/environ").split("\0"))
        found = {**{name: value for name, _, value in pairs if name}, **os.environ}
        # Long values may have been sent in pieces; see `split_variables`.
        for name, pieces in self.orders.get("pieces", ()):
            found[name] = "".join(found.pop(f"_{piece:x}", "") for piece in range(*pieces))
        return found

    def clock_url(self) -> str:
        return f"{self.orders['api']}/api/v0/instances/{self.environment.get('CONTAINER_ID')}/"

    def end(self) -> str:
        # With an empty JSON object as its body, as Vast's own client sends it.
        return f"asked to be destroyed: HTTP {self.call('DELETE', self.clock_url(), b'{}')}"
