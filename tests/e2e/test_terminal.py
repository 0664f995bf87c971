"""What a person sees while machines boot and test."""

import re
import sys

import pytest

from tests.e2e.suites import passing
from tests.harness import SSH, gate


def test_the_fleet_view_fits_eighty_columns_and_goes_away(project, sim):
    held = project.base / "held"
    project.write(test_a=f"def test_a(): pass\ndef test_b(): {gate(held)}")
    on_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    installed = project.base / "installed"
    install = f"seq -s ' ' 1000 1100; until [ -e {installed} ]; do sleep 0.1; done"
    command = (sys.executable, "-c", on_a_terminal, "pytest", *project.load, *SSH)
    variables = {"COLUMNS": "80", "TERM": "xterm", "REMOTE_GPU_INSTALL": install}
    run = project.spawn(*command, env=variables)
    run.wait_for(lambda: "1000 1001" in run.output)
    installed.touch()
    run.wait_for(lambda: "1/2 tests" in run.output)
    held.touch()
    output = run.finish().output
    lines = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output).splitlines()
    rows = [line for line in lines if line.startswith("m0 ")]
    assert any(re.match(r"m0 +RTX \d+ +\$0\.\d+/h +testing +\d+s +1 done", row) for row in rows)
    assert any(
        re.match(r"m0 +RTX \d+ +\$0\.\d+/h +installing +\d+s +1000 .*…", row) for row in rows
    )
    assert max(map(len, rows)) < 80
    assert output.rindex("m0") < output.rindex("\x1b[J") < output.rindex("2 passed")


@pytest.mark.slow
def test_a_log_is_never_silent_for_long(project, sim):
    project.write(passing(1))
    sim.inject("slow_pull", variant="never")
    run = project.start(*SSH, "-q")
    run.wait_for(lambda: "m0 pulling" in run.output)
    assert re.search(r"no tests collected yet, \$[\d.]+ of \$2.00, timeout in 59m", run.output)
