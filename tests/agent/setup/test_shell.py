"""What a step of the set-up reports while it runs, and when it counts as stalled."""

import pytest

from pytest_remotegpu.agent.setup.shell import SetupError, Shell
from pytest_remotegpu.protocol.journal import Journal

pytestmark = pytest.mark.machines


def shell_with(tmp_path, **job):
    journal, events = Journal(str(tmp_path / "journal")), []
    journal.listener = events.append
    usual = {"source": {}, "setup_logs": False, "setup_output": False, "stall_timeout": 0}
    return Shell({"home": str(tmp_path), **usual, **job}, journal), events


@pytest.mark.parametrize(("every_line", "text"), [(False, "50%"), (True, "one\n10%\n50%")])
def test_only_whole_lines_are_reported(tmp_path, every_line, text):
    shell, events = shell_with(tmp_path, setup_output=every_line)
    (tmp_path / "output").write_bytes(b"one\n10%\r50%\n\nhalf of a secret")
    shell.run("install", "cat output")
    assert events == [{"t": "progress", "text": text}]


def test_a_step_that_only_waits_has_stalled(tmp_path):
    shell, _ = shell_with(tmp_path, stall_timeout=1)
    with pytest.raises(SetupError) as error:
        shell.run("install", "echo Downloading; exec sleep 600")
    assert error.value.args[1].endswith("Downloading\nThe command made no progress.")
    assert error.value.args[2] is True


def test_a_silent_compiler_has_not(tmp_path):
    shell, _ = shell_with(tmp_path, stall_timeout=1)
    assert shell.run("install", "(while [ $SECONDS -lt 4 ]; do :; done); echo built") == "built"
