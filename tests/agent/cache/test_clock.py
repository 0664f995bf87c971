import shutil
import subprocess

from pytest_remotegpu.agent.cache.clock import CompileClock
from tests.harness import wait_until


def test_a_running_compiler_is_seen(tmp_path):
    clock = CompileClock(0.01)
    with subprocess.Popen([shutil.copy("/bin/sh", tmp_path / "cc1plus")], stdin=subprocess.PIPE):
        wait_until(lambda: clock.busy)
    clock.stopped.set()
    assert clock.total({}) > 0


def test_a_file_costs_the_compiling_that_led_up_to_it():
    clock = CompileClock(2)
    clock.stopped.set()
    clock.began, clock.busy = 0, [12, 14, 16, 200]
    assert clock.costs({"object": 17, "ptx": 100, "cubin": 100.25}) == {
        "object": 6,
        "ptx": 1,
        "cubin": 0.25,
    }
    assert clock.total({"object": 17}) == 8
    # Another tool's file has taken the first four seconds.
    clock.writes = [15, 17]
    assert clock.costs({"object": 17}) == {"object": 2}
