import os

import pytest

from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.links.bundle import logs_bundle
from pytest_remotegpu.providers.base import Launch
from pytest_remotegpu.providers.vast import VastProvider
from pytest_remotegpu.providers.vast.onstart import onstart_script, split_variables

ROOMS = (VastProvider.variables_room, VastProvider.loader_room)


class Job(dict):
    """A job in which every setting that is not given is off."""

    def __missing__(self, key):
        return None


def test_the_largest_job_fits_in_a_request():
    with pytest.raises(UsageError, match="too long for the logs link"):  # noqa: PT012
        for size in range(4_000, 20_000, 100):
            loader, variables = logs_bundle(Job(args=os.urandom(size).hex()), {}, *ROOMS)
            variables, pieces = split_variables(variables)  # The longer of the two forms.
            launch = Launch("label", 2e9 / 3, 2e9 / 3, None, loader)
            script = onstart_script(launch, "https://console.example", 360.0, pieces)
            assert "$" not in script
            assert len(script) < 16_000
            assert script.isascii()
            assert sum(len(f"{name}={value}") for name, value in variables.items()) < 32_000
    assert size > 4_000


def test_two_thousand_file_names_fit():
    names = [f"tests/ops/test_kernel_{number}.py" for number in range(2000)]
    loader, _ = logs_bundle(Job(args=names), {}, *ROOMS)
    assert len(loader) <= VastProvider.loader_room
