"""`remotegpu run` imports nothing of the project, whatever pytest's config says."""

import pytest

from pytest_remotegpu.cli.launcher import local_arguments
from pytest_remotegpu.errors import UsageError


@pytest.mark.parametrize(
    "addopts",
    [
        "--cov=. -vo pythonpath=. -o addopts=-pplanted --",
        "-p no:remotegpu-session",
    ],
)
def test_nothing_of_the_project_is_imported(project, addopts):
    marker = project.base / "marker"
    names = ("readline", "planted", "coverage", "conftest", "test_a")
    project.write(**dict.fromkeys(names, f"open({str(marker)!r}, 'a').write(__name__)"))
    project.write({"pytest.ini": f"[pytest]\npythonpath = .\naddopts = {addopts}"})
    result = project.remotegpu("run", env={"REMOTE_GPU_PROVIDER": "absent"})
    assert (result.code, marker.exists()) == (4, False), result
    assert "There is no provider absent" in result.output


def test_argument_files_nested_without_end_are_refused(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write({"again": "@again"})
    with pytest.raises(UsageError, match="nested in 10 other"):
        local_arguments(["@again"])
