"""What the simulator does with no fault injected."""

import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.simulators.sshd import make_key
from tests.simulators.support import (
    STAY_UP,
    call,
    create,
    exists,
    fetch_log,
    listed,
    rent,
    simulator,
    ssh,
)

SELF_DESTROY = """
import os, urllib.request as web
url = "{VAST_URL}/api/v0/instances/{CONTAINER_ID}/".format(**os.environ)
headers = {"Authorization": "Bearer " + os.environ["CONTAINER_API_KEY"]}
web.urlopen(web.Request(url, headers=headers, method="DELETE"))
"""


@pytest.fixture
def sim(tmp_path_factory):
    with simulator(tmp_path_factory) as sim:
        yield sim


def test_a_path_without_its_slash_does_nothing(sim):
    (rental,) = sim.add_foreign(1)
    answer = call(sim, "DELETE", f"/api/v0/instances/{rental.id}")
    assert (answer.status, rental.destroyed_at) == (308, None)
    assert answer.headers["Date"]


def test_keys(sim):
    assert call(sim, "GET", "/api/v1/instances/", key="wrong").status == 404
    assert call(sim, "GET", "/api/v1/instances/", key=None).status == 403
    assert len(call(sim, "POST", "/api/v0/bundles/", key=None).body["offers"]) == 24


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "x" * 1025},
        {"label": "x" * 257},
        {"args": ["x" * 16384]},
        {"env": {"A": "x" * 32768}},
        {"env": "-e A=b"},
        {"disk": 7},
        {"price": 129},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_create_limits(sim, fields):
    assert create(sim, **fields).status == 400
    assert not sim.instances


def test_list_pages_and_filters(sim):
    rentals = sim.add_foreign(30) + sim.add_foreign(1, label="a")
    page = call(sim, "GET", "/api/v1/instances/", limit=100).body
    assert len(page["instances"]) == 25
    call(sim, "DELETE", "/api/v0/instances/", {"instance_ids": [rentals[24].id]})
    assert len(listed(sim, after_token=page["next_token"])) == 6
    only_a = {"label": {"in": ["a"]}}
    assert listed(sim, select_filters=only_a, select_cols=["id"]) == [{"id": rentals[-1].id}]
    for bad in ({"after_token": "x"}, {"select_filters": {"dph_total": {"gt": 0}}}):
        assert call(sim, "GET", "/api/v1/instances/", **bad).status == 400
    assert call(sim, "GET", "/api/v0/instances/").status == 410


def test_log_limits(sim):
    instance = rent(sim, f"seq 3000; printf '%0600d\\n' 0; test -p /dev/stdout && {STAY_UP}")
    lines = fetch_log(sim, instance).splitlines()
    assert (len(lines), lines[-2:]) == (1000, ["0" * 500, "up"])
    assert len(fetch_log(sim, instance, tail="9999").splitlines()) == 2000
    call(sim, "DELETE", f"/api/v0/instances/{instance.id}/")
    assert "No such container" in fetch_log(sim, instance)


def test_the_environment_is_clean(sim, monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", sim.api_key)
    instance = rent(sim, f"env; {STAY_UP}", env={"A": "b", "-p 80:80": "1"})
    assert {"A=b", f"HOME={instance.home}", f"PWD={instance.home}"} <= set(instance.log.split())
    assert sim.api_key not in instance.log


def test_a_script_is_no_entrypoint(sim):
    create(sim, onstart="echo hello")
    sim.wait_until(lambda: "OCI runtime create failed" in listed(sim)[0]["status_msg"])


def test_an_exit_restarts_it_on_the_same_disk(sim):
    instance = rent(sim, f"test -e marker || exec touch marker; {STAY_UP}")
    sim.wait_until(lambda: instance.starts == 2)


def test_a_container_key_is_scoped(sim):
    (other,) = sim.add_foreign(1)
    key = rent(sim).api_key
    assert call(sim, "DELETE", f"/api/v0/instances/{other.id}/", key=key).status == 401
    assert call(sim, "GET", "/api/v0/users/current/", key=key).status == 401
    assert len(listed(sim, key=key)) == 2


def test_self_destroy(sim):
    create(sim, onstart="python", args=["-c", SELF_DESTROY])
    sim.wait_until(lambda: not sim.billing())
    assert sim.instances[0].destroyed_by == "self"
    assert [(r.status, r.from_container) for r in sim.calls("destroy")] == [(200, True)]


def test_logins_see_no_env_and_destroy_leaves_no_process(sim, tmp_path):
    detach = "env -i setsid sleep 600 </dev/null &>/dev/null & echo $!"
    script = f"({detach}) >pid; echo up"
    instance = rent(sim, script, runtype="ssh_direc ssh_proxy", env={"WORD": "hello"})
    key = make_key(tmp_path / "key")
    call(sim, "POST", f"/api/v0/instances/{instance.id}/ssh/", {"ssh_key": key})
    command = f"{detach}; env; grep -z WORD </proc/1/environ >/proc/1/fd/1; echo >/proc/1/fd/1"
    output = ssh(instance.sshd, tmp_path / "key", command, instance.direct.port).stdout
    assert "WORD" not in output
    assert str(instance.python.parent) not in output
    assert "WORD=hello" in instance.log

    pids = instance.pids()
    assert {int(output.split()[0]), int((instance.home / "pid").read_text())} < set(pids)
    assert call(sim, "DELETE", f"/api/v0/instances/{instance.id}/").body == {"success": True}
    assert not list(filter(exists, pids))
    assert call(sim, "DELETE", f"/api/v0/instances/{instance.id}/").status == 404


def test_the_ledger(sim):
    instance = rent(sim)
    assert "GPU conflict" in create(sim, offer=instance.offer["id"]).body["msg"]
    path = f"/api/v0/instances/{instance.id}/"
    call(sim, "PUT", path, {"state": "stopped"})
    stopped = instance.ledger.items()
    sim.wait_until(lambda: instance.ledger.items()["disk"] > stopped["disk"])
    assert instance.ledger.items()["gpu"] == stopped["gpu"] > 0
    assert (sim.billing(), instance.pids()) == ([instance], [])

    call(sim, "PUT", path, {"state": "running"})
    sim.wait_until(lambda: instance.log == "up\nup\n")
    call(sim, "DELETE", path)
    assert sim.bill() == sim.bill() == pytest.approx(8 * 0.004, abs=0.001)
    (charge,) = call(sim, "GET", "/api/v0/charges/").body["results"]
    assert (charge["source"], charge["amount"]) == (f"instance-{instance.id}", round(sim.bill(), 3))


def test_rate_limits(tmp_path_factory):
    with simulator(tmp_path_factory, rate_limits=True) as sim:
        answers = [call(sim, "POST", "/api/v0/bundles/") for _ in range(6)]
        assert [answer.status for answer in answers] == [200] * 5 + [429]
        assert 1 <= int(answers[-1].headers["Retry-After"]) <= 6
        assert listed(sim) == []


def test_the_command_line():
    argv = [sys.executable, "-m", "tests.simulators.vast", "--fault", "offer_taken,variant=410"]
    argv += ["--offer", "gpu_name=RTX 5060 Ti,num_gpus=2"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(argv, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, key = (process.stdout.readline().strip().partition("=")[2] for _ in range(2))
            sim = SimpleNamespace(url=url, api_key=key)
            assert create(sim, offer=101).status == 410
            assert create(sim, offer=1).status == 200
        finally:
            process.send_signal(signal.SIGTERM)
        assert "1 rented" in process.communicate(timeout=30)[0]
    assert process.returncode == 0
