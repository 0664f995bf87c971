"""What differs between operating systems in starting a child process."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

# `Popen` arguments with which Ctrl-C reaches only this process, which ends the child in order.
OUT_OF_REACH_OF_CTRL_C: dict[str, Any]
if sys.platform == "win32":
    OUT_OF_REACH_OF_CTRL_C = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    OUT_OF_REACH_OF_CTRL_C = {"start_new_session": True}
