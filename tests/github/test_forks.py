"""A fork's pull request through the real steps of action.yml, against the Vast simulator."""

import re
import subprocess

import pytest
import yaml

from tests.github.forks import WAYS, Fork
from tests.simulators.github.api import PULL_REQUEST
from tests.simulators.github.runner import ROOT, merge_group, on_branch
from tests.simulators.image import Image

WORKFLOW = yaml.safe_load((ROOT / "examples/workflows/fork.yml").read_text())


@pytest.fixture
def fork(repository, sim):
    return Fork(repository, sim)


def in_the_queue(fork, sha, **inputs):
    """The job of a workflow that names neither `trusted` nor `config`."""
    repository, event = fork.repository, merge_group()
    repository.server.queue.append(event[1])
    repository.check_out(sha)
    limits = {"api-key": fork.sim.api_key, "budget": "1", "timeout": "30m"}
    inputs = {**limits, "args": "tests", "junit": "linked.xml", **inputs}
    return repository.job(inputs, event, {**fork.job_env, "GITHUB_SHA": sha}).run()


def approve(fork, commit):
    """Run the shipped workflow. Returns the action's job, or None if an earlier step failed."""
    context = {
        "inputs.commit": commit,
        "inputs.pull-request": str(PULL_REQUEST),
        "secrets.VAST_API_KEY": fork.sim.api_key,
    }

    def expand(table):
        return {
            name: re.sub(r"\$\{\{ (.*?) \}\}", lambda found: context[found[1]], str(value))
            for name, value in table.items()
        }

    guard, checkout, action = WORKFLOW["jobs"]["gpu"]["steps"]
    env = {**fork.project.environment, **expand(guard["env"])}
    if subprocess.call(["bash", "-e", "-c", guard["run"]], env=env):
        return None
    fork.repository.check_out(expand(checkout["with"])["ref"])
    event = on_branch("workflow_dispatch")
    return fork.repository.job(expand(action["with"]), event, fork.job_env).run()


def test_a_fork_in_the_merge_queue_passes_on_its_merits(fork, sim):
    ways = WAYS.keys() - {"argument_file", "own_hosts"}
    job = in_the_queue(fork, fork.open(sorted(ways)))
    assert (job.outputs["status"], job.outputs["passed"]) == ("passed", "2"), job
    assert fork.touched(job) == []
    assert (fork.repository.caches, sim.billing()) == ([], [])


def test_an_approved_commit_fails_on_its_merits_and_the_pull_request_shows_it(fork, sim, api):
    sha = fork.open(["own_hosts", "pythonpath", "higher_limits", "variables"], passes=False)
    assert approve(fork, f"refs/pull/{PULL_REQUEST}/head") is None
    job = approve(fork, sha)
    assert [job.outputs[name] for name in ("status", "passed", "failed")] == ["failed", *"11"], job
    assert fork.touched(job) == []
    assert [(each["sha"], each["state"]) for each in api.statuses] == [
        (sha, "pending"),
        (sha, "failure"),
    ]
    (comment,) = api.bodies
    assert "tests/test_b.py::test_b" in comment
    assert sha[:7] in comment
    assert not sim.billing()


def test_a_fork_cannot_show_a_file_of_the_runner(fork):
    job = in_the_queue(fork, fork.open(["argument_file"]))
    assert job.failed
    assert fork.touched(job) == [], job


def test_a_requirements_file_cannot_include_a_file_of_the_runner(fork, sim):
    fork.project.write({"requirements.txt": "-r ../runner-file"})
    job = in_the_queue(fork, fork.open([]))
    assert "runner-file, which is not one of its files" in job.messages("error")[0], job
    assert not sim.calls("create")


@pytest.mark.slow
@pytest.mark.parametrize("name", WAYS)
def test_each_way_alone(fork, name):
    job = in_the_queue(fork, fork.open([name]))
    assert fork.touched(job) == [], job
    assert job.failed == (name == "argument_file"), job


@pytest.mark.slow
def test_the_logs_link_tests_the_approved_commit(fork, api):
    api.is_private = False
    fork.job_env.update(REMOTE_GPU_LINK="logs", REMOTE_GPU_REF="main")
    job = approve(fork, fork.open(["link_in_the_cache"], passes=False))
    assert [job.outputs[name] for name in ("status", "passed", "failed")] == ["failed", *"11"], job


@pytest.mark.slow
def test_coverage_is_configured_by_the_base_branch(fork, sim, images):
    fork.project.write({".coveragerc": "[xml]\noutput = from-base.xml"})
    fork.repository.push("refs/heads/main")
    fork.project.write({".coveragerc": "[xml]\noutput = ../markers/xml"})
    fork.project.autoload_plugins()
    sim.image = Image(images, ("pytest", "pip", "setuptools", "pytest-cov"))
    job = in_the_queue(fork, fork.open([]), args="tests --cov=tests --cov-report=xml")
    assert (job.failed, fork.touched(job)) == (False, []), job
    assert "test_b.py" in (fork.project.path / "from-base.xml").read_text()
