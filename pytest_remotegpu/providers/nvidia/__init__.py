"""Provider `nvidia`, experimental: NVIDIA Cloud Tasks."""

from .provider import NvidiaProvider

__all__ = ["NvidiaProvider"]
