"""Holds off this computer's idle sleep, during which no machine's lease would be renewed."""

from __future__ import annotations

import contextlib
import ctypes
import subprocess
import sys
import threading
from collections.abc import Iterator

_REASON = "Tests are running on remote GPUs"
# By platform. Each inhibits sleep for as long as the command that follows it runs.
_INHIBITORS = {
    "darwin": [["caffeinate", "-i"]],
    "linux": [
        ["systemd-inhibit", "--what=idle", "--who=remotegpu", f"--why={_REASON}"],
        # GNOME has an idle timer of its own.
        ["gnome-session-inhibit", "--inhibit", "suspend", "--reason", _REASON],
    ],
}
_ES_CONTINUOUS, _ES_SYSTEM_REQUIRED = 0x80000000, 0x1


@contextlib.contextmanager
def stay_awake() -> Iterator[None]:
    """The display may still turn off, and closing the lid still suspends."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            over = threading.Event()
            stack.callback(over.set)

            def hold() -> None:
                # Windows drops the request when the thread that made it ends.
                ctypes.windll.kernel32.SetThreadExecutionState(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED)
                over.wait()

            threading.Thread(target=hold, daemon=True).start()
        for inhibitor in _INHIBITORS.get(sys.platform, ()):
            with contextlib.suppress(OSError):
                # `cat` exits when its stdin closes, so also when this process is killed.
                process = subprocess.Popen(
                    [*inhibitor, "cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                stack.enter_context(process)
                stack.callback(process.kill)
        yield
