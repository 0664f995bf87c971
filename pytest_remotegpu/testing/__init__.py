"""The tests that every provider must pass, for use in the provider's own test suite."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.contract")

from .backend import Backend  # noqa: E402
from .contract import ProviderContract  # noqa: E402

__all__ = ["Backend", "ProviderContract"]
