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

from ...protocol.runner import Order
from ...protocol.spec import Job
from .cuda import may_fork
from .plugin import Runner

_START_OVER = 77
_PR_SET_CHILD_SUBREAPER = 36


def serve(descriptor: int) -> None:
    daemon = socket.socket(fileno=descriptor)
    daemon.set_inheritable(False)
    job: Job = json.loads(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[:1] = [os.getcwd()] if job["cwd_on_path"] else []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if job["adopt_orphans"] and sys.platform == "linux":
        import ctypes

        # A daemon that a test leaves then stays below this process, and can be found and ended.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if job["command"]:
        from .command import run_command

        sys.exit(run_command(fork_for_orders(daemon, job)[1], job["command"]))
    runner = Runner(job)
    features = _features(runner)
    pid = os.fork()
    if pid == 0:
        try:
            runner.run(ForkPoint(daemon, runner), *features)
        finally:
            if not runner.pid:
                os._exit(_START_OVER)
    ended = 0
    while ended != pid:
        ended, status = os.wait()
    # After an error too: it will come again, in a process whose output reaches the user.
    if os.waitstatus_to_exitcode(status):
        runner.begin(*fork_for_orders(daemon, job))
        runner.run(*features)


def _features(runner: Runner) -> list[object]:
    """The pytest plugins that only some jobs need."""
    job, plugins = runner.job, list[object]()
    if job["isolate"] == "file":
        from .file_filter import FileFilter

        plugins.append(files := FileFilter(runner))
        if job["shortcuts"]:
            from .shortcuts import Shortcuts

            plugins.append(Shortcuts(files))
    if job["debugger"]:
        from .debugger import DebuggerInput

        plugins.append(DebuggerInput(runner))
    if job["coverage"]:
        from .coverage import CoverageReader

        plugins.append(CoverageReader(runner.finished))
    if job["output_files"]:
        from .output_files import OutputRedirect

        plugins.append(OutputRedirect(runner))
    return plugins


class ForkPoint:
    def __init__(self, daemon: socket.socket, runner: Runner) -> None:
        self.daemon = daemon
        self.runner = runner

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        job = self.runner.job
        # The first process to end would clean up, say, a temporary folder that all of them use.
        cleans_up = getattr(weakref.finalize, "_registry", True)
        # A plugin of the project's own may have asked which worker it is in.
        plugins = early_config.pluginmanager.get_plugins()
        files = (str(getattr(plugin, "__file__", "")) for plugin in plugins)
        own = any(file.startswith(job["root"]) and "-packages/" not in file for file in files)
        if cleans_up or own or not may_fork():
            os._exit(_START_OVER)
        self.runner.begin(*fork_for_orders(self.daemon, job))
        return (yield)


def fork_for_orders(daemon: socket.socket, job: Job) -> tuple[Order, int]:
    """Returns only in a child, with its order and the descriptor on which to answer."""
    if job["preload"]:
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
        if woken in select.select([daemon.fileno(), woken], [], [])[0]:
            os.read(woken, 64)
            with contextlib.suppress(ChildProcessError):
                # Adopted orphans end too.
                for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                    if pid not in children:
                        continue
                    # What the test started may hold the GPU.
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                    tell(pid, os.waitstatus_to_exitcode(status))
                    os.close(children.pop(pid))
            continue
        name, descriptors, _, _ = socket.recv_fds(daemon, 64, 3)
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
    daemon.close()
    os.dup2(output, 1)
    os.dup2(output, 2)
    for unused in (output, woken, wake, *children.values()):
        os.close(unused)
    os.set_inheritable(control, False)
    with open(f"{job['home']}/{name.decode().strip()}/order", "rb") as file:
        order: Order = json.load(file)
    os.environ.update(order["env"], COVERAGE_FILE=order["scratch"] + "/coverage")
    if job["test_timeout"]:
        stack = os.open(order["scratch"] + "/stack", os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGXCPU, stack)
    return order, control
