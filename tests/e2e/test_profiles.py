"""A matrix over versions."""

import json

import pytest

from pytest_remotegpu.results.reading import read_results
from tests.harness import LOGS, SSH

CONFIG = """
    [tool.remotegpu]
    matrix-profiles = ["old", "new"]
    [tool.remotegpu.profiles.old]
    env = ["VERSION=1"]
    install = "echo 1 > installed"
    image = "example/old:1"
    type = "RTX 3090"
    [tool.remotegpu.profiles.new]
    env = ["VERSION=2"]
    install = "echo 2 > installed"
    matrix = ["RTX 4090", "A100"]
"""
TESTS = """
    import os
    def test_install(): assert open("installed").read().strip() == os.environ["VERSION"]
    def test_new(): assert os.environ["VERSION"] == "2"
"""


@pytest.mark.parametrize("link", [SSH, pytest.param(LOGS, marks=pytest.mark.slow)])
def test_each_profile_has_its_own_machines_and_name(project, sim, link):
    project.write({"pyproject.toml": CONFIG}, test_it=TESTS)
    project.push()
    result = project.pytest(*link)
    report = result.report
    found = {(t["profile"], t["gpu"], t["nodeid"][12:]): t["outcome"] for t in report["tests"]}
    assert found.pop(("old", "RTX 3090", "test_new")) == "failed", result
    assert list(found.values()) == ["passed"] * 5
    images = {each.offer["gpu_name"]: each.request["image"] for each in sim.instances}
    assert images["RTX 3090"] == "example/old:1" != images["RTX 4090"]
    assert (result.code, report["version"], sim.billing()) == (1, 2, [])
    assert "FAILED test_it.py::test_new [old]" in result.output
    assert "differs between profiles and GPUs (1)" in result.output
    assert "test_new [new, A100]" in {case[1] for case in result.cases}
    from_junit = read_results(result.folder / "junit.xml")["tests"]
    assert {(t["nodeid"], t["profile"]) for t in from_junit if t["outcome"] == "failed"} == {
        ("test_it::test_new", "old")
    }

    again = project.remotegpu("rerun", result.folder / "report.json", "--failed")
    assert [(t["profile"], t["outcome"]) for t in again.report["tests"]] == [("old", "failed")]
    assert sim.instances[-1].request["image"] == "example/old:1"


@pytest.mark.slow
def test_a_profile_that_cannot_be_installed_leaves_the_others(project, sim):
    project.write({"pyproject.toml": CONFIG.replace("echo 1", "false")}, test_it=TESTS)
    result = project.pytest(*SSH, "--remote-gpu-matrix=RTX 4090")
    assert (result.code, result.totals) == (3, {"passed": 2, "error": 1}), result
    assert "1 file did not run under old on RTX 4090: `install` failed" in result.output


def test_a_baseline_excuses_a_failure_only_under_its_own_profile(project):
    config = "[tool.remotegpu]\nprofiles.a.env = 'NAME=a'\nprofiles.b.env = 'NAME=b'"
    project.write({"pyproject.toml": config}, test_it="def test(): assert 0")
    nodeid = "test_it.py::test"
    tests = [
        {"nodeid": nodeid, "profile": name, "outcome": outcome}
        for name, outcome in (("a", "failed"), ("b", "passed"))
    ]
    (project.base / "before.json").write_text(json.dumps({"version": 2, "tests": tests}))
    result = project.local(
        "--remote-gpu-matrix-profiles=a,b", "--remote-gpu-baseline=../before.json"
    )
    known = {each["profile"]: each.get("known") for each in result.report["tests"]}
    assert (result.code, known) == (1, {"a": True, "b": None}), result
