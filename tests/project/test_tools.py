import subprocess

from pytest_remotegpu.project.tools import tools_command
from tests.simulators.processes import write_script


def test_git_is_installed_without_a_question_that_would_hang(tmp_path):
    write_script(tmp_path / "apt-get", '#!/bin/sh\necho "$DEBIAN_FRONTEND $*"\n')
    command = ["/bin/sh", "-c", tools_command("", wants_git=True)]
    output = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True)
    assert output.splitlines()[-1] == "noninteractive install -y git"
