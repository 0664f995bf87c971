"""Runs in the project's Python: loads pytest once, and forks a fresh process for each order.

It imports nothing of the project and starts no thread, so forking is safe and CUDA is untouched.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import select
import signal
import socket
import sys

from .session import run_session


def serve(descriptor: int) -> None:
    supervisor = socket.socket(fileno=descriptor)
    supervisor.set_inheritable(False)
    job = json.loads(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:1] = [os.getcwd()] if job["cwd_on_path"] else []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = run_session
    if job.get("command"):
        from .command import run_command as run
    if job.get("preload"):
        from .preload import preload

        preload(job["preload"], job["root"])
    gc.freeze()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        path, descriptors, _, _ = socket.recv_fds(supervisor, 4096, 2)
        if not path:
            os._exit(0)
        control, output = descriptors
        pid = os.fork()
        if pid == 0:
            break
        os.close(control)
        os.close(output)
        with contextlib.suppress(OSError):
            supervisor.sendall(b"%11d\n" % pid)
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                break
            if descriptor in select.select([descriptor, woken], [], [])[0]:
                os.kill(pid, signal.SIGKILL)  # The supervisor has died.
            os.read(woken, 64)
        # What the test started may hold the GPU.
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            supervisor.sendall(b"%11d\n" % os.waitstatus_to_exitcode(status))

    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor.close()
    os.dup2(output, 1)
    os.dup2(output, 2)
    for unused in (output, woken, wake):
        os.close(unused)
    os.set_inheritable(control, False)
    with open(path, "rb") as file:
        order = json.load(file)
    # An ordinary exit: exit handlers run and threads are joined, as after plain pytest.
    sys.exit(run(job, order, control))
