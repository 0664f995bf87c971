"""Provider `runpod`: pods, through the REST API v2 and the HTTP link."""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import RunpodProvider

__all__ = ["RunpodProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLE = "RUNPOD_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE,)
