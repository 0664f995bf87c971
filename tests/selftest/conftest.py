import json
import sys

import pytest

from tests.harness import SCRIPTS
from tests.simulators.toolkit import ToolkitImage


@pytest.fixture
def image(images):
    return ToolkitImage(images)


class Report:
    def __init__(self, outcome, path):
        self.code, self.output = outcome.code, outcome.output
        assert path.exists(), outcome
        self.text = path.read_text()
        self.data = json.loads(self.text)
        self.evidence = {check["name"]: check["evidence"] for check in self.data["checks"]}

    def named(self, result):
        return {check["name"] for check in self.data["checks"] if check["result"] == result}

    def assert_failed(self, **words):
        """Just these checks have failed, each with these words. `__` in a name stands for `:`."""
        expected = {name.replace("__", ":").replace("_", "-"): text for name, text in words.items()}
        assert self.named("fail") == expected.keys(), self
        assert [name for name in expected if expected[name] not in self.evidence[name]] == [], self

    def __repr__(self):
        return f"exit code {self.code}\n{self.output}"


@pytest.fixture
def selftest(project):
    """Runs the command. With `start`, it returns the process, whose `report()` waits for it."""

    def start(*options):
        # Vast has an image for each Python, and the simulated machines have this one.
        python = "--python={}.{}".format(*sys.version_info)
        is_vast = project.environment.get("REMOTE_GPU_PROVIDER", "vast") == "vast"
        started = project.spawn(SCRIPTS / "remotegpu", "selftest", *[python] * is_vast, *options)
        started.report = lambda: Report(started.finish(), project.path / "remotegpu-selftest.json")
        return started

    def run(*options):
        return start(*options).report()

    run.start = start
    return run
