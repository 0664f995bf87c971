"""Provider `vast-serverless`: sessions on the workers of a Vast.ai serverless endpoint."""

from .provider import VastServerlessProvider

__all__ = ["VastServerlessProvider"]
