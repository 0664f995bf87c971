"""What the simulators' own tests share."""

import http.client
import json
import os
import subprocess
from collections import namedtuple
from pathlib import Path
from urllib.parse import urlencode

from tests.simulators.sshd import client_env
from tests.simulators.vast import Image, VastSimulator

Answer = namedtuple("Answer", "status body headers")
STAY_UP = "echo up; exec sleep 600"


def shared_image(tmp_path_factory, **options):
    return Image(tmp_path_factory.getbasetemp() / "simulators-image", **options)


def simulator(tmp_path_factory, **options):
    return VastSimulator(tmp_path_factory.mktemp("vast"), shared_image(tmp_path_factory), **options)


def call(sim, method, path, body=None, key="account", **query):
    key = sim.api_key if key == "account" else key
    if query:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in query.items()}
        path += "?" + urlencode(values)
    connection = http.client.HTTPConnection(sim.url.removeprefix("http://"), timeout=30)
    try:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    try:
        return Answer(response.status, json.loads(text), response.headers)
    except ValueError:
        return Answer(response.status, text, response.headers)


def create(sim, script=STAY_UP, offer=None, **fields):
    offer = offer or sim.offers[len(sim.instances)]["id"]
    if "ssh" in fields.get("runtype", ""):
        program = {"onstart": script}
    else:
        program = {"onstart": "/bin/sh", "args": ["-c", script]}
    return call(sim, "PUT", f"/api/v0/asks/{offer}/", {"image": "image:1", **program, **fields})


def rent(sim, script=STAY_UP, **fields):
    """Create an instance, and wait until its script has printed the line "up"."""
    assert create(sim, script, **fields).body["success"]
    instance = sim.instances[-1]
    sim.wait_until(lambda: "up" in instance.log.splitlines(), timeout=30)
    return instance


def listed(sim, **query):
    return call(sim, "GET", "/api/v1/instances/", **query).body["instances"]


def log_path(sim, instance, **body):
    answer = call(sim, "PUT", f"/api/v0/instances/request_logs/{instance.id}/", body)
    return answer.body["result_url"].removeprefix(sim.url)


def fetch_log(sim, instance, **body):
    return call(sim, "GET", log_path(sim, instance, **body), key=None).body


def ssh(sshd, key, command, port=None, **options):
    argv = ["ssh", *sshd.client_options(key), "-p", str(port or sshd.port), "root@127.0.0.1"]
    env = {**os.environ, **client_env(sshd.folder / "client-bin")}
    options.setdefault("input", "")
    return subprocess.run(
        [*argv, command], env=env, capture_output=True, text=True, timeout=30, **options
    )


def exists(pid):
    return Path(f"/proc/{pid}").exists()
