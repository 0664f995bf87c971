"""Run one command as a container's init would: when it ends, so does all that it started.

A script, started by `processes.ProcessTree`. It reads the command as one JSON line on stdin, and
takes anything more on stdin, or its end, as the order to stop. So a test run that is itself
killed leaves nothing behind.
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import threading

PR_SET_CHILD_SUBREAPER = 36
AWAITED = {signal.SIGCHLD, signal.SIGTERM}


def descendants(root):
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(pid))
    found = list(children.get(root, ()))
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def kill_descendants():
    while True:
        doomed = descendants(os.getpid())
        # Stopped first, so that none gets to react to the death of another.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        signal.sigtimedwait({signal.SIGCHLD}, 0.02)


def await_order_to_stop():
    sys.stdin.buffer.read(1)
    os.kill(os.getpid(), signal.SIGTERM)


def await_end_of(child):
    while signal.sigwait(AWAITED) == signal.SIGCHLD:
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            if pid == child:
                return


def become(command):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.setsid()
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execve(command["argv"][0], command["argv"], command["env"])


def main():
    # Orphans now become our children, so setsid and a cleared environment hide nothing.
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
    command = json.loads(sys.stdin.buffer.readline())
    child = os.fork()
    if child == 0:
        become(command)
    threading.Thread(target=await_order_to_stop, daemon=True).start()
    try:
        await_end_of(child)
    finally:
        kill_descendants()
    os._exit(0)  # A normal exit would wait for the lock on stdin that the thread holds.


if __name__ == "__main__":
    main()
