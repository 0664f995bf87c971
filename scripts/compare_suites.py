"""Compares remote runs of three real suites with plain pytest, test by test.

    .venv/bin/python -m scripts.compare_suites [--provider NAME]... [SUITE...]

It downloads their source distributions, and installs this plugin outside the checkout twice:
from a wheel, and from the checkout's git URL (so commit first). Slurm and sshd are real, on
loopback; every other provider is its simulator.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import venv
from collections import Counter
from pathlib import Path

from junitparser import JUnitXml

from pytest_remotegpu.settings import read_toml
from scripts.suites import SUITES, download, pip
from tests.harness import LOCAL, LOGS, SSH, Project
from tests.simulators.hf import HfSimulator
from tests.simulators.login import OwnHosts
from tests.simulators.nvidia import NvidiaSimulator
from tests.simulators.runpod import RunpodSimulator
from tests.simulators.slurm import SlurmCluster
from tests.simulators.vast import Image, VastSimulator
from tests.simulators.vast_serverless import ServerlessSimulator, worker_image

CHECKOUT = Path(__file__).resolve().parents[1]
SHARDS = "--remote-gpu-shards=3"
# One of its files needs a module that only another file imports, so it fails when run alone.
NEEDS_ONE_PROCESS = "click"
# Each is called with a folder and an image, and has `env()` and `billing()`.
OTHER_PROVIDERS = {
    "ssh": lambda folder, image: OwnHosts(folder, image, "one,two,three"),
    "slurm": lambda folder, image: SlurmCluster(folder, image, login_node=True),
    "runpod": RunpodSimulator,
    "hf": HfSimulator,
    "nvidia": NvidiaSimulator,
    "vast-serverless": lambda folder, image: ServerlessSimulator(
        folder, worker_image(image.folder, offline=False)
    ),
}
PROVIDERS = ("local", "vast", *OTHER_PROVIDERS)


def environment_with(folder, source):
    venv.create(folder, with_pip=True)
    pip(folder / "bin/python", "install", source)
    return folder / "bin"


def pytest_for(project):
    """The machines honour uv.lock, and releases of pytest spell some ids differently."""
    packages = read_toml(project.path / "uv.lock").get("package", [])
    return next((f"pytest=={p['version']}" for p in packages if p["name"] == "pytest"), "pytest")


def outcomes(result):
    (suite,) = JUnitXml.fromfile(str(result.folder / "junit.xml"))
    return Counter(
        (case.classname, case.name, *(type(each).__name__ for each in case.result))
        for case in suite
    )


class Comparison:
    """One suite. `same` turns false once any run differs from plain pytest's."""

    def __init__(self, name, base, installs, image):
        self.name, self.installs, self.image = name, installs, image
        self.same = True
        self.project = project = Project(base)
        project.autoload_plugins()
        project.environment.update(PATH=os.environ["PATH"], REMOTE_GPU_POLL="0.5")
        download(name, project)
        for scripts in installs.values():
            pip(scripts / "python", "install", "-U", pytest_for(project), "-e", project.path)
        project.push()

    def start(self, install, *args, env=()):
        return self.project.spawn(self.installs[install] / "pytest", *args, outputs=True, env=env)

    def expect(self, *plain_runs):
        self.code = max(plain_runs, key=lambda result: result.code == 1).code
        self.expected = sum(map(outcomes, plain_runs), Counter())

    def check(self, label, run, sim=None):
        try:
            result = run.finish()
        except subprocess.TimeoutExpired:
            run.process.terminate()  # It then reports what did not run.
            result = run.finish()
        # A run that is refused writes neither file.
        reported = (result.folder / "report.json").exists()
        found, expected = outcomes(result) if reported else Counter(), self.expected
        machines = result.report["machines"] if reported else []
        same = (result.code, found) == (self.code, expected) and not (sim and sim.billing())
        lost = sum(machine["fate"].startswith("lost") for machine in machines)
        print(
            f"{self.name} {SUITES[self.name]} | {label} | {sum(found.values())} cases"
            f" | exit {result.code} | {lost} lost | {'same' if same else 'DIFFERENT'}",
            flush=True,
        )
        if not same:
            self.same = False
            print("only plain:", [*(expected - found)][:5])
            print("only remote:", [*(found - expected)][:5])
            print(repr(result))

    def run(self, providers):
        if self.name == NEEDS_ONE_PROCESS:
            if "local" in providers:
                files = self.project.path.glob("tests/**/test_*.py")
                self.expect(*(self.start("wheel", path).finish() for path in files))
                self.check("local, against a run per file", self.start("wheel", *LOCAL, SHARDS))
            self.project.environment["REMOTE_GPU_ISOLATE"] = "none"
        self.expect(self.start("wheel").finish())
        for install in self.installs if "local" in providers else ():
            self.check(f"local, from the {install}", self.start(install, *LOCAL, SHARDS))
        for provider in OTHER_PROVIDERS:
            if provider in providers:
                self.through(provider)
        if "vast" in providers:
            self.through_vast()  # Last, since it edits the suite.

    def through(self, provider):
        with OTHER_PROVIDERS[provider](self.project.base / provider, self.image) as sim:
            env = {**sim.env(), "REMOTE_GPU_PROVIDER": provider, "REMOTE_GPU_BUDGET": "20"}
            if provider == "nvidia":
                env["REMOTE_GPU_RATE"] = "1"  # It refuses a budget without one.
            if provider == "vast-serverless":
                create = (self.installs["wheel"] / "remotegpu", "endpoint", "create")
                made = self.project.spawn(*create, "--max-workers=3", env=env).finish()
                assert made.code == 0, made
            self.check(provider, self.start("wheel", "--remote-gpu", SHARDS, env=env), sim)

    def through_vast(self):
        with VastSimulator(self.project.base / "vast", image=self.image) as sim:

            def start(install, *args):
                return self.start(install, *args, SHARDS, env=sim.env())

            for install in self.installs:
                self.check(f"vast logs, from the {install}", start(install, *LOGS), sim)
            edited = min(self.project.path.rglob("test_*.py"))
            failing = "\n\ndef test_uncommitted():\n    assert False\n"
            edited.write_text(edited.read_text() + failing)
            self.expect(self.start("wheel").finish())
            self.check("vast ssh, with an edit", start("wheel", *SSH), sim)

            earlier, half = len(sim.instances), sum(self.expected.values()) / 2
            run = start("git URL", *SSH, "-v")
            run.wait_for(lambda: run.output.count("PASSED") > half)
            sim.vanish(next(each for each in sim.instances[earlier:] if not each.destroyed_at))
            self.check("vast ssh, a machine destroyed", run, sim)

    def close(self):
        self.project.close()
        for scripts in self.installs.values():
            pip(scripts / "python", "uninstall", "-y", self.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--provider", action="append", choices=PROVIDERS, help="by default, all")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        pip(sys.executable, "wheel", "--no-deps", "-w", base, CHECKOUT)
        sources = {"wheel": next(base.glob("*.whl")), "git URL": f"git+{CHECKOUT.as_uri()}"}
        installs = {
            install: environment_with(base / install.replace(" ", "-"), source)
            for install, source in sources.items()
        }
        image, verdicts = Image(base / "images", offline=False), []
        for name in options.suites or SUITES:
            (base / name).mkdir()
            with contextlib.closing(Comparison(name, base / name, installs, image)) as comparison:
                comparison.run(options.provider or PROVIDERS)
            verdicts.append(comparison.same)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
