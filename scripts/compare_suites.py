"""Compares remote runs of real suites and plugins with plain pytest, test by test.

    .venv/bin/python -m scripts.compare_suites [--provider NAME]... [SUITE | PLUGIN]...

It downloads each, and installs it with this plugin outside the checkout: from a wheel, and for
`vast-extra` from the checkout's git URL (so commit first). pytest-xdist runs beside us. Slurm and
sshd are real, on loopback; every other provider is its simulator.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from junitparser import JUnitXml

from pytest_remotegpu.settings import read_toml
from scripts.plugins import PLUGINS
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
LONGEST_RUN_S = 7200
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
# `vast` is one run on each link. `vast-extra` adds a git URL, an edit and a lost machine.
PROVIDERS = ("local", "vast", "vast-extra", *OTHER_PROVIDERS)


def uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, args)], check=True)


def pytest_for(project):
    """The machines honour uv.lock, and releases of pytest spell some ids differently."""
    packages = read_toml(project.path / "uv.lock").get("package", [])
    pins = (f"pytest=={p['version']}" for p in packages if p["name"] == "pytest" and "version" in p)
    return next(pins, "pytest")


def outcomes(result):
    """Empty for a run that was refused."""
    path = result.folder / "junit.xml"
    return Counter(
        (case.classname, case.name, *(type(each).__name__ for each in case.result))
        for suite in (JUnitXml.fromfile(str(path)) if path.exists() else ())
        for case in suite
    )


def machines_with_results(result):
    entries = result.report["tests"] if (result.folder / "report.json").exists() else []
    return {entry.get("machine") for entry in entries} - {None}


def finish(run):
    try:
        run.process.wait(LONGEST_RUN_S)
    except subprocess.TimeoutExpired:
        run.process.terminate()  # It then reports what did not run.
    return run.finish()


class Comparison:
    """One project. `same` turns false once any of our runs differs from plain pytest's."""

    def __init__(self, name, base, sources, args):
        self.name, self.sources, self.args = name, sources, args
        self.same = True
        self.project = project = Project(base)
        project.autoload_plugins()
        project.environment.update(PATH=os.environ["PATH"], REMOTE_GPU_POLL="0.5")
        self.installs = {}

    def install(self, source, *requirements, folder=None):
        folder = folder or self.project.base / source.replace(" ", "-")
        if not folder.exists():
            uv("venv", "--python", sys.executable, folder)
        uv("pip", "install", "-p", folder, self.sources[source], "pytest-xdist", *requirements)
        self.installs[source] = folder / "bin"

    def start(self, install, *args, env=()):
        pytest = self.installs[install] / "pytest"
        return self.project.spawn(pytest, *self.args, *args, outputs=True, env=env)

    def cases_of(self, result):
        return outcomes(result)

    def output_of(self, result):
        """What the run has left besides its results."""

    def expect(self):
        plain = finish(self.start("wheel"))
        self.code, self.expected = plain.code, self.cases_of(plain)
        self.output = self.output_of(plain)
        assert self.expected, plain
        kinds = Counter(case[2] if case[2:] else "Passed" for case in self.expected.elements())
        self.say("plain", f"exit {self.code}, {self.expected.total()} cases: {dict(kinds)}")

    def say(self, label, text):
        print(f"{self.name} | {label} | {text}", flush=True)

    def check(self, label, run, sim=None):
        result = finish(run)
        found, expected, output = self.cases_of(result), self.expected, self.output_of(result)
        differing = {case[:2] for case in (expected - found) + (found - expected)}
        differences = [
            *[f"exit {result.code}"] * (result.code != self.code),
            *[f"{len(differing)} cases differ"] * bool(differing),
            *["its output differs"] * (output != self.output),
            *["a machine is still billing"] * bool(sim and sim.billing()),
        ]
        machines = machines_with_results(result)
        spread = f" (machines with results: {len(machines)})" if machines else ""
        self.say(label, (", ".join(differences) or "same") + spread)
        if differences:
            print("  only plain:", [*(expected - found)][:8], f"{self.output or ''}"[:500])
            print("  only here:", [*(found - expected)][:8], f"{output or ''}"[:500])
        if differences and label != "xdist":
            self.same = False
            print(repr(result), flush=True)

    def through_local(self):
        self.check("local", self.start("wheel", *LOCAL, SHARDS))
        self.check("xdist", self.start("wheel", "-n3"))


