"""Provider `hf`."""

from ..base import Provider


class HuggingFaceProvider(Provider):
    name = "hf"
