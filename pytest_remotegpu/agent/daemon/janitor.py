"""Clears a kept machine away when its time is up, on a host of the user's own.

Such a host has no watchdog, so this process stays behind in place of the agent.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time

from ..setup.venv import remove_home
from .process import kill_descendants

# All that the agent starts inherits it. Its value is the agent's folder.
OWNER_VARIABLE = "REMOTE_GPU_AGENT"


def start_janitor(home: str, seconds: float) -> str:
    """Returns why it does not run, or nothing."""
    source = (
        f"import sys; sys.path.insert(0, {sys.path[0]!a})\n"
        f"from {__name__} import main; main({home!a}, {seconds!a})"
    )
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-c", source], stdout=subprocess.PIPE, start_new_session=True
    )
    assert janitor.stdout
    return "" if janitor.stdout.readline() else "no process could be left behind on it"


def main(home: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    print("waiting", flush=True)
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 1))
        # The next run's agent has taken over, or the user has deleted the folder.
        if os.path.exists(os.path.join(home, "socket")) or not os.path.exists(home):
            return
    kill_descendants(OWNER_VARIABLE, home)
    remove_home(home)
