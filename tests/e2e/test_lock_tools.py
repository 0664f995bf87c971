"""Poetry, PDM, Pipenv, pixi and conda, really fetched and run on a simulated machine.

These tests download from the package index and from conda-forge.
"""

import json
import os
import sys
import textwrap

import pytest

from pytest_remotegpu.project.tools import tools_command
from tests.harness import BOTH_LINKS, SSH
from tests.simulators.image import NETWORK_VARIABLES
from tests.simulators.vast import Image

pytestmark = pytest.mark.slow

PYPROJECT = """
    [project]
    name = "library"
    version = "1"
    requires-python = ">=3.10"
    dependencies = ["six{}"]
    [dependency-groups]
    test = ["iniconfig"]
    [build-system]
    requires = ["hatchling"]
    build-backend = "hatchling.build"
"""
PIPFILE = '[packages]\nsix = "{}"'
TEST = """
    import library, six
    def test_a(): assert six.__version__ == "1.15.0"
"""


@pytest.fixture
def image(images):
    return Image(images, offline=False)


@pytest.fixture
def run_here(project):
    """Runs a command in the project, with the tools fetched as they are on a machine."""
    variables = {k: v for k, v in os.environ.items() if NETWORK_VARIABLES.fullmatch(k)}
    variables["PATH"] = f"{project.environment['PATH']}:{project.base}/tools/bin"
    variables["UV_PYTHON"] = sys.executable

    def run(command):
        for cwd, script in (("..", tools_command(command, False)), (".", command)):
            result = project.spawn("bash", "-c", script, cwd=cwd, env=variables).finish()
            assert result.code == 0, result

    return run


def assert_green(result, command):
    assert (result.code, result.totals, command in result.output) == (0, {"passed": 1}, True), (
        result
    )


@pytest.mark.parametrize(
    ("lock", "lock_again", "install"),
    [
        ("poetry lock", "poetry lock", "poetry install --with=test"),
        ("pdm lock", "pdm lock --update-reuse", "pdm install --group=test"),
        ("pipenv lock", "true", "pipenv sync --dev"),
        ("uv export -qo pylock.toml && rm uv.lock", "true", "-r pylock.toml"),
    ],
)
def test_the_locked_version_is_tested(project, sim, run_here, lock, lock_again, install):
    project.write({"src/library/__init__.py": "", ".gitignore": ".pdm-python"}, test_a=TEST)
    project.write({"Pipfile": PIPFILE.format("==1.15.0")} if "pipenv" in lock else {})
    for specifier, command in (("==1.15.0", lock), ("", lock_again)):
        project.write({"pyproject.toml": PYPROJECT.format(specifier)})
        run_here(command)
    assert_green(project.pytest(*SSH), install)


def test_a_stale_pipfile_lock_is_not_tested(project, sim, run_here):
    project.write({"Pipfile": PIPFILE.format("==1.15.0")}, test_a="def test_a(): pass")
    run_here("pipenv lock")
    project.write({"Pipfile": PIPFILE.format("==1.16.0")})
    result = project.pytest(*SSH)
    assert (result.code, "out-of-date" in result.output) == (3, True), result


IN_CONDA = """
    import library, os, six, sys
    def test_a():
        assert six.__version__ == "1.16.0"
        assert (os.environ["CONDA_PREFIX"], os.environ["MINE"]) == (sys.prefix, "set")
"""
# The image demands a virtual environment of pip, which does not know conda's as one.
PIP_IN_CONDA = "--remote-gpu-env=PIP_REQUIRE_VIRTUALENV=0"
SETUP = "import setuptools\nsetuptools.setup(name='library', package_dir={'': 'src'})"


def test_a_pixi_workspace(project, sim, run_here):
    manifest = """
        [workspace]
        channels = ["conda-forge"]
        platforms = ["linux-64"]
        [dependencies]
        python = "3.12.*"
        six = "1.16.*"
        [feature.test]
        dependencies.pytest = "*"
        activation.env.MINE = "set"
        [environments]
        test = ["test"]
    """
    project.write({"pixi.toml": manifest, "src/library.py": ""}, test_a=IN_CONDA, setup=SETUP)
    run_here("pixi lock")
    assert_green(project.pytest(*SSH), "pixi install --environment=test")


@BOTH_LINKS
def test_an_environment_yml(project, sim, link):
    environment = """
        name: mine
        channels: [conda-forge]
        dependencies:
          - python=3.12
          - pip
          - pip:
              - six==1.16.0
        variables:
          MINE: set
    """
    project.write(
        {"environment.yml": environment, "src/library.py": ""}, test_a=IN_CONDA, setup=SETUP
    )
    project.push()
    result = project.pytest(*link, PIP_IN_CONDA)
    assert_green(result, "micromamba create")


def test_a_conda_lock_with_its_test_dependencies(project, sim, run_here):
    solve = "micromamba create -p ../unused -c conda-forge --dry-run --json python=3.12 six=1.16"
    run_here(f"{solve} > ../solved")
    lock = textwrap.dedent("""
        version: 1
        metadata:
          content_hash: {linux-64: none}
          platforms: [linux-64]
          channels: [{url: conda-forge, used_env_vars: []}]
          sources: [environment.yml]
        package:
    """).rstrip(" ")
    for each in json.loads((project.base / "solved").read_text())["actions"]["LINK"]:
        # conda-lock lists a package once for each category that needs it.
        for category in {"six": ["dev"], "python": ["main", "dev"]}.get(each["name"], ["main"]):
            lock += (
                f"- name: {each['name']}\n  version: '{each['version']}'\n  manager: conda\n"
                f"  platform: linux-64\n  dependencies: {{}}\n  url: {each['url']}\n"
                f"  hash: {{md5: '{each['md5']}', sha256: '{each['sha256']}'}}\n"
                f"  category: {category}\n  optional: {str(category != 'main').lower()}\n"
            )
    project.write({"conda-lock.yml": lock, "src/library.py": ""}, test_a=IN_CONDA, setup=SETUP)
    result = project.pytest(*SSH, PIP_IN_CONDA, "--remote-gpu-env=MINE=set")
    assert_green(result, "-f conda-lock.yml --category main dev")
