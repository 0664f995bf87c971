"""Runs on the instance, from the onstart script: destroys it when its time is up.

Vast has no time limit of its own, and restarts a container that exits, so this never exits.
It must run on Python 3.9 with the standard library alone.
"""

from __future__ import annotations

import contextlib
import email.utils
import json
import os
import shlex
import subprocess
import sys
import time
import urllib.error
import urllib.request
from typing import Any

_CLOCK_CHECK_S = 60


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def write(path: str, text: str, mode: int = 0o600) -> None:
    with open(path + ".draft", "w") as file:
        file.write(text)
    os.chmod(file.name, mode)
    os.replace(file.name, path)


class Watchdog:
    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.home = os.path.expanduser("~/remotegpu")
        self.started = time.monotonic()
        pairs = (entry.partition("=") for entry in read("/proc/1/environ").split("\0"))
        self.environment = {**{name: value for name, _, value in pairs if name}, **os.environ}
        self.key = self.environment.pop("CONTAINER_API_KEY", "")
        # The provider's time less our monotonic time. The host's own clock may be anything.
        self.offset: float | None = None
        self.next_call = self.next_check = 0.0
        self.agent: subprocess.Popen[bytes] | None = None

    def call(self, method: str) -> int:
        url = f"{self.orders['api']}/api/v0/instances/{self.environment.get('CONTAINER_ID')}/"
        headers = {"Authorization": f"Bearer {self.key}", "User-Agent": "pytest-remotegpu"}
        try:
            answer = urllib.request.urlopen(
                urllib.request.Request(url, headers=headers, method=method), timeout=5
            )
        except urllib.error.HTTPError as error:
            answer = error
        except Exception:
            return 0
        with answer:
            date = email.utils.parsedate_tz(answer.headers.get("Date"))
        now = email.utils.mktime_tz(date) + 0.5 if date else time.time()
        self.offset = now - time.monotonic()
        self.next_check = time.monotonic() + _CLOCK_CHECK_S
        return int(answer.status)

    def deadline(self, offset: float) -> float:
        orders, since = self.orders, time.monotonic()
        lease = read(self.home + "/lease")
        if not lease and orders["public_key"]:
            # Until the controller logs in, it has one lease to do so.
            lease, since = f"+{orders['lease']}", self.started
        if not lease.startswith("+"):
            return float(min(float(lease or orders["paid_until"]), orders["latest"]))
        # On disk, so that a restart cannot start the count again.
        path = self.home + "/countdown"
        if not read(path):
            write(path, str(offset + since + float(lease)))
        return float(min(float(read(path)), orders["paid_until"]))

    def enforce(self) -> None:
        now = time.monotonic()
        if now < self.next_call:
            return
        if now >= self.next_check and not self.call("GET"):
            self.next_check = now + 2
        if self.offset is None:
            return
        try:
            deadline = self.deadline(self.offset)
        except (OSError, ValueError):
            deadline = self.orders["paid_until"]  # A full disk must not keep the machine alive.
        if time.monotonic() + self.offset >= deadline:
            status = self.call("DELETE")
            self.next_call = time.monotonic() + 3
            print(f"remotegpu: time is up; asked to be destroyed: HTTP {status}", flush=True)

    def keep_agent_running(self) -> None:
        if not self.agent or self.agent.poll() is not None:
            command = [sys.executable, "-I", "-c", self.orders["loader"]]
            self.agent = subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL)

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


def main(orders: dict[str, Any]) -> None:
    watchdog = Watchdog(orders)
    with contextlib.suppress(OSError):
        os.makedirs(watchdog.home, exist_ok=True)
        os.chdir(watchdog.home)
    print(f"remotegpu: watchdog started; paid until {orders['paid_until']:.0f}", flush=True)
    while True:
        watchdog.enforce()
        with contextlib.suppress(OSError):
            if orders["loader"]:
                watchdog.keep_agent_running()
            else:
                watchdog.keep_login_open()
        time.sleep(0.5)
