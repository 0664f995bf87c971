"""Provider `vast`: on-demand instances on Vast.ai."""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import VastProvider

__all__ = ["VastProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLES = ("VAST_API_KEY", "VASTAI_API_KEY", "VAST_AI_API_KEY")
