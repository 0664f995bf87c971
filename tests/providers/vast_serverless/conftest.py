import argparse
import os
import time
import uuid

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.core.fleet.labels import Label
from pytest_remotegpu.providers import Launch, load_provider
from pytest_remotegpu.settings import load_settings
from tests.harness import wait_until
from tests.simulators.vast_serverless import ServerlessSimulator, worker_image


def aim_at(sim, monkeypatch, folder):
    for name, value in sim.env().items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(folder)


def provider_with(**settings):
    options = {f"remote_gpu_{name}": value for name, value in settings.items()}
    return load_provider(load_settings(argparse.Namespace(**options), os.environ, None))


def launch(provider, seconds=600):
    until = provider.now() + seconds
    label = str(Label(uuid.uuid4().hex[:12], 0, int(until) + 60))
    return provider.launch(provider.offers()[0], Launch(label, until, until))


def listed(provider, instance):
    found = [each for each in provider.instances([instance.label]) if each.id == instance.id]
    return found[0] if found else None


def running(provider, instance):
    return wait_until(lambda: listed(provider, instance).status.value == "running") and instance


def warm_up(sim, workers):
    provider = provider_with()

    def all_running():
        errors = [each.report["error_msg"] for each in sim.instances if each.state == "ERROR"]
        assert not errors, errors[0]
        return all(each.status.value == "running" for each in provider.instances(labels))

    if sum(each.state == "IDLE" for each in sim.workers()) < workers:
        launched = [launch(provider) for _ in range(workers)]
        labels = [each.label for each in launched]
        wait_until(lambda: all_running() or time.sleep(0.3))
        provider.destroy([each.id for each in launched])


@pytest.fixture
def account(tmp_path, images, monkeypatch):
    """It has no endpoint yet."""
    with ServerlessSimulator(tmp_path / "vast", worker_image(images)) as sim:
        aim_at(sim, monkeypatch, tmp_path)
        yield sim


@pytest.fixture(scope="package")
def shared_account(tmp_path_factory, images):
    with ServerlessSimulator(tmp_path_factory.mktemp("vast"), worker_image(images)) as sim:
        yield sim


@pytest.fixture
def warm(shared_account, tmp_path, monkeypatch):
    """An endpoint with two idle workers. They are costly to start, so the tests share them."""
    sim = shared_account
    aim_at(sim, monkeypatch, tmp_path)
    if not sim.endpoints:
        assert main(["endpoint", "create", "--max-workers=2"]) == 0
    warm_up(sim, 2)
    sim.requests.clear()
    for worker in sim.workers():
        worker.calls.clear()
    yield sim
    sim.disturbances.clear()
    sim.foreign.clear()
    for worker in sim.workers():
        worker.end_sessions()
