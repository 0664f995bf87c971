"""Process trees that end completely, and the small tools that the simulators share."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

from tests.simulators import keeper


class ProcessTree:
    """A command and all its descendants. `argv[0]` is a path; `output` is a file or descriptor."""

    def __init__(self, argv, env, cwd, output):
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper.__file__],
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        command = {"argv": [str(word) for word in argv], "env": env}
        self._keeper.stdin.write(json.dumps(command).encode() + b"\n")
        self._keeper.stdin.flush()

    @property
    def alive(self):
        return self._keeper.poll() is None

    def pids(self):
        return keeper.descendants(self._keeper.pid) if self.alive else []

    def wait(self):
        self._keeper.wait()

    def stop(self):
        """Return once every process of the tree is gone."""
        with contextlib.suppress(BrokenPipeError, ValueError), self._keeper.stdin as orders:
            orders.write(b"\n")
        self._keeper.wait(timeout=60)


def wait_until(predicate, timeout=60):
    """Return the first true value of `predicate()`, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {predicate!r}")
        time.sleep(0.02)
    return value


def in_background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path
