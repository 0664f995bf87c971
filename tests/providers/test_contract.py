"""What every provider must do, and how a third party registers one."""

import argparse

import pytest

from pytest_remotegpu.providers import Launch, load_provider
from pytest_remotegpu.settings import load_settings
from tests.e2e.suites import passing


@pytest.fixture(params=["vast", "local", "ssh"])
def provider(request, monkeypatch, tmp_path):
    if request.param == "vast":
        sim = request.getfixturevalue("sim")
        sim.add_foreign(30)
        sim.inject("slow_pull", variant="never", times=None)
        for name, value in sim.env().items():
            monkeypatch.setenv(name, value)
    environ = {"REMOTE_GPU_PROVIDER": request.param, "REMOTE_GPU_HOSTS": "one,two,three"}
    return load_provider(load_settings(argparse.Namespace(), environ, tmp_path))


def test_launch_list_and_destroy(provider):
    def listed():
        return {each.id: each.label for each in provider.instances()}

    provider.check_access()
    before, until = listed(), provider.now() + 60
    launched = [
        provider.launch(offer, Launch(f"label-{index}", until, until, "ssh-ed25519 AAAA"))
        for index, offer in enumerate(provider.offers()[:3])
    ]
    assert listed() == before | {each.id: f"label-{n}" for n, each in enumerate(launched)}
    assert launched[1].id in {each.id for each in provider.instances(["label-1"])}
    for _ in range(2):
        provider.destroy([launched[0].id])
        provider.destroy([each.id for each in launched[1:]])
    assert listed() == before


def test_a_package_registers_a_provider(project):
    site = project.base / "site"
    (site / "lab-1.dist-info").mkdir(parents=True)
    (site / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (site / "lab-1.dist-info/entry_points.txt").write_text("[pytest_remotegpu]\nlab = lab\n")
    (site / "lab.py").write_text(
        "from pytest_remotegpu.hookspecs import hookimpl\n"
        "from pytest_remotegpu.providers.local import LocalProvider\n"
        "class Lab(LocalProvider): name = 'lab'\n"
        "@hookimpl\n"
        "def pytest_remotegpu_providers(): return [Lab]\n"
    )
    project.write(passing(1))
    result = project.pytest(
        "--remote-gpu", "--remote-gpu-provider=lab", env={"PYTHONPATH": str(site)}
    )
    assert (result.code, result.report["machines"][0]["provider"]) == (0, "lab"), result
