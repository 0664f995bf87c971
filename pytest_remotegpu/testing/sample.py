"""A small project, and pytest processes run in it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from junitparser import JUnitXml

EVERY_OUTCOME = {
    "test_outcomes.py": """\
import pytest
@pytest.fixture
def broken(): raise RuntimeError("no such device")
def test_passes(): print("\\N{GREEK SMALL LETTER PI}" * 2000)
def test_fails(): assert 2 + 2 == 5
def test_errs(broken): pass
def test_skips(): pytest.skip("not today")
@pytest.mark.xfail(reason="known")
def test_xfails(): assert False
""",
    "test_parameters.py": """\
import pytest
@pytest.mark.parametrize("text", ["a b", "$(id)", "<&>", "'"])
def test_text(text): assert text != "<&>"
""",
}
_WAITING = """\
import os, time
def test_first(): pass
def test_second():
    until = time.monotonic() + {seconds!r}
    while time.monotonic() < until and not os.path.exists({gate!r}): time.sleep(0.1)
"""


def waiting_suite(gate: Path, seconds: float) -> dict[str, str]:
    """One test passes. The next waits for `seconds`, or until the file `gate` exists."""
    return {"test_waiting.py": _WAITING.format(gate=str(gate), seconds=seconds)}


class Sample:
    """It is committed and pushed to a folder beside it, so that any link can test it."""

    def __init__(self, base: Path, files: Mapping[str, str]) -> None:
        self._path, self._log, self._junit = base / "sample", base / "output", base / "junit.xml"
        self._path.mkdir(parents=True)
        for name, text in {**files, "pytest.ini": "", ".gitignore": "__pycache__/\n"}.items():
            (self._path / name).write_text(text)
        self._environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GIT_"))},
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
        }
        origin = base / "origin.git"
        self._git("init", "-q", "--bare", "-b", "main", str(origin))
        self._git("init", "-q", "-b", "main")
        self._git("add", "-A")
        self._git("-c", "user.name=Test", "-c", "user.email=t@example.invalid", "commit", "-qmTest")
        self._git("remote", "add", "origin", origin.as_uri())
        self._git("push", "-qu", "origin", "main")

    def _git(self, *arguments: str) -> None:
        subprocess.run(["git", *arguments], cwd=self._path, env=self._environment, check=True)

    @contextlib.contextmanager
    def pytest(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        self._junit.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", "-p", "pytest_remotegpu.plugin", "-v"]
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                [*command, f"--junitxml={self._junit}", *arguments],
                cwd=self._path,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        with process:
            try:
                yield process
            finally:
                process.terminate()  # SIGTERM lets it destroy its machines, if a check has failed.

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def results(self) -> list[str]:
        """What the last run's JUnit file says of each test."""
        return sorted(
            f"{case.classname}::{case.name} {[(type(r).__name__, r.message) for r in case.result]}"
            for suite in (JUnitXml.fromfile(str(self._junit)) if self._junit.exists() else ())
            for case in suite
        )
