"""Runs the controller on a Windows Python under Wine, against the RunPod simulator.

    .venv/bin/python -m scripts.check_windows PATH/TO/python.exe

That Python needs this package's dependencies. docs/testing.md says how to make one.
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.harness import Project
from tests.simulators.image import Image
from tests.simulators.runpod import RunpodSimulator

ROOT = Path(__file__).resolve().parents[1]
SUITE = {
    "pyproject.toml": "[tool.remotegpu]\nprovider = 'runpod'\nartifacts = ['out/*']",
    "tests/données/value.txt": "é",
    "tests/deep/test_it.py": """
        import pathlib, pytest
        def test_reads(): assert pathlib.Path("tests/données/value.txt").read_text("utf-8") == "é"
        def test_writes(): pathlib.Path("out").mkdir(); pathlib.Path("out/a").write_text("a")
        def test_fails(): assert "→" == "←"
        def test_skips(): pytest.skip("not today")
        @pytest.mark.parametrize("text", ["a\\\\b"])
        def test_backslash(text): pass
        """,
}


def main(python):
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        project.write(SUITE)
        project.environment.update(
            PYTHONPATH=f"Z:{ROOT}",
            WINEDEBUG="-all",
            WINEPREFIX=os.environ.get("WINEPREFIX", str(Path.home() / ".wine")),
        )

        def run(*args):
            # Under Wine, Python can write to a pipe but not to a file that it inherits.
            piped = ("bash", "-c", 'set -o pipefail; : | wine "$@" 2>&1 | cat', "-")
            result = project.spawn(*piped, python, "-m", *args).finish()
            print(f"$ python -m {' '.join(args)}\n{result.output}")
            return result

        pytest = ("pytest", *project.load, "--remote-gpu")
        with RunpodSimulator(project.base / "runpod", Image(project.base / "images")) as simulator:
            project.environment.update(simulator.env())
            assert run(*pytest, "--remote-gpu-dry-run").code == 0
            result = run(*pytest, r"tests\deep", "-rs", "--junitxml=junit.xml")
            assert (result.code, result.totals) == (1, {"passed": 3, "failed": 1, "skipped": 1})
            assert [path.name for path in project.path.glob("remote-gpu-artifacts/*/out/*")] == [
                "a"
            ]
            result = run(*pytest, r"tests\deep\test_it.py::test_backslash[a\\b]")
            assert (result.code, result.totals) == (0, {"passed": 1})
            assert run(*pytest, "--lf").totals == {"failed": 1}
            for command in ("ps", "runs", "report"):
                assert run("pytest_remotegpu.cli", command).code == 0
            assert "WSL" in run(*pytest, "--remote-gpu-provider=local").output
            assert not simulator.billing()
    print("All passed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
