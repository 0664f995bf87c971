"""How the agent tells the machine's watchdog when to destroy the machine."""

from __future__ import annotations

import os


def set_deadline(home: str, when: str) -> None:
    """`when` is a time on the provider's clock, or `+SECONDS`, which can only bring it closer."""
    path = os.path.join(home, "lease")
    with open(path + ".new", "w") as file:
        file.write(when)
    os.replace(file.name, path)
