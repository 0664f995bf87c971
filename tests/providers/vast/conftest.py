import argparse

import pytest

from pytest_remotegpu.options import destination
from pytest_remotegpu.providers.vast import VastProvider
from pytest_remotegpu.settings import load_settings
from tests.simulators.vast import VastSimulator


@pytest.fixture
def vast(monkeypatch, tmp_path):
    """Makes a provider with the given settings."""
    monkeypatch.setenv("VAST_API_KEY", "dummy-key")

    def make(**options):
        namespace = argparse.Namespace(**{destination(k): v for k, v in options.items()})
        return VastProvider(load_settings(namespace, {}, tmp_path))

    return make


@pytest.fixture
def account(vast, monkeypatch, tmp_path, image):
    """A simulated account, at which providers in this process are aimed."""
    with VastSimulator(tmp_path / "vast", image) as sim:
        monkeypatch.setenv("VAST_URL", sim.url)
        monkeypatch.setenv("VAST_API_KEY", sim.api_key)
        yield sim
