"""The commands of this repository's nightly workflow, run against the simulator."""

import json

import yaml

from pytest_remotegpu.registry import provider_class
from tests.harness import SCRIPTS
from tests.test_docs import TOP

JOB = yaml.safe_load((TOP / ".github/workflows/nightly.yml").read_text())["jobs"]["selftest"]


def test_each_provider_gets_its_own_key():
    for entry in JOB["strategy"]["matrix"]["include"]:
        assert entry["key"] in provider_class(entry["provider"], ()).key_variables


def test_its_steps_pass_on_the_key_and_leave_the_report_for_the_artifact(project, sim):
    # So that it ends as soon as it has seen the prices.
    project.environment["REMOTE_GPU_BUDGET"] = "0.01"
    (project.path / ".venv").symlink_to(SCRIPTS.parent)
    key = project.environment.pop("VAST_API_KEY")
    variables = {"KEY_NAME": "VAST_API_KEY", "KEY": key, "REMOTE_GPU_LABEL": "selftest 1"}
    *_, selftest, reap, upload = JOB["steps"]
    codes = [
        project.spawn("bash", "-ec", step["run"], env=variables).finish().code
        for step in (selftest, reap)
    ]
    checks = json.loads((project.path / upload["with"]["path"]).read_text())["checks"]
    results = {check["name"]: check["result"] for check in checks}
    assert (codes, results["access"], results["offers"]) == ([4, 0], "pass", "pass")
