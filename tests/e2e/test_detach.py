"""Submit, leave, come back: `detach`, `attach` and `cancel`."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.e2e.suites import MIXED, passing
from tests.e2e.test_money import dear_market
from tests.harness import LOCAL, LOGS, SCRIPTS, SSH, gate, is_running, reached, wait_until

DETACH = "--remote-gpu-detach"


def background_processes(project):
    """Those of this project, known by their folder."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            is_ours = (link.parent / "cwd").resolve() == project.path
            if is_ours and b"detached.background" in link.read_bytes():
                found.append(int(link.parent.name))
        except OSError:
            continue
    return found


@pytest.fixture(autouse=True)
def _end_background_processes(project):
    yield
    for pid in background_processes(project):
        os.kill(pid, signal.SIGKILL)


def run_id(submitted):
    assert submitted.code == 0, submitted
    assert "must stay awake" in submitted.output
    return re.search(r"Run (\w{12}) goes on in the background", submitted.output)[1]


def attach(project, *args, **options):
    folder = project.base / f"run{len(project.started)}"
    report = f"--report={folder / 'report.json'}"
    return project.spawn(SCRIPTS / "remotegpu", "attach", report, *args, outputs=True, **options)


def held_midway(project):
    held = project.base / "go"
    project.write(
        test_a=f"""
        def test_first(): pass
        def test_held(): {gate(held)}
        def test_last(): pass
        """
    )
    return held


def test_days_later_it_is_the_run_that_it_would_have_been(project):
    project.write(MIXED)
    usual = project.local("-ra")
    submitted = project.local("-ra", DETACH)
    name = run_id(submitted)
    wait_until(lambda: not background_processes(project))
    assert (submitted.cases, submitted.outcomes) == (usual.cases, usual.outcomes)

    attached = attach(project).finish()
    assert (attached.code, attached.cases) == (usual.code, usual.cases), attached
    assert (
        attached.text.replace(re.search("detached run: .*\n", attached.text)[0], "") == usual.text
    )
    assert attached.report == submitted.report
    assert attached.output.splitlines()[-1].startswith("remote-gpu: 1 machine on local")

    shutil.rmtree(project.path)
    elsewhere = attach(project, name[:5], cwd=project.base).finish()
    assert (elsewhere.code, elsewhere.cases) == (usual.code, usual.cases), elsewhere


def test_leaving_attach_leaves_the_run_alone_and_later_edits_are_not_tested(project, sim):
    held = held_midway(project)
    submitted = project.pytest(*SSH, DETACH, "--remote-gpu-secret=WORD=hunter2hunter2")
    name = run_id(submitted)
    project.write(test_a="def test_edited(): assert False")
    first = attach(project, "-v")
    first.wait_for(lambda: reached(held) and "test_first PASSED" in first.output)
    first.process.send_signal(signal.SIGINT)
    left = first.finish()
    assert (left.code, f"Run {name} goes on" in left.output) == (2, True), left
    assert not (left.folder / "junit.xml").exists()

    second = attach(project)
    held.touch()
    result = second.finish()
    assert (result.code, result.totals, sim.billing()) == (0, {"passed": 3}, []), result
    stored = (project.base / "home/.local/state/remotegpu/detached" / name).iterdir()
    assert not any(b"hunter2" in path.read_bytes() for path in stored)


def test_after_kill_9_nothing_is_green_and_cancel_ends_only_its_machines(project, sim):
    held = held_midway(project)
    sim.add_foreign(2)
    stale = project.path / "junit.xml"
    stale.write_text("<testsuites/>")
    command = ("pytest", *project.load, *SSH, dear_market(sim), DETACH, f"--junitxml={stale}")
    name = run_id(project.spawn(*command).finish())
    watching = attach(project, "-v")
    watching.wait_for(lambda: reached(held) and "test_first PASSED" in watching.output)
    (pid,) = background_processes(project)
    os.kill(pid, signal.SIGKILL)
    result = watching.finish()
    assert (result.code, result.totals) == (3, {"passed": 1, "error": 2}), result
    assert (len(result.cases), result.report["exit_code"]) == (3, 3)
    assert "background process was killed" in result.tests["test_last"]["message"]
    assert f"`remotegpu cancel {name}` ends them now" in result.output
    assert not stale.exists()

    cancelled = project.remotegpu("cancel")
    assert (cancelled.code, sim.billing()) == (0, []), cancelled
    assert not any(instance.destroyed_at for instance in sim.foreign)
    (listed,) = json.loads(project.remotegpu("runs", "--json").output)["runs"]
    assert (listed["id"], listed["result"], listed["detached"]) == (name, "killed", True)


