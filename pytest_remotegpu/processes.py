"""What differs between operating systems in starting a child process."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

# `Popen` arguments with which Ctrl-C reaches only this process, which ends the child in order.
OUT_OF_REACH_OF_CTRL_C: dict[str, Any]
# Those with which the child also outlives the terminal.
WITHOUT_TERMINAL: dict[str, Any]
if sys.platform == "win32":
    OUT_OF_REACH_OF_CTRL_C = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    # It gets a hidden console. With none at all, each of its children would open a window.
    WITHOUT_TERMINAL = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }
else:
    OUT_OF_REACH_OF_CTRL_C = WITHOUT_TERMINAL = {"start_new_session": True}
