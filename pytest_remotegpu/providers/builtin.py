"""Registers our own providers, through the same hook as anyone's."""

from __future__ import annotations

import importlib

from ..hookspecs import hookimpl
from .base import Provider

_CLASSES = {
    "vast": "VastProvider",
    "local": "LocalProvider",
    "ssh": "SshProvider",
    "slurm": "SlurmProvider",
    "runpod": "RunpodProvider",
    "hf": "HuggingFaceProvider",
    "vast-serverless": "VastServerlessProvider",
    "nvidia": "NvidiaProvider",
}


class Builtin:
    def __init__(self, wanted: str = "") -> None:
        """Importing all of them would delay every run, so it is done only for an unknown name."""
        self._names = [wanted] if wanted in _CLASSES else list(_CLASSES)

    @hookimpl
    def pytest_remotegpu_providers(self) -> list[type[Provider]]:
        modules = {
            n: importlib.import_module("." + n.replace("-", "_"), __package__) for n in self._names
        }
        return [getattr(module, _CLASSES[name]) for name, module in modules.items()]