@pytest.mark.slow
def test_after_kill_9_the_machine_ends_itself(project, sim):
    held = held_midway(project)
    run_id(project.pytest(*SSH, DETACH, "--remote-gpu-lease=10s"))
    wait_until(lambda: reached(held))
    (pid,) = background_processes(project)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not sim.billing())
    assert sim.instances[0].destroyed_by != "account"

    # As if the user came back a minute later.
    (path,) = project.base.glob("home/.local/state/remotegpu/spending/*.json")
    record = json.loads(path.read_text())
    record["billing"][0]["since"] -= 60
    path.write_text(json.dumps(record))
    assert project.remotegpu("cancel").code == 0
    (listed,) = json.loads(project.remotegpu("runs", "--json").output)["runs"]
    assert (listed["still_billing"], listed["cost_is_upper_bound"]) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("link", [SSH, LOGS], ids=["ssh", "logs"])
def test_cancel(project, sim, link):
    held = held_midway(project)
    project.push()
    run_id(project.pytest(*link, DETACH))
    (pid,) = background_processes(project)
    wait_until(lambda: reached(held))
    cancelled = project.remotegpu("cancel")
    assert (cancelled.code, sim.billing()) == (0, []), cancelled
    assert "1 machine on vast" in cancelled.output
    wait_until(lambda: not is_running(pid))
    result = attach(project).finish()
    assert (result.code, result.totals.get("passed", 0) <= 1) == (2, True), result
    assert "interrupted by `remotegpu cancel`" in result.output
    assert "had ended already: interrupted" in project.remotegpu("cancel").output


@pytest.mark.slow
def test_a_run_that_gets_no_machine_stays_in_the_foreground(project, sim):
    project.write(passing(1))
    refused = project.pytest(*SSH, DETACH, "missing.py")
    assert (refused.code, "not found: missing.py" in refused.output) == (4, True), refused
    sim.offers.clear()
    assert project.pytest(*SSH, DETACH).code == 3
    assert "has no detached run" in project.remotegpu("attach").output


@pytest.mark.slow
def test_what_fails_a_run_after_its_tests_fails_attach(project):
    project.autoload_plugins()
    project.write(lib="def unused():\n return 1", test_a="import lib\ndef test_a(): pass")
    command = ("python", "-m", "pytest", *LOCAL, DETACH, "--cov=lib", "--cov-fail-under=90")
    run_id(project.spawn(*command).finish())
    result = attach(project).finish()
    assert (result.code, result.totals) == (1, {"passed": 1}), result
    assert "Required test coverage of 90% not reached" in result.output


@pytest.mark.slow
@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="-p ignores `pythonpath` before 8.4")
def test_remotegpu_run_imports_nothing_of_the_project_in_the_background(project):
    marker = project.base / "imported"
    project.write(
        {"pytest.ini": f"[pytest]\naddopts = -p own {DETACH}\npythonpath = .\n"},
        own=f"import sys; open({str(marker)!r}, 'a').write(sys.argv[0] + '\\n')",
        test_a="def test_a(): pass",
    )
    run_id(project.remotegpu("run", "--remote-gpu-provider=local"))
    assert attach(project).finish().code == 0
    assert set(marker.read_text().splitlines()) == {str(SCRIPTS / "pytest")}


def test_a_ci_job_cannot_pass_by_detaching(project):
    project.write({"pyproject.toml": "[tool.remotegpu]\ndetach = true\n", **passing(1)})
    result = project.local(env={"CI": "true"})
    assert (result.code, "before any test has run" in result.output) == (4, True), result
