"""Provider `runpod`."""

from ..base import Provider


class RunpodProvider(Provider):
    name = "runpod"
