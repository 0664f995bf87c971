"""The daemon's handles on the fork server and on one test process."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

from ...protocol.journal import dump
from ...protocol.runner import PROCESS_VARIABLE, Batch, Begin, Message, Order
from ...protocol.spec import Job

# The folder that the agent's package was unpacked into.
_SITE = __file__.rpartition("/remotegpu_agent/")[0]
_LONGEST_LINE = 1 << 16
_TAIL_BYTES = 16_000
# A machine that shuts down ends its processes in any order. The daemon waits this long for its own
# turn before it blames a test, or itself, for a death.
SHUTDOWN_S = 2


def tail_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def process_table() -> Iterator[tuple[int, list[bytes]]]:
    """Each process's id, and the fields of its `stat` that follow its name."""
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            yield int(path[6:-5]), file.read().rpartition(b")")[2].split()


def descendants(roots: set[int]) -> dict[int, list[bytes]]:
    """The rows of `process_table` for these processes and all that they have started."""
    table, found = dict(process_table()), set[int]()
    while roots:
        found |= roots
        roots = {pid for pid in table if int(table[pid][1]) in roots} - found
    return {pid: table[pid] for pid in table if pid in found}


def kill_descendants(variable: str, value: str, parent: int = 0) -> None:
    """Find them by a variable that they inherit too, since a test's servers may have detached."""
    mark, roots = os.fsencode(f"{variable}={value}"), {parent} - {0}
    for pid, _ in process_table():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if mark in file.read().split(b"\0"):
                roots.add(pid)
    kill_trees(roots)


def kill_trees(roots: set[int]) -> None:
    # The roots go first, because a fork server that outlives its child starts over.
    for pid in sorted(descendants(roots).keys() - {os.getpid()}, key=lambda pid: pid not in roots):
        # torch's lock on an extension's build is a plain file, for which others would wait forever.
        for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                path = os.readlink(descriptor)
                is_torch = "torch_extensions" in path or os.path.exists(path[:-4] + "build.ninja")
                if path.endswith("/lock") and is_torch:
                    os.remove(path)
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class ForkServer:
    """The process in the project's Python that `runner/forkserver.py` runs."""

    def __init__(
        self,
        job: Job,
        python: str,
        environment: dict[str, str],
        meanwhile: Iterable[Callable[[], None]] = (),
    ) -> None:
        """The steps of `meanwhile` run while it imports pytest, and before it loads any plugin."""
        self.home = job["home"]
        self.log = os.path.join(self.home, "forkserver.log")
        self.socket, theirs = socket.socketpair()
        code = (
            f"import sys; sys.path.insert(0, {_SITE!r});"
            f"sys.path[1:2] = filter(None, sys.path[1:2]);"
            f"from remotegpu_agent.agent.runner.forkserver import serve; serve({theirs.fileno()})"
        )
        with theirs, open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                [python, "-c", code],
                cwd=os.path.join(job["root"], job["cwd"]),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        for step in meanwhile:
            step()
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin as pipe:
            pipe.write(dump(job))

    def close(self) -> None:
        # While it lives, the daemons that tests have left are its children.
        kill_trees({self.process.pid})
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.process.wait()


class TestProcess:
    """A child of the fork server: its messages, its output and its exit code."""

    def __init__(
        self, server: ForkServer, order: Order, on_output: Callable[[str], None] | None
    ) -> None:
        self.server = server
        self.on_output = on_output
        self.scratch = tempfile.mkdtemp(dir=server.home)
        self.code: int | None = None
        self.output = self.unsent = b""
        self.received = bytearray()
        order["scratch"] = order["env"][PROCESS_VARIABLE] = self.scratch
        with open(os.path.join(self.scratch, "order"), "wb") as file:
            file.write(dump(order))
        self.control, theirs = socket.socketpair()
        self.pipe, writer = os.pipe()
        # Pipes can outlive the process in its children, so only the fork server tells its end.
        self.ending, teller = os.pipe()
        # Of a fixed length, since all workers send on one stream.
        name = os.path.basename(self.scratch).encode().ljust(64)
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(server.socket, [name], [theirs.fileno(), writer, teller])
        os.close(writer)
        os.close(teller)
        self.sources = [self.control.fileno(), self.pipe]
        self.pid = self.read_number()

    def read_number(self, pause: float = 0) -> int:
        with contextlib.suppress(ValueError):
            return int(os.read(self.ending, 12))
        time.sleep(pause)
        raise RuntimeError(f"the process that starts pytest has died:\n{tail_of(self.server.log)}")

    def send(self, message: Begin | Batch) -> None:
        with contextlib.suppress(OSError):
            self.control.sendall(dump(message) + b"\n")

    def end_input(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)

    def signal(self, number: int) -> None:
        if self.code is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def receive(self, timeout: float = 1e8, wake: int | None = None) -> Message | None:
        """The next message. None if the process is dead, after `timeout`, or on `wake`."""
        deadline = time.monotonic() + timeout
        ending, polled = self.ending, False
        while True:
            end = self.received.find(b"\n")
            if end >= 0:
                message: Message = json.loads(self.received[:end])
                del self.received[: end + 1]
                return message
            left = deadline - time.monotonic()
            alive = self.code is None
            watched = [*self.sources, ending, *filter(None, [wake])] if alive else self.sources
            ready = select.select(watched, [], [], max(0, left) if alive else 0)[0]
            if not ready or wake in ready or (left < 0 and polled):
                return None
            polled = True
            for source in ready:
                if source != ending:
                    self.read_from(source)
                else:
                    self.code = self.read_number(SHUTDOWN_S)
                    deadline = time.monotonic() + 5

    def read_from(self, source: int) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(source, 1 << 20)
        if not data:
            self.sources.remove(source)
        if source != self.pipe:
            self.received += data
            return
        self.output = (self.output + data)[-_TAIL_BYTES:]
        self.unsent += data
        # Whole lines only, so that the controller can mask secrets and spot commands.
        cut = self.unsent.rfind(b"\n") + 1
        if not data or len(self.unsent) - cut > _LONGEST_LINE:
            cut = len(self.unsent)
        if cut and self.on_output:
            self.on_output(self.unsent[:cut].decode(errors="replace"))
        self.unsent = self.unsent[cut:]

    def kill_all(self) -> None:
        kill_descendants(PROCESS_VARIABLE, self.scratch, self.pid if self.code is None else 0)
        self.signal(signal.SIGKILL)

    def last_words(self) -> str:
        captured = tail_of(os.path.join(self.scratch, "stderr"))
        return (captured + self.output.decode(errors="replace")).strip()

    def release(self) -> None:
        self.signal(signal.SIGKILL)
        while self.receive():
            pass
        self.control.close()
        os.close(self.pipe)
        os.close(self.ending)
