"""Provider `hf`: Hugging Face Jobs.

Each machine is a job on the HTTP link, and `hardware.py` turns the price list into flavors. A job
stops billing when its command exits, so the plain watchdog is enough; the server also has a time
limit. `token.py` finds the account's token, which may be renewed during a run.
"""

from typing import TYPE_CHECKING

from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import HuggingFaceProvider

__all__ = ["HuggingFaceProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

TOKEN_VARIABLE = "HF_TOKEN"
PROXY_TOKEN_VARIABLE = "HF_PROXY_TOKEN"
KEY_VARIABLES = (TOKEN_VARIABLE, PROXY_TOKEN_VARIABLE)
