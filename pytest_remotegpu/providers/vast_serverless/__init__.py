"""Provider `vast-serverless`."""

from ..base import Provider


class VastServerlessProvider(Provider):
    name = "vast-serverless"
