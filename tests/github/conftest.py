import json
import os
from pathlib import Path
from unittest import mock

import filelock
import pytest

from pytest_remotegpu import confinement
from pytest_remotegpu.cli.launcher import local_arguments
from pytest_remotegpu.github.action import run as run_step
from pytest_remotegpu.github.action.__main__ import STEPS
from pytest_remotegpu.github.action.prepare import _options_in
from pytest_remotegpu.settings import load_settings
from tests.github.reports import GREEN, KEY
from tests.harness import Project
from tests.simulators.github.api import GitHubServer
from tests.simulators.github.runner import Repository
from tests.simulators.image import Image
from tests.wheels import repack


@pytest.fixture
def api(tmp_path):
    with GitHubServer(tmp_path / "github") as server:
        yield server


@pytest.fixture(scope="session")
def offline_pip(images):
    """The variables with which pip installs the action from wheels of our own packages."""
    wheels = images.with_name("action-wheels")
    with filelock.FileLock(images.with_name("action.lock")):
        if not wheels.exists():
            needed = Image(images, ("pytest-remotegpu", "pytest-cov", "hatchling"))
            repack(needed.site_packages, wheels)
            next(wheels.glob("pytest_remotegpu-*")).unlink()
    return {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_COMPILE": "0",
    }


@pytest.fixture(scope="session")
def action_venv(images, offline_pip):
    """Made once for all workers, by the action's own step."""
    base = images.with_name("action")
    with filelock.FileLock(images.with_name("action.lock")):
        if not base.exists():
            base.mkdir()
            project = Project(base)
            # Nothing in the workspace may be imported, or installed.
            project.write(venv="raise SystemExit(9)", pip="raise SystemExit(9)", setup="no")
            job = Repository(project).job(env=offline_pip).run(until="install")
            assert not job.failed, job
    (stamp,) = base.glob("runner temp/remotegpu/venv-*/installed")
    return stamp.parent


@pytest.fixture
def repository(project, sim, api, action_venv):
    """For jobs whose steps are real processes, against the Vast simulator."""
    # The key must come through the input.
    del project.environment["VAST_API_KEY"]
    return Repository(project, action_venv, api)


@pytest.fixture
def act(project, api, monkeypatch, capsys):
    """Runs a job's steps in this process, around a pytest that is made up.

    `job.pytest` and `job.reap` get the arguments and variables of those calls, and `job.settings`
    the settings that the run would have.
    """
    repository = Repository(project, server=api)
    project.write(test_a="")

    def in_process(name):
        def step(environment):
            monkeypatch.chdir(project.path)
            with mock.patch.dict(os.environ, environment, clear=True):
                return STEPS[name](), capsys.readouterr().out

        return step

    def run(inputs=(), event=None, report=GREEN, meanwhile=None, reap_code=0, **options):
        job = repository.job({"api-key": KEY, **dict(inputs)}, event, **options)
        job.pytest = job.reap = job.settings = job.local_args = None

        def run_pytest(args, local):
            job.pytest, job.local_args = (args, dict(os.environ)), local
            parsed = _options_in(local or local_arguments(args).args)
            job.settings = load_settings(parsed, os.environ, Path.cwd())
            if meanwhile:
                meanwhile()
            if isinstance(report, int):
                return report
            Path(job.settings.report).write_text(json.dumps(report))
            return report["exit_code"]

        def reap(args):
            job.reap = args, dict(os.environ)
            return reap_code

        monkeypatch.setattr(run_step, "run_pytest", run_pytest)
        monkeypatch.setattr(run_step, "main", reap)
        installed = dict.fromkeys(("look", "install"), lambda environment: (0, ""))
        with mock.patch.object(confinement, "_allowed", []):
            return job.run(instead={**installed, **{name: in_process(name) for name in STEPS}})

    run.repository = repository
    run.baselines = lambda: [
        json.loads(copy.read_text()) for _, key, _, copy in repository.caches if "baseline" in key
    ]
    return run