class PluginComparison(Comparison):
    def __init__(self, name, base, sources):
        self.plugin = PLUGINS[name]
        super().__init__(name, base, sources, self.plugin.args)

    def start(self, install, *args, env=()):
        self.project.git("clean", "-fdxq")
        self.project.git("checkout", ".")
        return super().start(install, *args, env=env)

    def cases_of(self, result):
        found = outcomes(result)
        return (
            Counter({case[:2]: case for case in found}.values()) if self.plugin.retries else found
        )

    def output_of(self, result):
        try:
            return self.plugin.output(self.project.path, result.output)
        except (OSError, ValueError) as error:
            return error

    def run(self, providers):
        # The plugins take turns in one environment, so that pytest is compiled only once.
        shared = self.project.base.parent / "plugins"
        self.install("wheel", "--exact", "--upgrade", self.name, *self.plugin.needs, folder=shared)
        self.project.write(self.plugin.files)
        self.project.commit()
        self.expect()
        assert self.output is None or (self.output and not isinstance(self.output, Exception))
        self.through_local()


class SuiteComparison(Comparison):
    def __init__(self, name, base, sources):
        super().__init__(name, base, sources, SUITES[name].args)

    def run(self, providers):
        project, needs = self.project, SUITES[self.name].needs.split()
        download(self.name, project)
        requirements = (pytest_for(project), *needs, "-e", project.path)
        self.install("wheel", *requirements)
        project.push()
        self.expect()
        if "local" in providers:
            self.through_local()
        if needs:
            return
        self.image = Image(project.base.parent / "images", offline=False)
        for provider in OTHER_PROVIDERS:
            if provider in providers:
                self.through(provider)
        if "vast" in providers:
            self.through_vast()
        if "vast-extra" in providers:
            self.install("git URL", *requirements)
            self.through_vast_extra()  # Last, since it edits the suite.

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
            for label, link in (("vast logs", LOGS), ("vast ssh", SSH)):
                self.check(label, self.start("wheel", *link, SHARDS, env=sim.env()), sim)

    def through_vast_extra(self):
        with VastSimulator(self.project.base / "vast-extra", image=self.image) as sim:

            def start(install, *args):
                return self.start(install, *args, SHARDS, env=sim.env())

            self.check("vast logs, from the git URL", start("git URL", *LOGS), sim)
            edited = min(self.project.path.rglob("test_*.py"))
            failing = "\n\ndef test_uncommitted():\n    assert False\n"
            edited.write_text(edited.read_text() + failing)
            self.expect()
            self.check("vast ssh, with an edit", start("wheel", *SSH), sim)

            earlier, half = len(sim.instances), self.expected.total() / 2
            run = start("git URL", *SSH, "-v")
            run.wait_for(lambda: run.output.count("PASSED") > half)
            sim.vanish(next(each for each in sim.instances[earlier:] if not each.destroyed_at))
            self.check("vast ssh, a machine destroyed", run, sim)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--provider", action="append", choices=PROVIDERS, help="by default, all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work there, and leave it")
    kinds = {**dict.fromkeys(SUITES, SuiteComparison), **dict.fromkeys(PLUGINS, PluginComparison)}
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(kinds))
    options = parser.parse_args()
    if unknown := set(options.names) - set(kinds):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(kinds)}")
    # A job in the background ignores SIGINT, and so would the tests of that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        base, verdicts = (options.keep or Path(folder)).resolve(), []
        pip(sys.executable, "wheel", "--no-deps", "-w", base, CHECKOUT)
        sources = {"wheel": next(base.glob("*.whl")), "git URL": f"git+{CHECKOUT.as_uri()}"}
        for name in options.names or kinds:
            (base / name).mkdir()
            comparison = kinds[name](name, base / name, sources)
            with contextlib.closing(comparison.project):
                try:
                    comparison.run(options.provider or PROVIDERS)
                except AssertionError as error:
                    comparison.same = False
                    comparison.say("not compared", error)
            verdicts.append(comparison.same)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
