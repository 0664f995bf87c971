"""Providers find, launch, list and destroy machines. They know nothing of tests."""

from __future__ import annotations

from collections.abc import Iterable

from ..registry import provider_class
from ..settings import Settings
from .base import Launch, Provider, Route, Tunnel, Workload

__all__ = ["Launch", "Provider", "Route", "Tunnel", "Workload", "load_provider"]


def load_provider(settings: Settings, plugins: Iterable[object] = ()) -> Provider:
    """`plugins` are pytest's, which may implement the provider hook too."""
    return provider_class(settings.provider, plugins)(settings)
