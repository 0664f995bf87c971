"""The engine ends a run and destroys its machines, whatever fails or blocks on this computer."""

import json
import os
import signal

import pytest

from tests.e2e.test_vast_logs import midway
from tests.harness import LOCAL, SSH, gate, reached, wait_until

# A local plugin, which makes one function raise once the file `trigger` exists.
FAULT = """
import os, {module} as module

def broken(*args, works=module.{function}, **keywords):
    if os.path.exists({trigger!r}):
        raise {error}
    return works(*args, **keywords)

module.{function} = broken
"""


def start_with_plugin(project, source, *args):
    (project.base / "local_plugin.py").write_text(source)
    launch = "import pytest, sys, local_plugin as p; sys.exit(pytest.main(sys.argv[1:], [p]))"
    command = ("python", "-c", launch, *project.load, *args)
    return project.spawn(*command, env={"PYTHONPATH": str(project.base)}, outputs=True)


@pytest.mark.parametrize(
    ("module", "function", "error", "cause"),
    [
        ("threading", "Thread.start", "RuntimeError('no thread')", "RuntimeError: no thread"),
        ("pytest_remotegpu.links.stream", "StreamLink.lease", "OSError(28, 'Full')", "28] Full"),
        ("pytest_remotegpu.core.run", "Run.handle", "KeyError('a bug')", "an internal error"),
    ],
    ids=["no thread", "an action fails", "the core fails"],
)
def test_a_failure_on_this_side_ends_the_run(project, sim, module, function, error, cause):
    held, _ = midway(project)
    trigger = project.base / "trigger"
    fault = FAULT.format(module=module, function=function, error=error, trigger=str(trigger))
    run = start_with_plugin(project, fault, *SSH, "-v", "--remote-gpu-lease=20s")
    run.wait_for(lambda: reached(held) and "test_c PASSED" in run.output)
    trigger.touch()
    result = run.finish()
    assert (result.code, result.totals) == (3, {"passed": 3, "error": 2}), result
    assert cause in result.tests["test_e"]["cause"]
    assert [each.destroyed_by for each in sim.instances] == ["account"]


def test_machines_live_on_while_nobody_reads_the_output(project, sim):
    held = project.base / "held"
    project.write(test_a=f"def test_a():\n print(('x' * 99 + '\\n') * 5000)\n {gate(held)}")
    pipe = project.base / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    pytest_args = " ".join([*project.load, *SSH, "--remote-gpu-lease=8s", "-s"])
    run = project.spawn("sh", "-c", f"exec pytest {pytest_args} > {pipe}")
    run.wait_for(lambda: reached(held))
    lease = sim.instances[0].home / "remotegpu/lease"
    first = float(lease.read_text())
    run.wait_for(lambda: not sim.billing() or float(lease.read_text()) > first + 12)
    held.touch()
    # The run even ends without its reader.
    wait_until(lambda: not sim.billing())
    os.set_blocking(reader, True)
    with open(reader) as output:
        assert output.read().count("x" * 99) == 5000
    assert run.finish().totals == {"passed": 1}
    assert [each.destroyed_by for each in sim.instances] == ["account"]


def test_after_a_signal_a_slow_reporter_holds_up_no_result(project):
    held = project.base / "held"
    project.write(
        test_a=f"""
        import pytest
        def test_first(): {gate(held)}
        class TestMany:
            @pytest.mark.parametrize("text", [f"<{{n}}>::&" for n in range(3000)])
            def test_it(self, text): pass
        """
    )
    slow = """
import time
def pytest_runtest_logfinish(nodeid):
    print("seen", nodeid)
    time.sleep(0.001)
"""
    run = start_with_plugin(project, slow, *LOCAL, "--junit-prefix=gpu")
    run.wait_for(lambda: reached(held) and "collected 3001 items" in run.output)
    run.process.send_signal(signal.SIGTERM)
    result = run.finish()
    assert result.output.count("seen test_a.py") == 1001
    assert (result.code, result.totals) == (2, {"error": 3001})
    assert "3001 errors" in result.output
    assert (result.suite.tests, result.suite.errors) == (3001, 3001)
    error = [("Error", 'failed on setup with "not run: the run was interrupted by SIGTERM"')]
    many = [("gpu.test_a.TestMany", f"test_it[<{n}>::&]", error) for n in range(3000)]
    assert result.cases == sorted([("gpu.test_a", "test_first", error), *many])
    last_failed = json.loads((project.path / ".pytest_cache/v/cache/lastfailed").read_text())
    assert last_failed.keys() == result.outcomes.keys()
