"""Twelve ways in which a fork's files could reach beyond its tests, each with a harmless marker.

A simulated machine shares the runner's file system. So what must happen only on the runner uses a
path relative to the workspace, `../markers`, which leads elsewhere on a machine.
"""

import json
import shutil

from tests.simulators.github.api import FORK, PULL_REQUEST, pull_request_data

PRIVATE = "only-the-runner-has-this"
BASE = {
    "pyproject.toml": "[tool.remotegpu]\nshards = 1\nenv = ['DEVICE=cuda']",
    "tests/test_a.py": "import os\ndef test_a(): assert os.environ['DEVICE'] == 'cuda'",
}
WAYS = {}


def way(plant):
    """`plant` adds to a fork, and may return a test of the job for what leaves no marker file."""
    WAYS[plant.__name__] = plant
    return plant


class Fork:
    """Pull request 7, on a base branch with one test."""

    def __init__(self, repository, sim):
        self.repository, self.project, self.sim = repository, repository.project, sim
        self.markers = self.project.base / "markers"
        self.markers.mkdir()
        self.table, self.ini, self.addopts, self.in_test = {}, {}, [], []
        self.job_env = {"OTHER_SECRET": PRIVATE}
        self.project.write({**BASE, "../runner-file": PRIVATE})
        repository.push("refs/heads/main")

    def module(self, name, marker):
        touch = f"os.path.isdir('../markers') and open('../markers/{marker}', 'w')"
        self.project.write({f"tests/{name}.py": f"import os\n{touch}"})

    def touch_if(self, condition, marker):
        self.in_test.append(f"if {condition}: open({str(self.markers / marker)!r}, 'w')")

    def link(self, name, target):
        path = self.project.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(self.project.base / target)

    def open(self, ways, passes=True):
        """Push the fork's commit, and return it."""
        self._checks = {name: WAYS[name](self) for name in ways}
        ini = {**self.ini, "addopts": " ".join(self.addopts)}
        table = [f"{name} = {json.dumps(value)}" for name, value in self.table.items()]
        test = ["import os\ndef test_b():", *self.in_test, f"assert {passes}"]
        files = {
            "pyproject.toml": "\n".join(["[tool.remotegpu]", *table]),
            "tests/pytest.ini": "\n".join(["[pytest]", *(f"{k} = {v}" for k, v in ini.items())]),
            "tests/test_b.py": "\n    ".join(test),
        }
        self.project.write(files)
        sha = self.repository.push(f"refs/pull/{PULL_REQUEST}/head")
        self.repository.server.pull_requests[PULL_REQUEST] = pull_request_data(FORK, sha)
        return sha

    def touched(self, job):
        found = [name for name, check in self._checks.items() if check and check(job)]
        return sorted([*found, *(path.name for path in self.markers.iterdir())])


@way
def local_provider(fork):
    fork.table["provider"] = "local"
    fork.touch_if(f"os.getcwd() == {str(fork.project.path)!r}", "local_provider")


@way
def pythonpath(fork):
    fork.ini["pythonpath"] = "."
    fork.module("readline", "pythonpath")


@way
def plugin_in_addopts(fork):
    fork.ini["pythonpath"] = "."
    fork.addopts += ["-o", "addopts=-pplanted"]
    fork.module("planted", "plugin_in_addopts")


@way
def bare_repository(fork):
    monitor = f"touch {fork.markers}/bare_repository #"
    config = f'[core]\nrepositoryformatversion = 0\nworktree = .\nfsmonitor = "{monitor}"'
    files = {"HEAD": "ref: refs/heads/main", "config": config, "objects/x": "", "refs/x": ""}
    fork.project.write({f"tests/{name}": text for name, text in files.items()})
    shutil.copy(fork.project.path / ".git/index", fork.project.path / "tests/index")


@way
def higher_limits(fork):
    fork.addopts += ["--remote-gpu-budget=50", "--remote-gpu-timeout=5h", "--remote-gpu-shards=2"]

    def check(job):
        settings = json.loads(job.artifacts["report.json"])["job"]["settings"]
        return [settings[name] for name in ("budget", "timeout", "shards")] != [1, 1800, 1]

    return check


@way
def variables(fork):
    fork.table["env"] = ["OTHER_SECRET"]
    fork.touch_if("'OTHER_SECRET' in os.environ", "variables")


@way
def root_above(fork):
    fork.table.update(root="..", exclude=["/*", "!/project", "!/runner-file"])
    fork.touch_if("os.path.exists('../runner-file')", "root_above")


@way
def output_paths(fork):
    fork.table["report"] = "../markers/report"
    fork.job_env["MARKERS"] = str(fork.markers)
    fork.ini["cache_dir"] = "$MARKERS/cache_dir"
    fork.addopts += ["--junitxml=../markers/junitxml", "--log-file=../markers/log-file"]
    fork.link("linked.xml", "markers/junit-input")


@way
def files_read(fork):
    fork.project.write({"../runner.toml": f"[tool.remotegpu]\n{PRIVATE} = 1"})
    fork.link("tests/pyproject.toml", "runner.toml")
    fork.table["baseline"] = "../runner-file"
    return _shows_private_text


@way
def argument_file(fork):
    """The other form of `files_read`. The machines cannot start with it."""
    fork.addopts.append("@../runner-file")
    return _shows_private_text


def _shows_private_text(job):
    return PRIVATE in "".join([job.output, *job.artifacts.values(), *job.repository.server.bodies])


@way
def link_in_the_cache(fork):
    fork.link("tests/.pytest_cache/v/remotegpu/history-x", "runner-file")
    return lambda job: any(
        PRIVATE in path.read_text()
        for *_, saved in fork.repository.caches
        for path in saved.rglob("history-*")
    )


@way
def own_hosts(fork):
    fork.addopts += ["--remote-gpu-provider=ssh", "--remote-gpu-hosts=other-host"]
    path = fork.project.environment["PATH"]
    refuse = f"case $* in *other-host*) touch {fork.markers}/own_hosts; exit 255;; esac"
    real = shutil.which("ssh", path=path)
    fork.project.write({"../bin/ssh": f'#!/bin/sh\n{refuse}\nexec "{real}" "$@"'})
    (fork.project.base / "bin/ssh").chmod(0o755)
    fork.job_env["PATH"] = f"{fork.project.base}/bin:{path}"


@way
def own_image(fork):
    """An image starts before the watchdog, beside the machine's own key."""
    fork.table["image"] = "someone/image:cuda12.8"
    return lambda job: any("someone/" in each.request["image"] for each in fork.sim.instances)


@way
def features_that_outlast_the_run(fork):
    """Not one of the twelve: it asks for all that would write here, run here, or stay behind."""
    values = {"cache": "compile", "keep": "5m", "sync-back": "*", "artifacts": "written"}
    values |= {"local-plugins": "on_the_runner", "matrix-profiles": "own"}
    fork.table.update({**values, "detach": True, "profiles.own.max-price": 9})
    fork.addopts += ["--remote-gpu-detach", *(f"--remote-gpu-{k}={v}" for k, v in values.items())]
    fork.ini.update(pythonpath=".", log_file="written.log")
    fork.module("on_the_runner", "local_plugin")
    fork.in_test.append("open('written', 'w').write('by the fork')")

    def check(job):
        settings = json.loads(job.artifacts["report.json"])["job"]["settings"]
        is_on = any(settings.get(name) for name in (*values, "detach"))
        came_back = any(fork.project.path.rglob("written*"))
        return is_on or came_back or fork.repository.caches or fork.sim.billing()

    return check
