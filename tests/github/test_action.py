"""The real scripts of action.yml, against the Vast simulator."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from junitparser import JUnitXml

from tests.harness import gate, reached
from tests.simulators.github.api import FORK
from tests.simulators.github.runner import Repository, cancel, on_branch, pull_request

HOSTILE = """a 'b' "c" $(touch pwned) `touch pwned`; touch pwned"""


def test_a_passing_pull_request_with_hostile_inputs(project, sim, api, repository):
    test = f"""
        import os, pytest
        def test_text():
            assert os.environ["WORD"] == {HOSTILE!r}
            assert open("installed").read() == "a  b"
        def test_no_key():
            assert not [name for name in os.environ if name.startswith(("INPUT_", "GITHUB_"))]
        def test_skipped():
            pytest.skip()
    """
    project.write({f"{HOSTILE}/test_a.py": test, f"{HOSTILE}/requirements.txt": ""})
    project.write(pytest_remotegpu="raise SystemExit(9)")
    project.commit()
    inputs = {
        "api-key": f"{sim.api_key}\n",
        "args": f"-v \\\r\n  --remote-gpu-env=WORD={shlex.quote(HOSTILE)}\r\n",
        "working-directory": HOSTILE,
        "junit": f"out/{HOSTILE}.xml",
        "install": "printf 'a  b' | tee installed",
        "name": f"{HOSTILE}\n::error::<b>",
        "comment": "True",
    }
    job = repository.job(inputs, pull_request(branch=HOSTILE)).run()
    assert not job.failed, job
    outputs = job.outputs
    assert [outputs[name] for name in ("status", "exit-code")] == ["passed", "0"]
    assert [outputs[name] for name in ("total", "passed", "skipped", "failed")] == [*"3210"]
    assert outputs["junit"] == f"{project.path}/{HOSTILE}/out/{HOSTILE}.xml"
    assert JUnitXml.fromfile(outputs["junit"]).tests == 3
    report = json.loads(Path(outputs["report"]).read_text())
    assert float(outputs["cost"]) == pytest.approx(report["cost_usd"], abs=1e-4)
    assert set(job.artifacts) == {"junit.xml", "report.json"}
    assert "a  b" in job.groups["m0: install"]
    assert job.summary.count("GPU tests passed") == 1
    (comment,) = api.bodies
    assert "GPU tests passed" in comment
    assert "a1a1a1a" in comment
    assert not job.messages("error") + job.messages("warning")
    assert not list(project.base.rglob("pwned"))
    assert not sim.billing()
    kept = [path.read_text() for path in repository.temp.glob("remotegpu/gh-*/*.json")]
    assert sim.api_key not in "".join([job.output, comment, *job.artifacts.values(), *kept])


def test_no_key_on_a_fork(project, sim, repository):
    project.write(test_a="def test(): pass")
    repository.push("refs/heads/main")
    job = repository.job(event=pull_request(FORK)).run()
    assert job.failed
    assert job.outputs["exit-code"] == "4"
    (error,) = job.messages("error")
    assert "no secrets to a pull request from a fork" in error
    assert error.partition(". ")[2] in job.summary
    assert not sim.requests


def test_a_cancel_destroys_the_machines_in_time(project, sim, api, repository):
    path = project.base / "gate"
    project.write(test_a=f"def test(): {gate(path)}")

    def during(step):
        step.wait_for(lambda: reached(path))
        assert sim.billing()
        cancel(step)
        assert not sim.billing()

    job = repository.job({"api-key": sim.api_key, "comment": "true"}, pull_request()).run(during)
    assert job.outputs["status"] in ("interrupted", "incomplete"), job
    assert "SIGINT" in job.output
    assert "⚠️" in api.bodies[0]


def test_a_container_job_that_is_cancelled(project, sim, api, repository):
    """The run gets no signal there, and git refuses the workspace's owner."""
    path = project.base / "gate"
    project.write({"data.bin": "", "sub/pytest.ini": ""})
    project.write({"sub/test_a.py": f"def test():\n    open('../data.bin')\n    {gate(path)}"})
    project.commit()
    project.write({".gitignore": "*.bin"})

    def during(step):
        step.wait_for(lambda: reached(path))
        cancel(step)
        assert sim.billing()

    inputs = {"api-key": sim.api_key, "working-directory": "sub"}
    job = repository.job(inputs, container=True).run(during)
    assert job.outputs["status"] == "interrupted", job
    assert float(job.outputs["cost"]) >= 0
    assert "were interrupted" in job.summary
    assert (len(sim.calls("create")), sim.billing()) == (1, [])


