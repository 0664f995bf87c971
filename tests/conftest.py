import os

import pytest
from hypothesis import HealthCheck, settings

from pytest_remotegpu import registry
from tests.harness import LOGS, PROVIDER_URLS, Project, slow_case

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

KEY_VARIABLES = {name for entry in registry.providers().values() for name in entry.key_variables}

collect_ignore = ["data"]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Whoever names tests, or picks them with -k, gets them all.
    named = config.args_source is config.ArgsSource.ARGS or config.option.keyword
    if not (config.option.thorough or named):
        left_out = {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    for item in items:
        parameters = (getattr(item, "callspec", None) and item.callspec.params) or {}
        simulated = parameters.get("remote") == "logs" or "provider" in parameters
        if simulated or "image" in item.fixturenames or "simulators" in item.path.parts:
            item.add_marker("machines")


@pytest.fixture(autouse=True)
def _no_real_account(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(
            ("VAST", "RUNPOD", "HF_", "NGC_", "NVCT", "SLURM", "REMOTE_GPU_", "GITHUB_", "XDG_")
        ):
            monkeypatch.delenv(name)
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, url in PROVIDER_URLS.items():
        monkeypatch.setenv(name, url)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "images"


@pytest.fixture
def image(images):
    # The simulators cannot be imported on Windows.
    from tests.simulators.vast import Image

    return Image(images)


@pytest.fixture
def sim(project, image):
    """A simulated Vast account, at which the project's runs are aimed."""
    from tests.simulators.vast import VastSimulator

    with VastSimulator(project.base / "vast", image=image) as simulator:
        path = project.environment["PATH"]
        project.environment.update(simulator.env(), REMOTE_GPU_POLL="0.2")
        if "PATH" in simulator.env():
            project.environment["PATH"] = f"{simulator.env()['PATH']}:{path}"
        yield simulator
        project.close()


@pytest.fixture(params=["local", slow_case("logs")])
def remote(request, project):
    """Runs the project over each kind of link, since they schedule in different ways."""
    if request.param == "local":
        return project.local
    simulator = request.getfixturevalue("sim")

    def run(*args, **options):
        project.push()
        result = project.pytest(*LOGS, *args, **options)
        assert not simulator.billing(), result
        return result

    return run
