"""A throwaway project, and real pytest processes run in it."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from junitparser import JUnitXml

SCRIPTS = Path(sys.executable).parent
LOCAL = ("--remote-gpu", "--remote-gpu-provider=local")
LOGS = ("--remote-gpu", "--remote-gpu-link=logs")
SSH = ("--remote-gpu", "--remote-gpu-link=ssh")
# Nothing listens here, so a test that forgets the simulator reaches no provider.
NOWHERE = "http://127.0.0.1:9"
PROVIDER_URLS = dict.fromkeys(
    ("VAST_URL", "VAST_SERVERLESS_URL", "RUNPOD_API_URL", "HF_ENDPOINT", "NGC_CLI_API_URL"), NOWHERE
)


def slow_case(*values):
    """A case of `parametrize` with the mark `slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


BOTH_LINKS = pytest.mark.parametrize("link", [LOGS, SSH], ids=["logs", "ssh"])
SSH_AND_SLOW_LOGS = pytest.mark.parametrize("link", [slow_case(LOGS), SSH], ids=["logs", "ssh"])
# For a user of the `remote` fixture whose subject the logs link schedules by itself.
ALSO_ON_LOGS = pytest.mark.parametrize("remote", ["local", "logs"], indirect=True)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@dataclass
class Outcome:
    code: int
    output: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def outcomes(self):
        tests = self.report["tests"]
        found = {test["nodeid"]: test["outcome"] for test in tests}
        assert len(found) == len(tests), "a test has two results"
        return found

    @property
    def tests(self):
        """The report's entries, by the name of the test."""
        return {test["nodeid"].partition("::")[2]: test for test in self.report["tests"]}

    @property
    def totals(self):
        return dict(Counter(test["outcome"] for test in self.report["tests"]))

    @property
    def suite(self):
        (suite,) = JUnitXml.fromfile(str(self.folder / "junit.xml"))
        return suite

    @property
    def cases(self):
        """What JUnit says, without what differs from run to run."""
        return sorted(
            (
                case.classname,
                case.name,
                [(type(r).__name__, steady(r.message)) for r in case.result],
            )
            for case in self.suite
        )

    @property
    def text(self):
        """The terminal's text, without our own lines and what differs from run to run."""
        ours = ("remote-gpu: ", "plugins: ", "platform ", "cachedir: ")
        lines = [line for line in self.output.splitlines() if not line.startswith(ours)]
        return steady("\n".join(line for line in lines if "generated xml file" not in line))

    @property
    def summary(self):
        """`text` from the first section after the progress dots."""
        return "\n".join(re.split(r"(?m)^(?==+ )", self.text)[2:])

    def __repr__(self):
        return f"exit code {self.code}\n{self.output[-3000:]}"


def steady(text):
    text = re.sub(r"=* ?([^=\n]*) in \d+\.\d\ds( \(.*\))?([^=\n]*)=*", r"= \1\3 =", text or "")
    return re.sub(r"0x[0-9a-f]{6,}", "0x", text)


class Started:
    def __init__(self, command, cwd, environment, folder):
        self.folder = folder
        self._log = folder / "output"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, condition):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.output
            return value

        return wait_until(met)

    def finish(self):
        return Outcome(self.process.wait(280), self.output, self.folder)


class Project:
    def __init__(self, base):
        self.base = base
        self.path = base / "project"
        self.path.mkdir()
        (self.path / ".gitignore").write_text("__pycache__/\n")
        (base / "home").mkdir(exist_ok=True)
        (base / "tmp").mkdir()
        self.started = []
        kept = ("LD_LIBRARY_PATH", "LANG")
        self.environment = {
            **{name: os.environ[name] for name in kept if name in os.environ},
            "PATH": f"{SCRIPTS}:{os.environ['PATH']}",
            "HOME": str(base / "home"),
            "TMPDIR": str(base / "tmp"),
            "COLUMNS": "100",
            **PROVIDER_URLS,
            # Most of this environment's plugins only make each process slower.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            **dict.fromkeys(("GIT_AUTHOR_NAME", "GIT_COMMITTER_NAME"), "Test"),
            **dict.fromkeys(("GIT_AUTHOR_EMAIL", "GIT_COMMITTER_EMAIL"), "test@example.invalid"),
        }
        self.load = ["-p", "pytest_remotegpu.plugin"]

    def autoload_plugins(self):
        del self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
        self.load = ["-p", "no:randomly"]

    def write(self, files=(), **modules):
        for name, text in {**dict(files), **{f"{k}.py": v for k, v in modules.items()}}.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))

    def git(self, *args, cwd=None):
        command = ["git", "-c", "protocol.file.allow=always", *map(str, args)]
        done = subprocess.run(
            command, cwd=cwd or self.path, env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, subject="Work"):
        self.git("init", "-q", "-b", "main")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def push(self):
        sha, origin = self.commit(), self.base / "origin.git"
        if not origin.exists():
            self.git("init", "-q", "--bare", "-b", "main", origin)
            self.git("remote", "add", "origin", origin.as_uri())
        self.git("push", "-q", "-u", "origin", "main")
        return sha

    def spawn(self, *command, cwd=".", env=(), outputs=False):
        folder = self.base / f"run{len(self.started)}"
        folder.mkdir()
        environment = {**self.environment, "REMOTE_GPU_REPORT": str(folder / "report.json")}
        junit = [f"--junitxml={folder / 'junit.xml'}"] if outputs else []
        command = [*map(str, command), *junit]
        self.started.append(Started(command, self.path / cwd, {**environment, **dict(env)}, folder))
        return self.started[-1]

    def start(self, *args, **options):
        return self.spawn(SCRIPTS / "pytest", *self.load, *args, outputs=True, **options)

    def pytest(self, *args, **options):
        return self.start(*args, **options).finish()

    def local(self, *args, **options):
        return self.pytest(*LOCAL, *args, **options)

    def remotegpu(self, *args, **options):
        return self.spawn(SCRIPTS / "remotegpu", *args, **options).finish()

    def close(self):
        for started in self.started:
            started.process.kill()
            started.process.wait()


def gate(path):
    """Source for a test that says it has begun, and waits until `path` exists."""
    return (
        f"import os, time; open({f'{path}.reached'!r}, 'a').write('x'); "
        f"[time.sleep(0.02) for _ in iter(lambda: os.path.exists({str(path)!r}), True)]"
    )


def reached(path):
    """How many times a `gate` has been reached."""
    marker = Path(f"{path}.reached")
    return marker.stat().st_size if marker.exists() else 0
