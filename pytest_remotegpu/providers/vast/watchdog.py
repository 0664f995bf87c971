"""Runs on the instance, from the onstart script: destroys it when its time is up.

Vast has no time limit of its own, and restarts a container that exits, so this never exits.
It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import json
import os
import shlex
import sys

from ...agent.boot.watchdog import Watchdog, read, write


class VastWatchdog(Watchdog):
    key_variable = "CONTAINER_API_KEY"
    trusts_host = False

    def variables(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in read("/proc/1/environ").split("\0"))
        return {**{name: value for name, _, value in pairs if name}, **os.environ}

    def clock_url(self) -> str:
        return f"{self.orders['api']}/api/v0/instances/{self.environment.get('CONTAINER_ID')}/"

    def end(self) -> str:
        return f"asked to be destroyed: HTTP {self.call('DELETE', self.clock_url())}"

    def tend(self) -> None:
        if self.orders["live"]:
            self.keep_login_open()
        super().tend()

    def keep_login_open(self) -> None:
        """Vast may rewrite the authorized keys at any time, with an owner that sshd refuses."""
        if not os.path.exists(self.home + "/python"):
            write(self.home + "/environment", json.dumps(self.environment))
            script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
            write(self.home + "/python", script, 0o700)
        folder = os.path.expanduser("~/.ssh")
        os.makedirs(folder, exist_ok=True)
        keys = folder + "/authorized_keys"
        if self.orders["public_key"] not in read(keys):
            write(keys, f"{read(keys)}\n{self.orders['public_key']}\n")
        for path, mode in ((folder, 0o700), (keys, 0o600)):
            os.chown(path, os.getuid(), os.getgid())
            os.chmod(path, mode)
