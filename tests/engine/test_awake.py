"""Holding off idle sleep, with stand-ins for each system's way to do it."""

import ctypes
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from pytest_remotegpu.engine.awake import stay_awake
from tests.harness import gate, is_running, reached, wait_until
from tests.simulators.processes import write_script

# Like the real ones, it lasts as long as the command at the end of its arguments.
INHIBITOR = '#!/bin/sh\necho $$ "$@" >"$0.draft"; mv "$0.draft" "$0.ran"\nshift $(($# - 1)); "$1"\n'


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Returns a function that waits for the inhibitor to start, and gives its pid and arguments."""
    folder = tmp_path / "inhibitors"
    folder.mkdir()
    for name in ("caffeinate", "systemd-inhibit", "gnome-session-inhibit"):
        write_script(folder / name, INHIBITOR)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def wait(name):
        wait_until((folder / f"{name}.ran").exists)
        return (folder / f"{name}.ran").read_text().split(maxsplit=1)

    return wait


@pytest.mark.parametrize(
    ("platform", "name", "option"),
    [
        ("darwin", "caffeinate", "-i "),
        ("linux", "systemd-inhibit", "--what=idle "),
        ("linux", "gnome-session-inhibit", "--inhibit suspend "),
    ],
)
def test_an_inhibitor_runs_for_as_long_as_the_block(started, monkeypatch, platform, name, option):
    monkeypatch.setattr(sys, "platform", platform)
    with stay_awake():
        pid, arguments = started(name)
        assert (is_running(pid), arguments.startswith(option)) == (True, True)
    wait_until(lambda: not is_running(pid))


def test_a_system_without_an_inhibitor_is_no_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(KeyError), stay_awake():
        raise KeyError("the block has run, and its error is not swallowed")


def test_on_windows_a_thread_holds_the_request(monkeypatch):
    calls = []
    kernel32 = SimpleNamespace(
        SetThreadExecutionState=lambda flags: calls.append((flags, threading.current_thread()))
    )
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    monkeypatch.setattr(sys, "platform", "win32")
    with stay_awake():
        ((flags, thread),) = wait_until(lambda: calls)
        assert (flags, thread.is_alive()) == (0x80000001, True)
    wait_until(lambda: not thread.is_alive())


def test_a_run_stays_awake_until_it_is_killed(started, project):
    held = project.base / "held"
    project.write(test_a=f"def test_a(): {gate(held)}")
    run = project.start("--remote-gpu", "--remote-gpu-provider=local")
    run.wait_for(lambda: reached(held))
    pid, _ = started("caffeinate" if sys.platform == "darwin" else "systemd-inhibit")
    assert is_running(pid)
    run.process.kill()
    held.touch()
    wait_until(lambda: not is_running(pid))
