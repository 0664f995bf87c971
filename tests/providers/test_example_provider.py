"""The package in examples/provider, installed, and run through the public contract suite."""

import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider")
pytestmark = pytest.mark.machines

# Each breaks one obligation, and the case that is named must notice.
MISTAKES = {
    "launch": ('"name": launch.label', '"name": launch.label.replace("%", "")'),
    "lost_create": (", once=self.renting_stopped", ""),
    "paged_list": ("after = found[-1].id", "break"),
    "repeated_destroy": ('{each}", 404)', '{each}")'),
}


def install(project, package):
    """Returns the folder that it is installed in. Its module is gone from the project."""
    shutil.copytree(package, project.path, dirs_exist_ok=True)
    site = project.base / "site"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile")
    result = project.spawn(
        sys.executable, "-m", "pip", "install", *offline, "-t", site, "."
    ).finish()
    assert result.code == 0, result
    (project.path / "remotegpu_acme.py").unlink()
    shutil.rmtree(project.path / "remotegpu_acme.egg-info")
    return site


def test_the_first_releases_example_passes_the_contract_unchanged(project):
    installed = install(project, EXAMPLES.parent / "tests/data/v1/provider")
    result = project.spawn(*PYTEST, env={"PYTHONPATH": str(installed)}).finish()
    assert (result.code, " 7 passed in " in result.output) == (0, True), result


def test_it_passes_the_contract_and_with_mistakes_does_not(project):
    installed = install(project, EXAMPLES / "provider")
    result = project.spawn(*PYTEST, env={"PYTHONPATH": str(installed)}).finish()
    assert (result.code, " 7 passed in " in result.output) == (0, True), result

    module = installed / "remotegpu_acme.py"
    source = module.read_text()
    broken = []
    for case, (right, wrong) in MISTAKES.items():
        assert source.count(right) == 1
        (installed / f"wrong_{case}.py").write_text(
            source.replace(right, wrong).replace('name = "acme"', f'name = "{case}"')
        )
        with next(installed.glob("*.dist-info/entry_points.txt")).open("a") as file:
            file.write(f"{case} = wrong_{case}\n")
        broken.append(
            f"class Test_{case}(test_acme.TestAcme): provider_name, patience = {case!r}, 1"
        )
    project.write({"tests/test_wrong.py": "\n".join(["import test_acme", *broken])})
    cases = [f"tests/test_wrong.py::Test_{case}::test_{case}" for case in MISTAKES]
    result = project.spawn(*PYTEST, *cases, env={"PYTHONPATH": str(installed)}).finish()
    assert (result.code, " 4 failed in " in result.output) == (1, True), result
    for words in ("not listed with its label", "DID NOT RAISE", "failed: HTTP 404"):
        assert words in result.output


def test_it_is_no_part_of_the_other_example(project):
    result = project.spawn(*PYTEST, "--collect-only", "-q", EXAMPLES).finish()
    assert ("test_softmax" in result.output, "acme" in result.output) == (True, False), result
