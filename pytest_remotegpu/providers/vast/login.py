"""The watchdog of an instance on the SSH link, which also keeps our login working.

It runs on the instance. It is apart from `watchdog.py` because the logs link has no room for it.
"""

from __future__ import annotations

import json
import os
import shlex
import sys

from ...agent.boot.watchdog import read, write
from .watchdog import VastWatchdog


class LoginWatchdog(VastWatchdog):
    def tend(self) -> None:
        super().tend()
        if not os.path.exists(self.home + "/python"):
            # Without this file, Vast's .bashrc starts tmux in place of our command on Debian.
            write(os.path.expanduser("~/.no_auto_tmux"), "")
            write(self.home + "/environment", json.dumps(self.environment))
            script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
            write(self.home + "/python", script, 0o700)
        self.keep_key_authorized()

    def keep_key_authorized(self) -> None:
        """Vast may rewrite the authorized keys at any time, with an owner that sshd refuses."""
        folder = os.path.expanduser("~/.ssh")
        os.makedirs(folder, exist_ok=True)
        keys = folder + "/authorized_keys"
        if self.orders["public_key"] not in read(keys):
            write(keys, f"{read(keys)}\n{self.orders['public_key']}\n")
        for path, mode in ((folder, 0o700), (keys, 0o600)):
            os.chown(path, os.getuid(), os.getgid())
            os.chmod(path, mode)
