"""Coverage and artifacts come back from the machines."""

import json

import pytest

from tests.harness import ALSO_ON_LOGS, slow_case
from tests.simulators.vast import Image

BRANCHY = {
    "pytest.ini": "[pytest]\npythonpath = src",
    "src/library/__init__.py": "import os\nassert {'REMOTE_GPU_SHARD', 'PLAIN'} & {*os.environ}",
    "src/library/core/__init__.py": """
        def sign(x):
            if x < 0:
                return -1
            return 1

        def unused():
            return 0
    """,
    "src/library/core/never_imported.py": "x = 1",
    "src/library/core/only_imported.py": "y = 1",
    "test_a.py": "from library.core import sign\ndef test_a(): assert sign(-1) == -1",
    "test_b.py": "from library.core import sign\ndef test_b(): assert sign(1) == 1",
    "test_empty.py": "import library.core.only_imported",
}


@pytest.fixture
def image(images):
    return Image(images, packages=("pytest", "pip", "pytest-cov"))


@ALSO_ON_LOGS
@pytest.mark.parametrize(
    "args",
    [
        "--cov=src --cov-branch --cov-fail-under=95",
        slow_case("--cov=library.core"),
        slow_case("--cov"),
    ],
)
def test_coverage_equals_plain_pytests(project, remote, args):
    project.autoload_plugins()
    project.write(BRANCHY)
    figures = project.base / "coverage.json"
    args = [*args.split(), "--cov-report=term-missing", f"--cov-report=json:{figures}"]
    plain = project.pytest(*args, env={"PLAIN": "1"})
    expected = json.loads(figures.read_text())["files"]
    (project.path / ".coverage").unlink()
    result = remote("--remote-gpu-shards=2", *args)
    assert json.loads(figures.read_text())["files"] == expected, result
    assert (result.code, result.summary) == (plain.code, plain.summary)


def test_no_figure_for_an_incomplete_run(project):
    project.autoload_plugins()
    project.write(BRANCHY)
    result = project.local("--cov=src", "--remote-gpu-check=false", "--remote-gpu-retries=0")
    assert (result.code, "TOTAL" in result.output) == (3, False), result


def test_a_crash_marks_the_figure_as_too_low(project):
    project.autoload_plugins()
    project.write(BRANCHY, test_c="import os\ndef test_c(): os._exit(1)")
    assert "Coverage is too low" in project.local("--cov=src").output


@pytest.mark.parametrize("args", [[], ["-x"]])
def test_artifacts_come_back_after_a_failure(project, remote, args):
    project.write(
        test_a="""
        import os, random
        def test_a():
            os.makedirs("out/deep")
            open("out/deep/trace.bin", "wb").write(random.Random(0).randbytes(600_000))
            open("empty.log", "w").close()
            assert 0
        """
    )
    result = remote("--remote-gpu-artifacts=out", "--remote-gpu-artifacts=*.log", *args)
    folder = project.path / "remote-gpu-artifacts"
    sizes = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*.*")}
    assert (result.code, sizes) == (1, {"m0/out/deep/trace.bin": 600_000, "m0/empty.log": 0}), (
        result
    )