def test_a_time_limit_on_the_step_leaves_the_run_to_end_alone(project, sim, repository):
    path = project.base / "gate"
    project.write(test_a=f"def test(): {gate(path)}")

    def during(step):
        step.wait_for(lambda: reached(path))
        job.time_out(step)

    job = repository.job({"api-key": sim.api_key})
    job.run(during)
    assert not sim.billing(), job
    assert "were interrupted" in job.summary
    assert job.outputs["status"] == ""


@pytest.mark.slow
def test_a_runner_without_python(project, sim, api, offline_pip):
    project.write({"../bin/python3": "#!/bin/sh\nexit 1"}, test_a="def test(): pass")
    (project.base / "bin/python3").chmod(0o755)
    env = {**offline_pip, "PATH": f"{project.base}/bin:{project.environment['PATH']}"}
    job = Repository(project, server=api).job({"plugins": "\r\npluggy\r\n"}, env=env).run()
    assert job.outputs["status"] == "passed", job
    assert "tool cache" in job.context["steps.python.outputs.python-path"]


def test_the_sweep_takes_only_this_leg_after_a_kill(project, sim, api, repository):
    project.write(test_a="def test(): pass")
    sim.inject("slow_pull", variant="never")
    others = []

    def during(step):
        (machine,) = step.wait_for(sim.billing)
        step.process.send_signal(signal.SIGKILL)
        step.process.wait()
        # The first listing of the sweep does not have it yet.
        listings = len(sim.calls("list"))
        machine.appears_in_list = lambda: len(sim.calls("list")) > listings + 1
        another_leg = f"remotegpu-v1-{'0' * 12}-m0-9999999999 {machine.label.split()[1][:-8]}{0:08}"
        others.extend([*sim.add_foreign(1, another_leg), *sim.add_foreign(1, "mine")])

    job = repository.job({"api-key": sim.api_key, "comment": "true"}, pull_request()).run(during)
    assert not sim.billing(), job
    assert [each.destroyed_at for each in others] == [None, None]
    assert [job.outputs[name] for name in ("status", "exit-code", "cost")] == [
        "incomplete",
        "3",
        "",
    ]
    assert "was killed" in api.bodies[0]
    assert "was killed" in job.summary


def test_three_nights_with_a_failure_on_the_second(project, sim, repository):
    def night(body):
        project.write({"package/test_a.py": f"def test_a():\n    {body}", "package/pytest.ini": ""})
        project.commit()
        inputs = {"api-key": sim.api_key, "baseline": "auto", "working-directory": "package"}
        job = repository.job(inputs, on_branch("schedule")).run()
        assert sum("baseline" in key for _, key, _, _ in repository.caches) == 1, job
        assert not sim.billing()
        return job

    assert not night("pass").failed
    forged = "::error::forged\n  ::add-mask::e\nand ##[warning]forged"
    failing = f"print({forged!r})\n    assert 1 == 2, '<img src=x>'"
    for job in (night(failing), night(failing)):
        assert job.failed
        assert (job.outputs["status"], job.outputs["failed"]) == ("failed", "1")
        (new,) = json.loads(job.artifacts["report.json"])["regressions"]["new_failures"]
        assert (new["nodeid"], new["before"]) == ("test_a.py::test_a", "passed")
        assert "<failure" in job.artifacts["junit.xml"]
        assert "New failures (1)" in job.summary
        assert "&lt;img src=x&gt;" in job.summary
        error, held = (each for each in job.commands if "group" not in each.name)
        assert (error.properties["file"], error.properties["line"]) == ("package/test_a.py", "3")
        assert "<img src=x>" in error.message
        assert "accept-regressions" in held.message
