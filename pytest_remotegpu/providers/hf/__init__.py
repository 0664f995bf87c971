"""Provider `hf`: Hugging Face Jobs."""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import HuggingFaceProvider

__all__ = ["HuggingFaceProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

TOKEN_VARIABLE = "HF_TOKEN"
PROXY_TOKEN_VARIABLE = "HF_PROXY_TOKEN"
KEY_VARIABLES = (TOKEN_VARIABLE, PROXY_TOKEN_VARIABLE)
