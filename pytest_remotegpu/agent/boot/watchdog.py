"""Ends a rented machine when its time is up, whatever has become of the controller."""

from __future__ import annotations

import contextlib
import email.utils
import os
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
    """This one exits. Where that does not end the bill, a subclass overrides `end`."""

    # Holds the key that the provider gives to the machine. Tests do not inherit it.
    key_variable = ""
    # Whether to go by the host's clock, which may be anything, while the provider's is unknown.
    trusts_host = True

    def __init__(self, orders: dict[str, Any]) -> None:
        # Its configuration. Other packages' subclasses read it by this name.
        self.orders = orders
        self.home = os.path.expanduser(orders["home"])
        self.started = time.monotonic()
        self.environment = self.variables()
        self.key = self.environment.pop(self.key_variable, "")
        # The provider's time less our monotonic time.
        self.offset: float | None = None
        self.next_call = self.next_check = 0.0
        self.agent: subprocess.Popen[bytes] | None = None

    def variables(self) -> dict[str, str]:
        return dict(os.environ)

    def call(self, method: str, url: str, body: bytes | None = None) -> int:
        """The answer's status, or 0 if there is none. Its Date header sets our clock."""
        headers = {"User-Agent": "pytest-remotegpu", "Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = "Bearer " + self.key
        try:
            answer = urllib.request.urlopen(
                urllib.request.Request(url, body, headers, method=method), timeout=5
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

    def clock_url(self) -> str:
        return self.orders.get("clock") or ""

    def deadline(self, offset: float) -> float:
        orders, since = self.orders, time.monotonic()
        lease = read(self.home + "/lease")
        if not lease and orders["live"]:
            # Until the controller logs in, it has one lease to do so.
            lease, since = f"+{orders['lease']}", self.started
        if not lease.startswith("+"):
            return float(min(float(lease or orders["paid_until"]), orders["latest"]))
        # On disk, so that a restart cannot start the count again.
        path = self.home + "/countdown"
        if not read(path):
            write(path, str(offset + since + float(lease)))
        return float(min(float(read(path)), orders["paid_until"]))

    def is_due(self) -> bool:
        if time.monotonic() >= self.next_check and not self.call("GET", self.clock_url()):
            self.next_check = time.monotonic() + 2
            if self.offset is None and self.trusts_host:
                self.offset = time.time() - time.monotonic()
        if self.offset is None:
            return False
        try:
            deadline = self.deadline(self.offset)
        except (OSError, ValueError):
            deadline = self.orders["paid_until"]  # A full disk must not keep the machine alive.
        return time.monotonic() + self.offset >= deadline

    def end(self) -> str:
        """Repeated for as long as the machine lasts. Returns what came of it, for the log."""
        print("remotegpu: time is up", flush=True)
        os._exit(0)

    def obstacle(self) -> str:
        """Why `end` would not work now; empty if it would. A machine is kept only then."""
        if not self.key_variable:
            return ""
        if not self.key:
            return "it has no key of its own"
        status = self.call("GET", self.clock_url())
        if not status:
            return "it cannot reach the provider's API"
        return "" if status == 200 else f"the provider's API answers it with HTTP {status}"

    def tend(self) -> None:
        """On the logs link, keep the agent running."""
        if self.orders.get("loader") and (not self.agent or self.agent.poll() is not None):
            command = [sys.executable, "-I", "-c", self.orders["loader"]]
            self.agent = subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL)

    def run(self) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self.home, exist_ok=True)
            os.chdir(self.home)
        until = self.orders["paid_until"]
        print(f"remotegpu: watchdog started; paid until {until:.0f}", flush=True)
        while True:
            if time.monotonic() >= self.next_call and self.is_due():
                print("remotegpu: time is up; " + self.end(), flush=True)
                self.next_call = time.monotonic() + 3
            with contextlib.suppress(OSError):
                if read(self.home + "/obstacle") == "?":  # The agent's question.
                    write(self.home + "/obstacle", self.obstacle())
                self.tend()
            time.sleep(0.5)
