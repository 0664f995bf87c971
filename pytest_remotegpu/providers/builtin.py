"""Registers our own providers, through the same hook as anyone's."""

from __future__ import annotations

from ..hookspecs import hookimpl
from .base import Provider
from .hf import HuggingFaceProvider
from .local import LocalProvider
from .nvidia import NvidiaProvider
from .runpod import RunpodProvider
from .slurm import SlurmProvider
from .ssh import SshProvider
from .vast import VastProvider
from .vast_serverless import VastServerlessProvider


@hookimpl
def pytest_remotegpu_providers() -> list[type[Provider]]:
    return [
        VastProvider,
        LocalProvider,
        SshProvider,
        SlurmProvider,
        RunpodProvider,
        HuggingFaceProvider,
        VastServerlessProvider,
        NvidiaProvider,
    ]
