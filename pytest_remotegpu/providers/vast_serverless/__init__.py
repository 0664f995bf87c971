"""Provider `vast-serverless`: sessions on the workers of a Vast.ai serverless endpoint.

Vast's autoscaler owns the workers. A machine here is a session on one (`session.py`), which Vast's
router grants, and the HTTP link runs through that worker (`worker.py`). `onworker/` is the program
on the workers. `endpoints.py` creates an endpoint whose template holds that program and the `Plan`
of what its workers have and cost, and `commands/` is `remotegpu endpoint`.
"""

from typing import TYPE_CHECKING

from ... import values
from ...options import Setting
from .. import vast
from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import VastServerlessProvider

__all__ = ["VastServerlessProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLES = vast.KEY_VARIABLES
ENDPOINT: Setting[str | None] = Setting(
    "endpoint", values.text, None, "name of the Vast serverless endpoint", finds_machines=True
)
SESSION_COST = Setting(
    "session-cost",
    values.bounded_int(1, 1_000_000),
    "100",
    "the load that a session declares to the Vast serverless endpoint",
)
OWN_SETTINGS = (ENDPOINT, SESSION_COST)
