import contextlib

import pytest
from acme_simulator import Acme

from pytest_remotegpu.testing import ProviderContract


class TestAcme(ProviderContract):
    provider_name = "acme"

    @pytest.fixture
    def backend(self, tmp_path):
        with contextlib.closing(Acme(tmp_path)) as acme:
            yield acme
