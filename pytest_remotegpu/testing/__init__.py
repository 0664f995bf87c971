"""The tests that every provider must pass, for use in the provider's own test suite.

The author subclasses `ProviderContract`, and supplies a `Backend`: a simulator or a test account.
Each case loads the provider as a run would, with the backend's variables. It then checks the
provider's answers against the backend's own records, so a provider cannot pass by agreeing with
itself. The last two cases run a real pytest process on a small project, which `sample.py` writes.
"""

import pytest

pytest.register_assert_rewrite(f"{__name__}.contract")

from .backend import Backend  # noqa: E402
from .contract import ProviderContract  # noqa: E402

__all__ = ["Backend", "ProviderContract"]
