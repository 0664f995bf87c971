"""One run of a route's command: the child process behind the stream link."""

from __future__ import annotations

import contextlib
import subprocess
import threading

from ..processes import OUT_OF_REACH_OF_CTRL_C
from ..providers.base import Route
from ..text import one_line


class Connection:
    def __init__(self, route: Route) -> None:
        self._process = subprocess.Popen(
            route.command,
            env=route.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            **OUT_OF_REACH_OF_CTRL_C,
        )
        self._errors = b""
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._error_reader.start()

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as pipe:
            while data := pipe.read(1 << 16):
                self._errors = (self._errors + data)[-2000:]

    def read(self) -> bytes:
        """Blocks for some bytes. Returns none once the connection has ended."""
        assert self._process.stdout
        return self._process.stdout.read(1 << 18) or b""

    def write(self, data: bytes) -> None:
        assert self._process.stdin
        view = memoryview(data)
        while view:
            view = view[self._process.stdin.write(view) :]

    def kill(self) -> None:
        self._process.kill()

    def finish(self) -> str:
        """Ends the process, and returns the last lines of its stderr."""
        self._process.kill()
        code = self._process.wait()
        self._error_reader.join(1)
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert pipe
                pipe.close()
        lines = self._errors.decode(errors="replace").strip().splitlines()
        return one_line(" ".join(lines[-2:])) or f"the connection ended with code {code}"
