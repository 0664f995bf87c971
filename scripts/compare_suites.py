"""Compares remote runs of three real suites with plain pytest, test by test.

    .venv/bin/python -m scripts.compare_suites [SUITE...]

It downloads their source distributions, and installs this plugin outside the checkout twice:
from a wheel, and from the checkout's git URL (so commit first). Vast is the simulator.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import venv
from collections import Counter
from pathlib import Path

from junitparser import JUnitXml

from pytest_remotegpu.settings import read_toml
from tests.harness import LOCAL, LOGS, SSH, Project
from tests.simulators.vast import Image, VastSimulator

CHECKOUT = Path(__file__).resolve().parents[1]
SUITES = {"toolz": "1.2.0", "click": "8.5.1", "more-itertools": "11.2.1"}
SHARDS = "--remote-gpu-shards=3"
# One of its files needs a module that only another file imports, so it fails when run alone.
NEEDS_ONE_PROCESS = "click"


def pip(python, *args):
    done = subprocess.run([python, "-m", "pip", *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def environment_with(folder, source):
    venv.create(folder, with_pip=True)
    pip(folder / "bin/python", "install", source)
    return folder / "bin"


def download(name, project):
    requirement = f"{name}=={SUITES[name]}"
    pip(
        sys.executable,
        "download",
        "--no-deps",
        "--no-binary",
        name,
        "-d",
        project.base,
        requirement,
    )
    (archive,) = project.base.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(project.base / "unpacked", filter="data")
    (folder,) = (project.base / "unpacked").iterdir()
    for entry in folder.iterdir():
        entry.replace(project.path / entry.name)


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


def compare(name, base, installs, image):
    project = Project(base)
    project.autoload_plugins()
    project.environment["PATH"] = os.environ["PATH"]
    download(name, project)
    for scripts in installs.values():
        pip(scripts / "python", "install", "-U", pytest_for(project), "-e", project.path)
    project.push()

    def start(install, *args):
        return project.spawn(installs[install] / "pytest", *args, outputs=True)

    def over_ssh_with_a_loss(install):
        earlier = len(sim.instances)
        run = start(install, *SSH, SHARDS, "-v")
        run.wait_for(lambda: run.output.count("PASSED") > sum(expected.values()) / 2)
        sim.vanish(next(each for each in sim.instances[earlier:] if not each.destroyed_at))
        return run

    def check(label, run):
        result = run.finish()
        found = outcomes(result)
        same = (result.code, found) == (plain.code, expected) and not sim.billing()
        lost = sum(machine["fate"].startswith("lost") for machine in result.report["machines"])
        print(
            f"{name} {SUITES[name]} | {label} | {sum(found.values())} cases | exit {result.code}"
            f" | {lost} lost | {'same' if same else 'DIFFERENT'}",
            flush=True,
        )
        if not same:
            print(
                "only plain:",
                [*(expected - found)][:5],
                "\nonly remote:",
                [*(found - expected)][:5],
            )
            print(repr(result))
        return same

    with VastSimulator(base / "vast", image=image) as sim:
        project.environment.update(sim.env(), REMOTE_GPU_POLL="0.5")
        verdicts = []
        if name == NEEDS_ONE_PROCESS:
            alone = [
                start("wheel", path).finish() for path in project.path.glob("tests/**/test_*.py")
            ]
            plain = max(alone, key=lambda result: result.code == 1)
            expected = sum(map(outcomes, alone), Counter())
            verdicts.append(check("local, against a run per file", start("wheel", *LOCAL, SHARDS)))
            project.environment["REMOTE_GPU_ISOLATE"] = "none"
        plain = start("wheel").finish()
        expected = outcomes(plain)
        verdicts += [
            check(f"{link}, from the {install}", start(install, *args, SHARDS))
            for install in installs
            for link, args in (("local", LOCAL), ("logs", LOGS))
        ]
        edited = min(project.path.rglob("test_*.py"))
        edited.write_text(edited.read_text() + "\n\ndef test_uncommitted():\n    assert False\n")
        plain = start("wheel").finish()
        expected = outcomes(plain)
        verdicts.append(check("ssh, with an edit", start("wheel", *SSH, SHARDS)))
        verdicts.append(check("ssh, a machine destroyed", over_ssh_with_a_loss("git URL")))
    for scripts in installs.values():
        pip(scripts / "python", "uninstall", "-y", name)
    return all(verdicts)


def main(names):
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        pip(sys.executable, "wheel", "--no-deps", "-w", base, CHECKOUT)
        sources = {"wheel": next(base.glob("*.whl")), "git URL": f"git+{CHECKOUT.as_uri()}"}
        installs = {
            install: environment_with(base / install.replace(" ", "-"), source)
            for install, source in sources.items()
        }
        image, verdicts = Image(base / "images", offline=False), []
        for name in names:
            (base / name).mkdir()
            verdicts.append(compare(name, base / name, installs, image))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SUITES))
