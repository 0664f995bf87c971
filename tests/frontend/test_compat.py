"""A pytest that lacks a private name costs a detail or gives a clear error, and never a result."""

import pytest

from tests.engine.test_engine import start_with_plugin
from tests.harness import LOCAL

WITHOUT_PRIVATE_NAMES = """
import pytest
from pytest_remotegpu.frontend import compat

compat._private = lambda module, name: None
compat.hasattr = lambda value, name: not name.startswith("_") and hasattr(value, name)
"""


@pytest.fixture
def run(project):
    project.write(test_a="def test_a(): pass\ndef test_b(): assert 0")
    return lambda *args: start_with_plugin(project, WITHOUT_PRIVATE_NAMES, *LOCAL, *args).finish()


def test_a_run_has_the_same_results(project, run):
    result = run()
    assert (result.code, result.totals, len(result.cases)) == (1, {"passed": 1, "failed": 1}, 2)
    assert "local, 1 test file" in result.output
    assert "test_b" in project.remotegpu("report").output


def test_what_cannot_work_names_the_version(run):
    result = run("--remote-gpu-dry-run")
    assert result.code == 4
    assert f"does not work with pytest {pytest.__version__}. Update" in result.output
