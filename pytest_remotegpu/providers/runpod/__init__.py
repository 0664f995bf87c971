"""Provider `runpod`: pods, through the REST API v2 and the HTTP link.

`catalog.py` turns RunPod's GPU list into flavors, and `logs.py` reads a pod's log. RunPod restarts
a container that exits, so a pod must delete itself: `watchdog.py` does so with the pod's own key,
and `script.py` does the same in the shell if Python cannot run.
"""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import RunpodProvider

__all__ = ["RunpodProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLE = "RUNPOD_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE,)
