"""The agent on the oldest Python and pytest that a machine may have."""

from pathlib import Path

import pytest

from tests.harness import BOTH_LINKS
from tests.simulators.vast import Image

pytestmark = pytest.mark.oldest

OLDEST = Path(__file__).parents[2] / ".venv-oldest"
TESTS = """
    import os, sys, pytest
    def test_versions(): assert (sys.version_info[:2], pytest.version_tuple[:2]) == ((3, 9), (8, 0))
    def test_fails(): assert 1 == 2
    def test_crashes(): os.abort()
    def test_skips(): pytest.skip("on purpose")
"""


@pytest.fixture
def image(images):
    image = Image(images, python=OLDEST / "bin/python")
    image.site_packages = OLDEST / "lib/python3.9/site-packages"
    return image


@BOTH_LINKS
def test_each_kind_of_result_comes_back(project, sim, link):
    project.write(test_a=TESTS)
    project.push()
    result = project.pytest(*link, "--remote-gpu-workers=2")
    assert (result.code, result.totals) == (1, {"passed": 1, "failed": 2, "skipped": 1}), result
    assert not sim.billing()
