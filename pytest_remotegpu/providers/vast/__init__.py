"""Provider `vast`: on-demand instances on Vast.ai.

`search.py` finds offers by the conditions in `conditions.py`, and `api.py` makes the calls, within
Vast's rate limits and with the key that `keys.py` finds. A create request carries the script from
`onstart.py`. Vast has no time limit of its own, so that script runs `watchdog.py` on the instance,
which destroys it with the instance's own key. On the SSH link, `login.py` also installs our key.
"""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import VastProvider

__all__ = ["VastProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

KEY_VARIABLES = ("VAST_API_KEY", "VASTAI_API_KEY", "VAST_AI_API_KEY")
