"""A batch service's provider in this process, aimed at its simulator."""

import argparse
import os

from pytest_remotegpu.core.fleet.labels import Label
from pytest_remotegpu.providers import Launch, load_provider
from pytest_remotegpu.settings import load_settings


def aim(simulator, provider, project, monkeypatch):
    """Both this process and the project's runs."""
    variables = {**simulator.env(), "REMOTE_GPU_PROVIDER": provider, "REMOTE_GPU_POLL": "0.2"}
    project.environment.update(variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def load(**settings):
    options = argparse.Namespace(**{f"remote_gpu_{name}": v for name, v in settings.items()})
    return load_provider(load_settings(options, os.environ, None))


def checked_offers(**settings):
    provider = load(**settings)
    provider.refuse_unsupported()
    return provider.offers()


def rent(provider, attempt=0, seconds=600, loader=None):
    until = provider.now() + seconds
    label = str(Label("0123456789ab", attempt, int(until)))
    return provider.launch(provider.offers()[0], Launch(label, until, until, loader=loader))


def listed(provider, instance):
    """As a run would see it; None once it is gone."""
    return next(
        (each for each in provider.instances([instance.label]) if each.id == instance.id), None
    )
