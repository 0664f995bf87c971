"""Installs real GPU libraries on simulated Vast machines, and compares each with plain pytest.

    .venv/bin/python -m scripts.compare_libraries [LIBRARY]...

Each library runs on two shards with the detected install, and with no setting but those that stand
in for the GPU. If that run fails and names a setting, a second run gets it. Meanwhile plain pytest
runs on one more machine, after the same install command.
"""

import argparse
import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_remotegpu.project.install import PIP, UV_PIP
from scripts.compare_suites import finish, machines_with_results, outcomes, uv
from scripts.libraries import LIBRARIES
from scripts.suites import download_release
from tests.harness import SCRIPTS, SSH, Project, wait_until
from tests.simulators.vast import Image, VastSimulator

HEADER = "| Library | Install | Settings needed | Tests that match | Passed | Machines with tests |"
# A line that a run tells the user to add, such as: env = ["NAME"]
REMEDY = re.compile(r"\b(env|with|extras|include) = (\[.*?\"\])")
INSTALL = re.compile(r"install \(detected\): (.*)\n")


class TorchImage(Image):
    """Has uv, pip, NumPy and torch really installed, so that installers see them."""

    def __init__(self, folder, torch):
        super().__init__(folder, packages=(), offline=False)
        self._torch = torch

    def container(self, *args, **options):
        made = super().container(*args, **options)
        packages = ("uv", "pip", "setuptools", "wheel", "numpy", *shlex.split(self._torch))
        uv("pip", "install", "-p", made.python, *packages)
        cache = subprocess.check_output([SCRIPTS / "uv", "cache", "dir"], text=True).strip()
        for environment in (made.env, made.login_env):
            # If pip had an index of its own, it would be used in uv's place.
            environment.update(UV_CACHE_DIR=cache, PIP_CONFIG_FILE=os.devnull, PIP_FIND_LINKS="")
        return made


def variables(assignments):
    return dict(assignment.split("=", 1) for assignment in assignments)


def run_remotely(project, image, library, on_install):
    """Returns the last run, and the settings that it needed.

    `on_install` gets each run's install command as soon as that is known.
    """
    command = [
        SCRIPTS / "pytest",
        *shlex.split(library.args),
        *SSH,
        "--remote-gpu-shards=2",
        "--remote-gpu-workers=1",
        "--remote-gpu-check=",  # The default check needs a real GPU.
        *(f"--remote-gpu-env={variable}" for variable in library.stand_ins),
    ]
    with VastSimulator(project.base / "vast", image=image) as simulator:

        def run(settings):
            options = [f"--remote-gpu-{setting}" for setting in settings]
            env = simulator.env() | variables(library.exported)
            started = project.spawn(*command, *options, outputs=True, env=env)
            wait_until(lambda: INSTALL.search(started.output) or started.process.poll() is not None)
            if found := INSTALL.search(started.output):
                on_install(found[1])
            result = finish(started)
            assert not simulator.billing()
            return result

        first = run([])
        named = dict.fromkeys(REMEDY.findall(first.output)) if first.code else {}
        settings = [f"{name}={value}" for name, values in named for value in json.loads(values)]
        return run(settings) if settings else first, settings


def start_plainly(project, image, library, install):
    folder = Path(tempfile.mkdtemp(prefix="plain-", dir=project.base))
    machine = image.container(folder)
    copy = shutil.copytree(project.path, folder / "project", symlinks=True)
    env = {
        **machine.env,
        **variables(library.stand_ins + library.exported),
        "VIRTUAL_ENV": str(machine.python.parents[1]),
    }
    steps = (
        install.replace(PIP, UV_PIP),
        "if [ -d .venv ]; then . .venv/bin/activate; fi",
        "uv pip install --no-config pytest",
        f'pytest {library.args} "$@"',
    )
    return project.spawn("bash", "-c", " && ".join(steps), "bash", cwd=copy, outputs=True, env=env)


def compare(name, project, image, library):
    """Prints a row of the table. True if the runs agree, and tests have passed in them."""
    plain_run = functools.cache(functools.partial(start_plainly, project, image, library))
    remote, settings = run_remotely(project, image, library, plain_run)
    found = outcomes(remote)
    if not found:
        print(f"{name} ran no test: {remote!r}", flush=True)
        return False
    install = remote.report["job"]["install"]
    plain = finish(plain_run(install))
    expected = outcomes(plain)
    passed = remote.totals.get("passed", 0)
    cells = (
        f"{name} {library.version}",
        f"`{install}`",
        ", ".join(settings) or "None",
        f"{(found & expected).total()} of {expected.total()}",
        passed,
        len(machines_with_results(remote)),
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    same = (remote.code, found) == (plain.code, expected) and passed > 0
    if not same:
        print("  only plain:", [*(expected - found)][:8])
        print("  only remote:", [*(found - expected)][:8])
        print(f"remote: {remote!r}\nplain: {plain!r}", flush=True)
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--cpu-torch",
        default="torch==2.13.0 --torch-backend=cpu",
        help="the image's torch, as arguments of `uv pip install`",
    )
    parser.add_argument(
        "--cuda-torch", default="torch==2.14.1", help="the same, where a CPU build cannot serve"
    )
    parser.add_argument("--tests", metavar="ARGS", help="pytest's arguments, for another part")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work there, and leave it")
    parser.add_argument("names", nargs="*", metavar="LIBRARY", help=", ".join(LIBRARIES))
    options = parser.parse_args()
    if unknown := set(options.names) - set(LIBRARIES):
        parser.error(
            f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(LIBRARIES)}"
        )
    print(HEADER, "|---" * 6 + "|", sep="\n", flush=True)
    verdicts = []
    for name in options.names or LIBRARIES:
        library = LIBRARIES[name]._replace(args=options.tests or LIBRARIES[name].args)
        torch = options.cuda_torch if library.needs_cuda_torch else options.cpu_torch
        with tempfile.TemporaryDirectory() as folder:
            base = (options.keep or Path(folder)).resolve() / name
            base.mkdir(parents=True)
            with contextlib.closing(Project(base)) as project:
                project.autoload_plugins()
                download_release(name, library.version, project)
                verdicts.append(compare(name, project, TorchImage(base / "images", torch), library))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
