"""Runs in the pod: deletes it when its time is up.

RunPod has no time limit of its own, and restarts a container that exits, so this never exits.
It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import json

from ...agent.boot.watchdog import Watchdog

# A stopped pod stays in the account, so a delete that fails only for now gets other chances.
_ROUNDS_BEFORE_STOPPING = 2


class RunpodWatchdog(Watchdog):
    key_variable = "RUNPOD_API_KEY"
    trusts_host = False
    rounds = 0

    def clock_url(self) -> str:
        return f"{self.orders['api']}/v2/pods/{self.environment.get('RUNPOD_POD_ID')}"

    def end(self) -> str:
        """What the pod's own key may do differs between reports, so every way is tried."""
        self.rounds += 1
        deleted = self.call("DELETE", self.clock_url())
        told = f"delete: HTTP {deleted}"
        if deleted // 100 != 2:
            pod = json.dumps(self.environment.get("RUNPOD_POD_ID"))
            body = json.dumps({"query": "mutation { podTerminate(input: {podId: " + pod + "}) }"})
            status = self.call("POST", self.orders["api"] + "/graphql", body.encode())
            told += f", podTerminate: HTTP {status}"
            if self.rounds > _ROUNDS_BEFORE_STOPPING:
                status = self.call("POST", self.clock_url() + "/action", b'{"action":"stop"}')
                told += f", stop: HTTP {status}"
        return told
