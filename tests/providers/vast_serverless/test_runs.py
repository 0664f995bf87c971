"""Whole runs."""

import json
import os
import signal

import pytest

from pytest_remotegpu.cli import main
from tests.harness import gate, is_running, reached, wait_until
from tests.providers.vast_serverless.conftest import launch, provider_with, running
from tests.simulators.vast.replies import Reply

pytestmark = pytest.mark.machines

LITTER = """
import json, os, site, subprocess, sys, tempfile

def test_litters():
    places = [".", os.environ["HOME"], tempfile.gettempdir(), site.getsitepackages()[0], {shared!r}]
    files = [os.path.abspath(place + "/left_behind.py") for place in places]
    for path in files:
        open(path, "w").write(repr(os.environ["PASSWORD"]))
    os.chmod(".", 0o500)
    daemon = subprocess.Popen(["/bin/sleep", "600"], env={{}}, start_new_session=True)
    json.dump([files, daemon.pid, dict(os.environ)], open({record!r}, "w"))
"""


@pytest.fixture
def aimed(project, warm):
    project.environment.update(warm.env(), REMOTE_GPU_POLL="0.3", REMOTE_GPU_INSTALL="")
    return project


def test_a_session_leaves_nothing_for_the_next(aimed, warm, tmp_path):
    worker, record = warm.workers()[0], tmp_path / "record"
    before = set(worker.pids())
    aimed.write(test_litter=LITTER.format(shared=str(worker.home / "tmp"), record=str(record)))
    result = aimed.pytest("--remote-gpu", "--remote-gpu-secret=PASSWORD=hunter2-hunter2")
    assert result.code == 0, result
    assert "all sessions ended; their workers bill for at least 2m00s more" in result.output
    assert "RTX 3060" in result.report["machines"][0]["gpu"]
    files, daemon, environment = json.loads(record.read_text())
    assert all(path.startswith(str(worker.home.parent)) for path in files)
    assert not list(filter(os.path.exists, files))
    assert (is_running(daemon), set(worker.pids())) == (False, before)
    assert not {"MASTER_TOKEN", "CONTAINER_API_KEY"} & set(environment)
    kept = [path for path in worker.home.parent.rglob("*") if path.is_file()]
    assert not [path for path in kept if b"hunter2-hunter2" in path.read_bytes()]


def test_a_worker_vanishes_in_mid_run(aimed, warm, tmp_path):
    log, door = tmp_path / "log", tmp_path / "gate"
    aimed.write(
        test_two=f"def test_a(): open({str(log)!r}, 'a').write('a')\ndef test_b(): {gate(door)}"
    )
    run = aimed.start("--remote-gpu", "-v")
    run.wait_for(lambda: reached(door) and "PASSED" in run.output)
    warm.vanish(next(each for each in warm.workers() if each.sessions()))
    door.touch()
    result = run.finish()
    assert (result.code, result.totals, log.read_text()) == (0, {"passed": 2}, "a"), result
    assert [test["machine"] for test in result.report["tests"]] == ["m0", "m1"]
    assert not warm.billing()


def test_the_router_never_has_a_worker(aimed, warm):
    warm.disturb("service", "route", Reply({"endpoint": "tests", "status": "none"}), times=None)
    aimed.write(test_one="def test_a(): pass")
    result = aimed.pytest("--remote-gpu", "--remote-gpu-boot-timeout=1s", "--remote-gpu-retries=1")
    assert (result.code, len(result.report["machines"])) == (3, 2), result
    assert "boot-timeout of 1s; its last status: waiting for a worker (none)" in result.output


def test_a_broken_gpu_gets_no_session_and_a_killed_worker_cleans_up(account):
    account.inject("bad_gpu")
    assert main(["endpoint", "create"]) == 0
    provider = provider_with()
    running(provider, launch(provider))
    broken, worker = account.instances
    assert ("CUDA error 804" in broken.report["error_msg"], broken.calls) == (True, [])

    # Two shells, the worker's main program, the Worker, and then the session's processes.
    server, *session = worker.pids()[3:]
    assert session
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: not any((worker.home / "remotegpu-worker" / "sessions").iterdir()))
    assert not any(map(is_running, session))
