"""The selftest on each other provider. Vast's is in test_assumptions.py."""

import pytest

from tests.providers.batch import aim
from tests.providers.support import LAB, install_provider
from tests.simulators.hf import HfSimulator
from tests.simulators.login import OwnHosts
from tests.simulators.nvidia import NvidiaSimulator
from tests.simulators.runpod import RunpodSimulator
from tests.simulators.slurm import SlurmCluster
from tests.simulators.toolkit import ToolkitImage
from tests.simulators.vast_serverless import ServerlessSimulator

EVERYWHERE = {"offers", "install", "gpu", "kernel", "crash"}
RENTED = {
    *EVERYWHERE,
    "access",
    "clock",
    "listing",
    "image",
    "account-key",
    "self-destruct",
    "destroy",
}
OVER_HTTP = {*RENTED, "create:http", "link:http", "watchdog:http", "proxy", "log"}
OVER_LOGS = {*RENTED, "create:logs", "link:logs", "watchdog:logs", "size"}


def test_local(project, selftest):
    project.environment["REMOTE_GPU_PROVIDER"] = "local"
    report = selftest()
    assert (report.code, report.named("pass")) == (0, {"offers", "link:ssh", "crash"}), report


@pytest.mark.slow
def test_a_provider_of_another_package(project, selftest):
    site = install_provider(project.base / "site", "lab", LAB)
    project.environment.update(REMOTE_GPU_PROVIDER="lab", PYTHONPATH=str(site), LAB_KEY="lab-key-1")
    report = selftest("--lab-room=b")
    assert (report.code, report.data["provider"]) == (0, "lab"), report
    assert report.named("pass") == {"offers", "link:ssh", "crash", "account-key"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "simulator", "options", "passed"),
    [
        ("runpod", RunpodSimulator, [], OVER_HTTP),
        ("hf", HfSimulator, [], OVER_HTTP),
        ("nvidia", NvidiaSimulator, ["--rate=0.5"], OVER_LOGS),
    ],
)
def test_a_cloud(project, selftest, image, monkeypatch, name, simulator, options, passed):
    with simulator(project.base / name, image) as service:
        aim(service, name, project, monkeypatch)
        report = selftest("--image=me/ci", *options)
        assert (report.code, report.named("pass"), service.billing()) == (0, passed, []), report
        assert len(service.jobs) == 2


@pytest.mark.slow
@pytest.mark.machines
def test_vast_serverless(project, selftest, images):
    image = ToolkitImage(images, packages=("pytest", "pip", "setuptools", "vastai"))
    with ServerlessSimulator(project.base / "vast", image) as service:
        project.environment.update(service.env())
        assert project.remotegpu("endpoint", "create", "--max-workers=1", "--image=me/ci").code == 0
        report = selftest()
        passed = OVER_HTTP - {"log"}
        assert (report.code, report.named("pass"), service.billing()) == (0, passed, []), report


@pytest.mark.slow
def test_own_hosts(project, selftest, image):
    with OwnHosts(project.base, image, "my-secret-host,another") as hosts:
        project.environment.update(hosts.env(), REMOTE_GPU_PROVIDER="ssh")
        report = selftest()
    assert (report.code, report.named("pass")) == (0, {*EVERYWHERE, "link:ssh"}), report
    assert "my-secret-host" not in report.text


@pytest.mark.slow
@pytest.mark.slurm
def test_slurm(project, selftest, image):
    with SlurmCluster(project.base / "slurm", image, False) as cluster:
        project.environment.update(cluster.env(), REMOTE_GPU_PROVIDER="slurm", REMOTE_GPU_POLL="1")
        report = selftest()
    passed = {*EVERYWHERE, "access", "create:ssh", "listing", "link:ssh", "destroy"}
    assert (report.code, report.named("pass")) == (0, passed), report
