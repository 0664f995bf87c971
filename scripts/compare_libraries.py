"""Installs real GPU libraries on simulated Vast machines, and compares each with plain pytest.

    .venv/bin/python -m scripts.compare_libraries [LIBRARY]...
    .venv/bin/python -m scripts.compare_libraries --checkout FOLDER --tests ARGS

Each library runs on two shards with the detected install, and with no setting but those that stand
in for the GPU. If that run fails and names a setting, a second run gets it. Meanwhile plain pytest
runs on one more machine, after the same install command.
"""

import argparse
import contextlib
import functools
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_remotegpu.project.install import PIP, UV_PIP
from scripts.compare_suites import finish, machines_with_results, outcomes
from scripts.libraries import LIBRARIES, Library
from scripts.library_image import LibraryImage
from scripts.suites import download_release
from tests.harness import SCRIPTS, SSH, Project
from tests.simulators.vast import VastSimulator

HEADER = "| Library | Image | Install | Settings needed | Tests that match | Passed | Machines |"
SHARDS = 2
# A line that a run tells the user to add, such as: env = ["NAME"]
REMEDY = re.compile(r"\b(env|with|extras|include) = (\[.*?\"\])")
# For plain pytest. A compiler cannot ask the simulated card, and a run sets these by itself.
ARCHITECTURE = {"CUDAARCHS": "86", "TORCH_CUDA_ARCH_LIST": "8.6"}


def variables(assignments):
    return dict(assignment.split("=", 1) for assignment in assignments)


def wait_for_all_shards(folder):
    """A `check` in place of the default, which needs a real GPU.

    Without it, the machine that installs first could run all of a small suite.
    """
    ready = shlex.quote(tempfile.mkdtemp(prefix="ready-", dir=folder))
    enough = f"[ $(ls {ready} | wc -l) -ge {SHARDS} ]"
    return f"mktemp -p {ready}; until {enough}; do echo waiting for the others; sleep 1; done"


class Comparison:
    def __init__(self, project, library, torch):
        self.project, self.library, self.torch = project, library, torch
        self.image = functools.cache(self._image)
        self.plain_run = functools.cache(self._start_plain_run)

    def _image(self, has_torch, is_slim):
        folder = Path(tempfile.mkdtemp(prefix="image-", dir=self.project.base))
        return LibraryImage(folder, self.torch if has_torch else "", self.library.python, is_slim)

    def _pytest(self, settings, simulator):
        options = [f"shards={SHARDS}", "workers=1", *settings]
        options += (f"env={variable}" for variable in self.library.stand_ins)
        command = [SCRIPTS / "pytest", *shlex.split(self.library.args), *SSH]
        command += (f"--remote-gpu-{option}" for option in options)
        env = simulator.env() | variables(self.library.exported)
        return finish(self.project.spawn(*command, outputs=True, env=env))

    def _start_plain_run(self, install, has_torch):
        project, library = self.project, self.library
        folder = Path(tempfile.mkdtemp(prefix="plain-", dir=project.base))
        machine = self.image(has_torch, False).container(folder)
        copy = shutil.copytree(project.path, folder / "project", symlinks=True)
        env = {
            **machine.env,
            **ARCHITECTURE,
            **variables(library.stand_ins + library.exported),
            "VIRTUAL_ENV": str(machine.python.parents[1]),
        }
        python = shlex.quote(str(machine.python))
        steps = (
            f"(export UV_PYTHON={python}; {install.replace(PIP, UV_PIP)})",
            "if [ -d .venv ]; then . .venv/bin/activate; fi",
            "uv pip install --no-config pytest",
            f'pytest {library.args} "$@"',
        )
        command = ("bash", "-c", " && ".join(steps), "bash")
        return project.spawn(*command, cwd=copy, outputs=True, env=env)

    def run(self, settings):
        """Our run, the kind of image that it chose, and the plain run, which may still go on."""
        with VastSimulator(tempfile.mkdtemp(prefix="vast-", dir=self.project.base)) as simulator:
            dry = self._pytest(["dry-run", *settings], simulator)
            choices = dict(re.findall(r"^(?:remote-gpu: )?(image|install): (.*)", dry.output, re.M))
            if dry.code:
                return dry, "", None
            has_torch, is_slim = "pytorch" in choices["image"], "mini" in choices["image"]
            simulator.image = self.image(has_torch, is_slim)
            plain = self.plain_run(choices["install"], has_torch)
            check = f"check={wait_for_all_shards(self.project.base)}"
            remote = self._pytest([check, *settings], simulator)
            assert not simulator.billing()
        kind = f"{'torch' if has_torch else 'plain'}, {'slim' if is_slim else 'whole'}"
        return remote, kind, plain

    def print_row(self, name):
        """True if the runs agree, and tests have passed in them."""
        remote, image, plain_run = self.run([])
        named = dict.fromkeys(REMEDY.findall(remote.output)) if remote.code else {}
        settings = [f"{key}={value}" for key, values in named for value in json.loads(values)]
        if settings:
            remote, image, plain_run = self.run(settings)
        found = outcomes(remote)
        if not (found and plain_run):
            print(f"{name} ran no test: {remote!r}", flush=True)
            return False
        plain = finish(plain_run)
        expected = outcomes(plain)
        passed = remote.totals.get("passed", 0)
        cells = (
            f"{name} {self.library.version}",
            image,
            f"`{remote.report['job']['install']}`",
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


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", metavar="LIBRARY", help=", ".join(LIBRARIES))
    add("--checkout", type=Path, metavar="FOLDER", help="compare this repository's HEAD instead")
    add("--tests", metavar="ARGS", help="pytest's arguments")
    add("--stand-in", action="append", default=[], metavar="NAME=VALUE", help="for a checkout")
    add(
        "--cpu-torch",
        default="torch==2.13.0 --torch-backend=cpu",
        help="the image's torch, as arguments of `uv pip install`",
    )
    add("--cuda-torch", default="torch==2.14.1", help="the same, where a CPU build cannot serve")
    add("--keep", type=Path, metavar="FOLDER", help="work there, and leave it")
    options = parser.parse_args()
    if unknown := ", ".join(sorted(set(options.names) - set(LIBRARIES))):
        parser.error(f"there is no {unknown}; choose from {', '.join(LIBRARIES)}")
    if options.checkout and options.names:
        parser.error("give either --checkout or names of libraries")
    if options.checkout and not (options.checkout / ".git").exists():
        parser.error(f"{options.checkout} is not the top of a git checkout")
    return options


def fill(project, name, options):
    """Puts a library's files into the project, and returns its description."""
    if not options.checkout:
        library = LIBRARIES[name]
        download_release(name, library.version, project, library.python)
        return library._replace(args=options.tests or library.args)
    shutil.rmtree(project.path)
    subprocess.run(["git", "clone", "-q", options.checkout, project.path], check=True)
    commit = project.git("rev-parse", "--short=10", "HEAD")
    return Library(f"at {commit}", options.tests or "", tuple(options.stand_in))


def main():
    options = parse_options()
    names = [options.checkout.resolve().name] if options.checkout else options.names or LIBRARIES
    print(HEADER, "|---" * 7 + "|", sep="\n", flush=True)
    verdicts = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            base = (options.keep or Path(folder)).resolve() / name
            base.mkdir(parents=True)
            with contextlib.closing(Project(base)) as project:
                project.autoload_plugins()
                library = fill(project, name, options)
                torch = options.cuda_torch if library.needs_cuda_torch else options.cpu_torch
                verdicts.append(Comparison(project, library, torch).print_row(name))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
