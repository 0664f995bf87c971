"""What actionlint does not check in action.yml, the workflows and the image."""

import re

import pytest
import yaml

from pytest_remotegpu.providers.images import cuda_versions
from tests.simulators.github.runner import ACTION, ROOT

WORKFLOWS = [*ROOT.glob(".github/workflows/*.yml"), *ROOT.glob("examples/workflows/*.yml")]


def steps_of(path):
    jobs = yaml.safe_load(path.read_text()).get("jobs", {})
    return [step for job in jobs.values() for step in job["steps"]]


@pytest.mark.parametrize("path", [ROOT / "action.yml", *sorted(WORKFLOWS)], ids=lambda p: p.name)
def test_steps(path):
    for step in ACTION["runs"]["steps"] if path.name == "action.yml" else steps_of(path):
        assert "${{" not in step.get("run", "")
        if step.get("uses") in ("./", "OWNER/pytest-remotegpu@COMMIT"):
            assert step["with"].keys() <= ACTION["inputs"].keys()
        elif "uses" in step:
            assert re.fullmatch(r"actions/[\w/-]+@[0-9a-f]{40}", step["uses"])


def test_every_input_reaches_a_step_and_is_documented():
    manual = (ROOT / "docs/github-actions.md").read_text()
    passed = {pair for step in ACTION["runs"]["steps"] for pair in step.get("env", {}).items()}
    for name in ACTION["inputs"]:
        assert (f"INPUT_{name.upper().replace('-', '_')}", f"${{{{ inputs.{name} }}}}") in passed
    assert [
        name for name in ACTION["inputs"] | ACTION["outputs"] if f"`{name}`" not in manual
    ] == []


def test_the_published_tag_names_the_cuda_of_the_base():
    base = re.search("ARG BASE=(.*)", (ROOT / "Dockerfile.ci").read_text())[1]
    tag = re.search("TAG: (.*)", (ROOT / ".github/workflows/image.yml").read_text())[1]
    assert cuda_versions(tag) == [max(cuda_versions(base))]
