"""The controller on other systems than Linux. scripts/check_windows.py goes further."""

import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pytest_remotegpu"
ONLY_ON_UNIX = ("fcntl", "grp", "pty", "pwd", "readline", "resource", "termios", "tty")
ONLY_ON_MACHINES = {"agent", "onworker", "holder", "__main__"}


def test_the_controller_imports_no_module_that_windows_lacks():
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    modules = [
        ".".join(path.parts).removesuffix(".__init__")
        for path in paths
        if ONLY_ON_MACHINES.isdisjoint(path.parts)
    ]
    # These have branches of their own for Windows.
    source = "import filelock, pytest, requests, rich.console, sys\n"
    source += f"sys.modules.update(dict.fromkeys({ONLY_ON_UNIX}))\n"
    source += "".join(f"import {name}\n" for name in modules)
    done = subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
