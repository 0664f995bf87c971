"""Registers our own providers, through the same hook as anyone's."""

from __future__ import annotations

from ..hookspecs import hookimpl
from .base import Provider
from .local import LocalProvider
from .ssh import SshProvider
from .vast import VastProvider


@hookimpl
def pytest_remotegpu_providers() -> list[type[Provider]]:
    return [VastProvider, LocalProvider, SshProvider]
