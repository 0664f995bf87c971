"""Takes away what a session has left: its processes, its folder, and its temporary files."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import json
import os
import shutil
import signal
import stat
import time

_PR_SET_CHILD_SUBREAPER = 36
_KILL_PATIENCE_S = 8


def adopt_orphans() -> None:
    """After this, no descendant can hide by detaching itself or clearing its environment."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def reap_orphans() -> bool:
    """Returns whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.split("/")[2]))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def _kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_PATIENCE_S
    while time.monotonic() < deadline:
        for pid in _descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        if not reap_orphans():
            return
        time.sleep(0.02)
    raise OSError("a process of the last session cannot be killed")


def _remove(path: str) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    os.chmod(path, 0o700)
    for top, folders, _ in os.walk(path):
        for folder in (os.path.join(top, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    shutil.rmtree(path)


class Cleaner:
    def __init__(self, folder: str, shared: list[str]) -> None:
        """`shared` are folders outside its own in which a session is likely to write."""
        self.sessions = os.path.join(folder, "sessions")
        os.makedirs(self.sessions, 0o700, True)
        self._places = [self.sessions, *filter(os.path.isdir, shared)]
        # On disk, because a worker that is stopped in mid-session starts again with its files.
        record = os.path.join(folder, "pristine.json")
        if not os.path.exists(record):
            with open(record + ".draft", "w") as draft:
                json.dump(self._entries(), draft)
            os.replace(draft.name, record)
        with open(record) as file:
            self._pristine = set(json.load(file))

    def _entries(self) -> list[str]:
        return [os.path.join(place, name) for place in self._places for name in os.listdir(place)]

    def clean(self) -> None:
        """Raises OSError if anything stays."""
        _kill_descendants()
        for path in set(self._entries()) - self._pristine:
            with contextlib.suppress(FileNotFoundError):
                _remove(path)
