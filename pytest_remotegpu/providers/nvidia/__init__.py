"""Provider `nvidia`, experimental: NVIDIA Cloud Tasks.

A task has no inbound port and no readable log. So `relay.py` runs around the agent, and passes its
output to NVIDIA in `chunks.py`'s pieces, through the task's progress file. NVIDIA stores those as
result rows, but only for a task that uploads to a registry (`registry.py`). `read_log` joins the
rows again, and from there on it is the ordinary logs link.
"""

from typing import TYPE_CHECKING

from ... import values
from ...options import Setting
from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import NvidiaProvider

__all__ = ["NvidiaProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLE = "NGC_API_KEY"
RESULTS_KEY_VARIABLE = "NGC_RESULTS_KEY"
KEY_VARIABLES = (KEY_VARIABLE, RESULTS_KEY_VARIABLE)
INSTANCE_TYPE: Setting[str | None] = Setting(
    "instance-type", values.text, None, "NVIDIA's name for the kind of machine, such as GPU.H100_1x"
)
OWN_SETTINGS = (INSTANCE_TYPE,)
