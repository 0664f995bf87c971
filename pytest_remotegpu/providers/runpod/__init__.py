"""Provider `runpod`: pods, through the REST API v2 and the HTTP link."""

from .provider import RunpodProvider

__all__ = ["RunpodProvider"]
