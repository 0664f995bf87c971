"""Runs in the pod: deletes it when its time is up.

RunPod has no time limit of its own, and restarts a container that exits, so this never exits.
It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import contextlib
import subprocess

from ...agent.boot.watchdog import Watchdog

# Reports differ on what a pod's own key may do, so every way is tried. Each request is a method,
# a path and a body; each command is the arguments of `runpodctl`, in its new and its old syntax.
POD = "<pod>"
_MUTATION = '{"query":"mutation { %s(input: {podId: \\"<pod>\\"})%s }"}'
DELETE_REQUESTS = (
    ("DELETE", "/v2/pods/<pod>", ""),
    ("POST", "/graphql", _MUTATION % ("podTerminate", "")),
)
DELETE_COMMANDS = ("pod delete", "remove pod")
STOP_REQUESTS = (
    ("POST", "/v2/pods/<pod>/action", '{"action":"stop"}'),
    ("POST", "/graphql", _MUTATION % ("podStop", " { id }")),
)
STOP_COMMANDS = ("pod stop", "stop pod")
# A stopped pod stays in the account, so a delete that fails only briefly is retried first.
_ROUNDS_BEFORE_STOPPING = 2


class RunpodWatchdog(Watchdog):
    key_variable = "RUNPOD_API_KEY"
    trusts_host = False
    rounds = 0

    @property
    def pod(self) -> str:
        return self.environment.get("RUNPOD_POD_ID", "")

    def clock_url(self) -> str:
        return f"{self.orders['api']}/v2/pods/{self.pod}"

    def end(self) -> str:
        self.rounds += 1
        stopping = self.rounds > _ROUNDS_BEFORE_STOPPING
        outcomes = []
        for method, path, body in DELETE_REQUESTS + STOP_REQUESTS * stopping:
            url = self.orders["api"] + path.replace(POD, self.pod)
            status = self.call(method, url, body.replace(POD, self.pod).encode() or None)
            outcomes.append(f"{method} {path}: HTTP {status}")
        environment = {**self.environment, self.key_variable: self.key}
        for words in DELETE_COMMANDS + STOP_COMMANDS * stopping:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                command = ["runpodctl", *words.split(), self.pod]
                # Its errors may quote the key, so they stay out of the log.
                done = subprocess.run(command, env=environment, capture_output=True, timeout=10)
                outcomes.append(f"runpodctl {words}: exit code {done.returncode}")
        return ", ".join(outcomes)
