"""Runs a command in the project's own virtual environment, which it makes on first use.

python3 scripts/dev.py example    run examples/ through the local provider
python3 scripts/dev.py test       run the tests; further arguments go to pytest
python3 scripts/dev.py lint       run ruff and mypy
python3 scripts/dev.py benchmark  measure it beside its peers; further arguments choose which

DEV_REQUIREMENT adds a requirement to the install, such as 'pytest==8.0.*'.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The tests mostly wait for simulated machines, so more of them than cores run at once.
TEST_WORKERS = min(16, 3 * (os.cpu_count() or 1) + 2)
COMMANDS = {
    "example": ["pytest examples --remote-gpu --remote-gpu-provider=local --remote-gpu-shards=2"],
    "test": [f"pytest -n {TEST_WORKERS} --dist worksteal"],
    "lint": ["ruff check .", "ruff format --check .", "mypy --strict"],
    "benchmark": ["python -m benchmarks"],
}
EXTRAS = {"test": "[dev]", "lint": "[dev]", "benchmark": "[benchmarks]"}
# By marker: the programs that its tests need.
TOOLS = {
    "machines": ("cc", "ssh", "sshd"),
    "slurm": ("sbatch", "slurmctld", "slurmd", "munged"),
    "oldest": (str(ROOT / ".venv-oldest/bin/python"),),
}


def install(environment, target):
    added = os.environ.get("DEV_REQUIREMENT", "").split()
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest() + " ".join(added)
    stamp = environment / f"installed {target}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    python = environment / "bin/python"
    if not (environment / "bin/pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)
    print(f"Installing {target} into {environment}", flush=True)
    done = subprocess.run(
        [python, "-m", "pip", "install", "-e", target, *added],
        cwd=ROOT,
        # Otherwise pip 23.0 may keep no list of a package's files, which simulated images need.
        env={**os.environ, "PIP_USE_PEP517": "1"},
        capture_output=True,
    )
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode(errors="replace"))
    stamp.write_text(wanted)


def without_missing_tools():
    """Arguments that leave out the tests whose tools are missing. In CI, that is an error."""
    path = os.environ.get("PATH", "") + ":/usr/sbin"
    left_out = []
    for marker, tools in TOOLS.items():
        missing = [tool for tool in tools if not shutil.which(tool, path=path)]
        if sys.platform != "linux":
            missing.append("Linux")
        if missing and os.environ.get("CI"):
            sys.exit(f"The tests need {', '.join(missing)}.")
        if missing:
            print(f"Leaving out the tests marked `{marker}`, which need {', '.join(missing)}.")
            left_out.append(f"not {marker}")
    return ["-m", " and ".join(left_out)] if left_out else []


def main(name="", *args):
    if name not in COMMANDS or sys.version_info < (3, 10):
        sys.exit(f"{__doc__}\nIt needs Python 3.10 or newer.")
    # The tests' many plugins would slow every process that a benchmark starts.
    environment = ROOT / (".venv-benchmarks" if name == "benchmark" else ".venv")
    install(environment, "." + EXTRAS.get(name, ""))
    extra = without_missing_tools() if name == "test" else []
    for command in COMMANDS[name]:
        program, *arguments = command.split()
        code = subprocess.call([environment / "bin" / program, *arguments, *extra, *args], cwd=ROOT)
        if code:
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
