"""What a job runs on its node, with only the standard library of Python 3.9.

Slurm kills all that a step started when its `srun` goes away, and the agent must outlive a
connection. So a step only hands its stdin and stdout to this process, which starts the program.
It gives the GPUs back once the controller has stopped renewing the agent's lease, or the time
of `keep` is over.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_SOURCE = 1 << 17
_HAND_OVER = """import os, socket, sys
holder = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
holder.connect(sys.argv[1])
socket.send_fds(holder, [os.fsencode(sys.argv[2])], [0, 1, 2])
holder.recv(1)"""


def listen_in(folder: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/socket")
    listener.listen()
    listener.settimeout(0.2)
    # A Python from a module may not start without its libraries.
    libraries = shlex.quote(os.environ.get("LD_LIBRARY_PATH", ""))
    command = shlex.join([sys.executable, "-I", "-S", "-c", _HAND_OVER, f"{folder}/socket"])
    with open(f"{folder}/draft", "w") as file:
        file.write(f'LD_LIBRARY_PATH={libraries} exec {command} "$1"\n')
    os.replace(file.name, f"{folder}/enter")
    return listener


def start(step: socket.socket) -> int:
    """Run the Python source that a step sends, on that step's streams."""
    step.settimeout(10)
    source, streams, _, _ = socket.recv_fds(step, _LONGEST_SOURCE, 3)
    try:
        # conda's Python has a `posix_spawn` that cannot start a session.
        pid = os.fork()
        if pid == 0:
            become(source, streams)
        return pid
    finally:
        for stream in streams:
            os.close(stream)


def become(source: bytes, streams: list[int]) -> None:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.execv(sys.executable, [sys.executable, "-I", "-c", os.fsdecode(source)])
    finally:
        os._exit(127)


def serve(listener: socket.socket, lease_file: str, lease_s: float) -> None:
    steps: dict[int, socket.socket] = {}
    renewal, expires = None, time.monotonic() + lease_s
    while time.monotonic() < expires:
        with contextlib.suppress(OSError):
            step, _ = listener.accept()
            steps[start(step)] = step
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                if pid in steps:
                    steps.pop(pid).close()
        with contextlib.suppress(OSError), open(lease_file) as file:
            if (changed := os.fstat(file.fileno()).st_mtime_ns) != renewal:
                lease = file.read()
                # For a kept job, the agent has written `+SECONDS`.
                seconds = float(lease) if lease.startswith("+") else lease_s
                renewal, expires = changed, time.monotonic() + seconds


def kill_descendants() -> None:
    """Kills our children repeatedly: as a subreaper, we inherit those of each one that dies."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for path in glob.glob("/proc/[0-9]*/stat"):
                with contextlib.suppress(OSError, IndexError), open(path, "rb") as stat:
                    if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(path.split("/")[2]), signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.02)


def end(number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + number)


def main(folder: str, home: str, lease_s: float) -> None:
    signal.signal(signal.SIGTERM, end)
    # Adopt orphans, so that they end with the job even where Slurm has no cgroup to track them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.ExitStack() as cleanup:
        os.mkdir(folder, 0o700)
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        scratch = tempfile.mkdtemp(prefix="remotegpu-", dir=os.environ.get("SLURM_TMPDIR"))
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        # The agent's link to its folder for `tmp_path`, which lies outside its own.
        cleanup.callback(lambda: shutil.rmtree(os.path.realpath(f"{home}/tmp"), True))
        cleanup.callback(kill_descendants)
        cleanup.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)
        os.symlink(scratch, os.path.dirname(home))
        os.chdir(scratch)
        serve(listen_in(folder), f"{home}/lease", lease_s)
