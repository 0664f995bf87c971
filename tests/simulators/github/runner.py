"""Runs action.yml: its scripts for real, and stand-ins for the actions that it uses.

It follows the source of actions/runner, actions/checkout and actions/setup-python.
"""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import yaml

from tests.harness import NOWHERE, Started
from tests.simulators.github.api import PULL_REQUEST, REPOSITORY, WORKFLOW_TOKEN, pull_request_data
from tests.simulators.github.log import Command, read_log

ROOT = Path(__file__).parents[3]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
# Each signal of a cancel, and how long the runner then waits.
CANCEL = ((signal.SIGINT, 7.5), (signal.SIGTERM, 2.5), (signal.SIGKILL, None))
# Of each kind, for all the steps of a composite action together.
MOST_ANNOTATIONS = 10
# Like the client of `docker exec`, this dies of a signal and passes none on.
_DOCKER_EXEC = "import subprocess, sys; sys.exit(subprocess.Popen(sys.argv[1:]).wait())"
_IN_A_CONTAINER = {
    # The workspace belongs to the host's user. This is git's own switch for testing that.
    "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
}


def pull_request(head_repository=REPOSITORY, name="pull_request", branch="topic"):
    data = pull_request_data(head_repository, "a1" * 20, branch=branch)
    payload = {"pull_request": data, "repository": {"default_branch": "main"}}
    return name, f"refs/pull/{PULL_REQUEST}/merge", payload


def on_branch(name, branch="main", **payload):
    return name, f"refs/heads/{branch}", {"repository": {"default_branch": "main"}, **payload}


def merge_group(number=PULL_REQUEST):
    branch = f"gh-readonly-queue/main/pr-{number}-{'c3' * 20}"
    return on_branch("merge_group", branch, merge_group={"base_ref": "refs/heads/main"})


def read_outputs(text):
    outputs, lines = {}, iter(text.split("\n"))
    for line in filter(None, lines):
        name, separator, rest = re.fullmatch(r"([\w-]+)(=|<<)(.*)", line).groups()
        outputs[name] = rest if separator == "=" else "\n".join(iter(lines.__next__, rest))
    return outputs


class Repository:
    """What lasts from job to job. `venv` is an environment that the install step has made."""

    def __init__(self, project, venv=None, server=None):
        self.project, self.venv, self.server = project, venv, server
        self.url = server.url if server else NOWHERE
        self.temp = project.base / "runner temp"
        # Oldest first: the branch, key, path and copy of each entry.
        self.caches = []
        self.run_ids = itertools.count(1001)

    def push(self, ref, name=REPOSITORY):
        """Commit the project's files, and push them to the server. Returns the commit."""
        sha, bare = self.project.commit(), self.server.folder / name
        self.project.git("init", "-q", "--bare", "-b", "main", bare)
        self.project.git("push", "-qf", bare, f"HEAD:{ref}")
        return sha

    def check_out(self, ref, name=REPOSITORY):
        """Make the workspace what actions/checkout leaves of a branch or a commit."""
        git = self.project.git
        shutil.rmtree(self.project.path)
        self.project.path.mkdir()
        git("init", "-q")
        git("remote", "add", "origin", f"{self.url}/{name}")
        is_commit = re.fullmatch("[0-9a-f]{40}", ref)
        refspec = ref if is_commit else f"+refs/heads/{ref}:refs/remotes/origin/{ref}"
        git("fetch", "-q", "--depth=1", (self.server.folder / name).as_uri(), refspec)
        git("checkout", "-q", "FETCH_HEAD")

    def job(self, inputs=(), event=None, env=(), matrix=None, container=False):
        """A job on a fresh runner."""
        home = self.project.base / "home"
        for folder in (self.temp, home / ".cache", self.project.path / ".pytest_cache"):
            shutil.rmtree(folder, ignore_errors=True)
        (self.temp / "remotegpu").mkdir(parents=True)
        if self.venv:
            (self.temp / "remotegpu" / self.venv.name).symlink_to(self.venv)
        return Job(self, dict(inputs), event or on_branch("push"), dict(env), matrix, container)


