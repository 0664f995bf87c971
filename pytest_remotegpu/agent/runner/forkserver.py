"""Runs in the project's Python: loads pytest once, and forks a fresh process for each order.

It forks once pytest has loaded its plugins, and before any conftest. If that is not safe, because
a plugin has started a thread or CUDA, it forks before pytest starts.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import os
import select
import signal
import socket
import sys
import weakref
from collections.abc import Generator
from typing import Any

import pytest

from ...protocol.journal import Record
from .cuda import may_fork
from .plugin import RemoteSession

_START_OVER = 77


def serve(descriptor: int) -> None:
    supervisor = socket.socket(fileno=descriptor)
    supervisor.set_inheritable(False)
    job = json.loads(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:1] = [os.getcwd()] if job["cwd_on_path"] else []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if job.get("command"):
        from .command import run_command

        sys.exit(run_command(*fork_for_orders(supervisor, job), job["command"]))
    session, plugins = RemoteSession(job), []
    if job.get("live"):
        from .shortcuts import Shortcuts

        plugins.append(Shortcuts(session.scope))
    pid = os.fork()
    if pid == 0:
        try:
            session.run(ForkPoint(supervisor, session), *plugins)
        finally:
            if not session.pid:
                os._exit(_START_OVER)
    # After an error too: it will come again, in a process whose output reaches the user.
    if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        session.begin(*fork_for_orders(supervisor, job))
        session.run(*plugins)


class ForkPoint:
    def __init__(self, supervisor: socket.socket, session: RemoteSession) -> None:
        self.supervisor = supervisor
        self.session = session

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        # The first process to end would clean up, say, a temporary folder that all of them use.
        cleans_up = weakref.finalize._registry  # type: ignore[attr-defined]
        # A plugin of the project's own may have asked which worker it is in.
        files = (
            str(getattr(plugin, "__file__", ""))
            for plugin in early_config.pluginmanager.get_plugins()
        )
        own = any(f.startswith(self.session.job["root"]) and "-packages/" not in f for f in files)
        if cleans_up or own or not may_fork():
            os._exit(_START_OVER)
        self.session.begin(*fork_for_orders(self.supervisor, self.session.job))
        return (yield)


def fork_for_orders(supervisor: socket.socket, job: Record) -> tuple[Record, int]:
    """Returns only in a child, with its order and the descriptor on which to answer."""
    if job.get("preload"):
        from .preload import preload

        preload(job["preload"], job["root"])
    sys.stdout.flush()
    gc.freeze()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    # By child: where to tell its id, and in the end its exit code.
    children: dict[int, int] = {}

    def tell(pid: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(children[pid], b"%11d\n" % number)

    while True:
        if woken in select.select([supervisor.fileno(), woken], [], [])[0]:
            os.read(woken, 64)
            for pid in [*children]:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    # What the test started may hold the GPU.
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                    tell(pid, os.waitstatus_to_exitcode(status))
                    os.close(children.pop(pid))
            continue
        name, descriptors, _, _ = socket.recv_fds(supervisor, 64, 3)
        if not name:
            for pid in children:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            os._exit(0)
        control, output, ending = descriptors
        pid = os.fork()
        children[pid] = ending
        if pid == 0:
            break
        os.close(control)
        os.close(output)
        tell(pid, pid)

    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, handler)
    supervisor.close()
    os.dup2(output, 1)
    os.dup2(output, 2)
    for unused in (output, woken, wake, *children.values()):
        os.close(unused)
    os.set_inheritable(control, False)
    with open(f"{job['home']}/{name.decode().strip()}/order", "rb") as file:
        order = json.load(file)
    os.environ.update(order["env"], COVERAGE_FILE=order["scratch"] + "/coverage")
    if job["test_timeout"]:
        stack = os.open(order["scratch"] + "/stack", os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGXCPU, stack)
    return order, control
