"""Provider `nvidia`."""

from ..base import Provider


class NvidiaProvider(Provider):
    name = "nvidia"
