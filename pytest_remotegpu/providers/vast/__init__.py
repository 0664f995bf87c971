"""Provider `vast`: on-demand instances on Vast.ai."""

from .provider import VastProvider

__all__ = ["VastProvider"]
