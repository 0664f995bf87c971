"""What differs on a Mac: names that ignore case, and libraries that do not survive a fork."""

import os
import subprocess
import sys

import pytest

from pytest_remotegpu.agent.runner.cuda import may_fork
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.job.arguments import Arguments
from pytest_remotegpu.job.layout import refuse_missing_paths
from pytest_remotegpu.job.request import Request


@pytest.mark.parametrize(
    ("given", "right"),
    [("Unit/test_A.py::test_B", "unit/test_a.py"), ("./unit/../UNIT", "unit/../unit")],
)
def test_a_path_in_the_wrong_case_is_refused_unless_tests_run_in_place(
    tmp_path, monkeypatch, given, right
):
    (tmp_path / "unit").mkdir()
    (tmp_path / "unit/test_a.py").touch()
    monkeypatch.setattr(os.path, "exists", lambda path: True)

    def check(argument, in_place):
        request = Request(Arguments([], [], [argument]), tmp_path, tmp_path, None, {})
        refuse_missing_paths(request, in_place)

    check(given, in_place=True)
    check(right, in_place=False)
    with pytest.raises(UsageError, match=f"write {right}$"):
        check(given, in_place=False)


def test_a_process_with_imported_libraries_is_not_forked():
    ask = "import sys; from {} import may_fork; sys.platform = sys.argv[1]; print(may_fork())"
    command = [sys.executable, "-c", ask.format(may_fork.__module__)]
    answers = [subprocess.check_output([*command, name]).strip() for name in ("linux", "darwin")]
    assert answers == [b"True", b"False"]
