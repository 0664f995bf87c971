"""Vast's own SDK, which knows nothing of the simulator, must be able to use it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulators.sshd import make_key
from tests.simulators.support import simulator, ssh

# In a process of its own, because the SDK reads VAST_URL and the home folder as it is imported.
SESSION = """
import json, os, sys, time
from vastai import VastAI

vast = VastAI()
assert vast.client.server_url == os.environ["VAST_URL"]
seen = {"offers": vast.search_offers("gpu_name=RTX_4090 dph_total<0.3", order="dph_total")}
first, second = (offer["id"] for offer in seen["offers"][:2])
job = vast.create_instance(
    first, image="image:1", label="job", env={"WORD": "hello"},
    onstart_cmd="/bin/sh", args=["-c", "echo $WORD; sleep 600"],
)["new_contract"]
box = vast.create_instance(second, image="image:1", ssh=True, direct=True)["new_contract"]
seen["attached"] = [vast.attach_ssh(box, sys.argv[1])["success"] for _ in range(2)]
while "hello" not in (log := vast.logs(job)) or "ports" not in vast.show_instance(box):
    time.sleep(0.05)
vast.label_instance(job, "renamed")
seen.update(log=log, job=vast.show_instance(job), box=vast.show_instance(box))
seen.update(listed=vast.show_instances(), user=vast.show_user())
seen.update(destroyed=vast.destroy_instance(job), gone=vast.show_instance(job))
print(json.dumps(seen))
"""


@pytest.fixture
def sim(tmp_path_factory):
    with simulator(tmp_path_factory) as sim:
        yield sim


def test_a_whole_rental(sim, tmp_path):
    sim.add_foreign(30)
    env = {**sim.env(), "HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path / "config")}
    argv = [sys.executable, "-c", SESSION, make_key(tmp_path / "key")]
    seen = json.loads(subprocess.check_output(argv, env=env, cwd=tmp_path, timeout=120))

    prices = [offer["dph_total"] for offer in seen["offers"]]
    assert prices == sorted(prices)
    assert [offer["gpu_name"] for offer in seen["offers"]] == ["RTX 4090"] * 6
    assert seen["attached"] == [True, False]
    assert seen["log"] == "hello\n"
    assert (seen["job"]["label"], seen["job"]["extra_env"]) == ("renamed", {"WORD": "hello"})
    assert len({row["id"] for row in seen["listed"]}) == 32
    assert len(sim.calls("list")) == 2
    assert 24.9 < seen["user"]["credit"] < 25
    assert (seen["destroyed"], seen["gone"]) == ({"success": True}, None)

    job, box = sim.instances
    assert (job.destroyed_by, sim.billing()) == ("account", [box])
    for port in (seen["box"]["ports"]["22/tcp"][0]["HostPort"], seen["box"]["ssh_port"]):
        login = ssh(box.sshd, tmp_path / "key", "pwd", port)
        assert Path(login.stdout.strip()) == box.home
        assert "Welcome to vast.ai" in login.stderr
