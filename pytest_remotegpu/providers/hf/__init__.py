"""Provider `hf`: Hugging Face Jobs."""

from .provider import HuggingFaceProvider

__all__ = ["HuggingFaceProvider"]
