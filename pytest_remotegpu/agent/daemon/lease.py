"""How the agent tells the machine's watchdog when to destroy the machine."""

from __future__ import annotations

import os
import time

# The watchdog may make two requests first, of 5 s each. The controller waits 15 s for us.
_ANSWER_S = 12


def set_deadline(home: str, when: str) -> None:
    """`when` is a time on the provider's clock, or `+SECONDS`, which can only bring it closer."""
    path = os.path.join(home, "lease")
    with open(path + ".new", "w") as file:
        file.write(when)
    os.replace(file.name, path)


def ask_watchdog(home: str) -> str:
    """Have the watchdog test whether it could end the machine. Returns why not, or nothing."""
    path = os.path.join(home, "obstacle")
    with open(path, "w") as file:
        file.write("?")
    deadline = time.monotonic() + _ANSWER_S
    while time.monotonic() < deadline:
        time.sleep(0.05)
        with open(path) as file:
            if (answer := file.read()) != "?":
                return answer
    return "its watchdog does not answer"
