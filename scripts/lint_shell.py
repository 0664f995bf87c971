"""Runs shellcheck on every shell script, also on those inside other files.

actionlint does the same for workflows.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from pytest_remotegpu.providers import Launch
from pytest_remotegpu.providers.boot import python_script
from pytest_remotegpu.providers.runpod.script import END_POD, preamble
from pytest_remotegpu.providers.vast.onstart import onstart_script, self_destroy_command

ROOT = Path(__file__).resolve().parents[1]


def embedded():
    """Yields the name and text of each script."""
    yield "onstart", onstart_script(Launch("label", 0, 0), "https://example.invalid", 180)
    yield "onstart-decoded", "#!/bin/sh\n" + python_script("", "pass", self_destroy_command("api"))
    yield "boot", "#!/bin/sh\n" + python_script("", "pass")
    pod = preamble("https://example.invalid") + python_script("", "pass", END_POD)
    yield "runpod", "#!/bin/sh\n" + pod
    for step in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]:
        if "run" in step:
            yield f"action-{step['id']}", f"#!/bin/bash -e\n{step['run']}"
    commands = re.findall(r"^RUN ((?:.*\\\n)*.*)", (ROOT / "Dockerfile.ci").read_text(), re.M)
    yield "Dockerfile.ci", "\n".join(["#!/bin/sh", *commands])
    (job,) = yaml.safe_load((ROOT / "examples/workflows/gitlab-ci.yml").read_text()).values()
    yield "gitlab-ci", "\n".join(["#!/bin/sh", *job["script"], *job["after_script"]])


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, text in embedded():
            Path(folder, name).write_text(text + "\n")
        scripts = [ROOT / ".ci/run", *ROOT.glob("scripts/*.sh"), *Path(folder).iterdir()]
        return subprocess.call(["shellcheck", *scripts])


if __name__ == "__main__":
    sys.exit(main())