class Job:
    def __init__(self, repository, inputs, event, env, matrix, container):
        assert inputs.keys() <= ACTION["inputs"].keys()
        self.repository, run_id = repository, next(repository.run_ids)
        self.folder = repository.project.base / f"job{run_id}"
        self.folder.mkdir()
        self.container = container
        name, self.ref, payload = event
        (self.folder / "event.json").write_text(json.dumps(payload))
        self.environment = {
            **repository.project.environment,
            "CI": "true",
            "RUNNER_TEMP": str(repository.temp),
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": repository.url,
            "GITHUB_EVENT_NAME": name,
            "GITHUB_EVENT_PATH": str(self.folder / "event.json"),
            "GITHUB_HEAD_REF": payload.get("pull_request", {}).get("head", {}).get("ref", ""),
            "GITHUB_JOB": "gpu",
            "GITHUB_REF": self.ref,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_RUN_ATTEMPT": "1",
            "GITHUB_RUN_ID": str(run_id),
            "GITHUB_SERVER_URL": repository.url,
            "GITHUB_SHA": "b2" * 20,
            "GITHUB_WORKFLOW_REF": f"{REPOSITORY}/.github/workflows/gpu.yml@{self.ref}",
            "GITHUB_WORKSPACE": str(repository.project.path),
            **(_IN_A_CONTAINER if container else {}),
            **env,
        }
        self.context = {"github.token": WORKFLOW_TOKEN, "github.job": "gpu"}
        self.context["toJSON(matrix)"] = json.dumps(matrix, indent=2)
        for each, declared in ACTION["inputs"].items():
            default = self._expand(declared.get("default", ""))
            self.context[f"inputs.{each}"] = inputs.get(each, default)
        self.failed = self.cancelled = self.timed_out = False
        self._issues = []
        self.output = self.summary = ""
        self.commands, self.groups, self.artifacts = [], {}, {}

    def __repr__(self):
        return f"{'failed' if self.failed else 'succeeded'}\n{self.output[-4000:]}"

    @property
    def outputs(self):
        return {name: self._expand(each["value"]) for name, each in ACTION["outputs"].items()}

    def messages(self, level):
        return [each.message for each in self.commands if each.name == level]

    def time_out(self, started):
        """The step's `timeout-minutes` ends. Each later step is signalled as soon as it starts."""
        self.timed_out = True
        cancel(started)

    def annotations(self, level):
        """The messages that the run's page shows. The others are only in the log."""
        return [each.message for each in self._issues if each.name == level][:MOST_ANNOTATIONS]

    def _value(self, name):
        is_output = re.fullmatch(r"steps\.\w+\.outputs\.[\w-]+", name)
        return self.context.get(name, "") if is_output else self.context[name]

    def _expand(self, text):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda found: self._value(found[1]), str(text))

    def _holds(self, condition):
        terms = condition.split(" && ") if condition else []
        if "failure()" in terms:
            if not self.failed or self.cancelled:
                return False
        elif "always()" not in terms and self.failed:
            return False
        compared = (re.fullmatch(r"(\S+) (==|!=) '(.*)'", t) for t in terms if "()" not in t)
        return all((self._value(each[1]) == each[3]) == (each[2] == "==") for each in compared)

    def run(self, during=None, instead=None, until=None, watched="run"):
        """`during` gets the `watched` step as it runs. `instead` has stand-ins for scripts."""
        for number, step in enumerate(ACTION["runs"]["steps"]):
            if self._holds(step.get("if")) and not self.timed_out:
                if "uses" in step:
                    given = {name: self._expand(value) for name, value in step["with"].items()}
                    self._STAND_INS[step["uses"].partition("@")[0]](self, given)
                else:
                    watch = during if step["id"] == watched else None
                    self._script(step, number, watch, (instead or {}).get(step["id"]))
            if until and step.get("id") == until:
                break
        return self

    def _script(self, step, number, during, instead):
        folder = self.folder / f"step{number}"
        folder.mkdir()
        files = {name: folder / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        for path in files.values():
            path.touch()
        environment = {
            **self.environment,
            **{name: self._expand(value) for name, value in step.get("env", {}).items()},
            **{name: str(path) for name, path in files.items()},
        }
        if instead:
            code, output = instead(environment)
        else:
            (folder / "script").write_text(self._expand(step["run"]))
            shell = [step["shell"], "--noprofile", "--norc", "-eo", "pipefail", folder / "script"]
            shell = [sys.executable, "-c", _DOCKER_EXEC, *shell] if self.container else shell
            started = Started(shell, self.repository.project.path, environment, folder)
            self.repository.project.started.append(started)
            if during:
                during(started)
                # A cancelled job runs only the steps that ask for it.
                self.failed = self.cancelled = True
            code, output = started.finish().code, started.output
        self.failed |= code != 0
        self.output += output
        log = read_log(output)
        self.commands += log.commands
        self._issues += log.annotations
        if code:
            self._issues.append(Command("error", {}, f"Process completed with exit code {code}."))
        self.groups |= log.groups
        self.summary += files["GITHUB_STEP_SUMMARY"].read_text()
        for name, value in read_outputs(files["GITHUB_OUTPUT"].read_text()).items():
            self.context[f"steps.{step['id']}.outputs.{name}"] = value

    def _restore(self, given):
        for ref in (self.ref, "refs/heads/main"):
            for prefix in (given["key"], *given["restore-keys"].split()):
                for scope, key, path, copy in reversed(self.repository.caches):
                    if (scope, path) == (ref, given["path"]) and key.startswith(prefix):
                        _copy(copy, Path(path))
                        return

    def _save(self, given):
        caches = self.repository.caches
        assert re.fullmatch(r"[^,\s]{1,512}", given["key"])
        assert all(key != given["key"] for _, key, _, _ in caches), "entries are immutable"
        copy = self.folder / f"cache{len(caches)}"
        _copy(Path(given["path"]), copy)
        caches.append((self.ref, given["key"], given["path"], copy))

    def _upload(self, given):
        assert re.fullmatch(r"[\w-]+", given["name"])
        self.artifacts = {path.name: path.read_text() for path in Path(given["path"]).iterdir()}
        if server := self.repository.server:
            branch = self.environment["GITHUB_HEAD_REF"] or self.ref.removeprefix("refs/heads/")
            server.add_artifact(given["name"], self.artifacts, branch)

    def _set_up_python(self, given):
        assert given["update-environment"] == "False"
        self.context["steps.python.outputs.python-path"] = str(_relocated_python(self.folder))

    _STAND_INS = {  # noqa: RUF012
        "actions/cache/restore": _restore,
        "actions/cache/save": _save,
        "actions/upload-artifact": _upload,
        "actions/setup-python": _set_up_python,
    }


def _relocated_python(folder):
    """A Python in a tool cache that is not where it was built, so it cannot find its library."""
    top = folder / "tool cache"
    python, library = top / "bin/python", top / "lib/librelocated.so"
    for path in (python, library):
        path.parent.mkdir(parents=True)
    stdlib = Path(sysconfig.get_path("stdlib"))
    (top / "lib" / stdlib.name).symlink_to(stdlib)
    real = json.dumps(sys._base_executable)
    run = f"#include <unistd.h>\nint run(char **argv) {{ return execv({real}, argv); }}"
    main = "int run(char **); int main(int argc, char **argv) { return run(argv); }"
    for source, options in (
        (run, ["-shared", "-fPIC", "-o", library]),
        (main, ["-o", python, f"-L{library.parent}", "-lrelocated"]),
    ):
        subprocess.run(["cc", "-xc", "-", *options], input=source.encode(), check=True)
    return python


def _copy(source, target):
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


def cancel(started):
    """Returns the signal that ended the step."""
    for number, patience in CANCEL:
        started.process.send_signal(number)
        try:
            started.process.wait(patience)
        except subprocess.TimeoutExpired:
            continue
        return number
    return None
