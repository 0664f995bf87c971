"""The step before renting: reads the inputs, finds the provider, and names the label and caches."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import NoReturn

import pytest

from ...accounts import account_options
from ...cli.launcher import local_arguments
from ...errors import RemoteGpuError, UsageError
from ...options import SETTINGS, argument_spec
from ...providers import load_provider
from ...settings import Settings, load_settings
from ..commands import command, set_outputs
from ..event import Event, read_event
from . import inputs
from .plan import Plan


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"The input `args` cannot be read: {message}.")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def _new_plan() -> Plan:
    run, attempt, job, workflow = (
        os.environ.get(f"GITHUB_{name}", "")
        for name in ("RUN_ID", "RUN_ATTEMPT", "JOB", "WORKFLOW_REF")
    )
    matrix = json.loads(os.environ.get("JOB_MATRIX") or "null") or {}
    name = inputs.given("name")
    what = [inputs.given(each) for each in ("working-directory", "args", "profile", "provider")]
    return Plan(
        label=f"gh-{run}-{attempt}-{secrets.token_hex(4)}",
        identity=_digest(name or [workflow.partition("@")[0], job, *what], matrix),
        title=", ".join([name or job, *map(str, matrix.values())]),
    )


def _read_arguments(args: list[str]) -> tuple[pytest.Config, argparse.Namespace]:
    """The config and our options, as the run itself will find them."""
    local = local_arguments(args)
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--junitxml", "--junit-xml", default="")
    for name in SETTINGS:
        parser.add_argument(f"--remote-gpu-{name}", **argument_spec(name))  # type: ignore[arg-type]
    return local.config, parser.parse_known_args(local.args)[0]


def _has_key_already(settings: Settings, variable: str) -> bool:
    """Such as in the job's `env`, or in a file on a self-hosted runner."""
    with contextlib.suppress(RemoteGpuError):
        if any(load_provider(dataclasses.replace(settings, image_login=None)).secrets):
            return True
    return bool(os.environ.get(variable, "").strip())


def _why_no_key(provider: str, event: Event) -> str:
    if event.from_fork:
        reason = (
            "GitHub gives no secrets to a pull request from a fork. To test it, review it and "
            "push it to a branch of this repository, or use a merge queue."
        )
    elif event.by_dependabot:
        reason = "GitHub gives Dependabot only its own secrets. Add the key to those too."
    else:
        reason = "Check that the repository has the secret, and that its name is spelled right."
    return f"Nothing ran: provider {provider} needs a key, and `api-key` is empty. {reason}"


def _choose_paths(plan: Plan, config: pytest.Config, junit: str, report: str | None) -> None:
    here = Path(plan.directory)
    plan.rootdir = str(config.rootpath)
    plan.junit_copy = str(here / Path(junit).expanduser()) if junit else ""
    plan.report_copy = str(here / Path(report).expanduser()) if report else ""
    with contextlib.suppress(ValueError):  # `-p no:cacheprovider`
        cache = os.path.expandvars(os.path.expanduser(config.getini("cache_dir")))
        plan.pytest_cache = str(config.rootpath / cache)


def _settle(plan: Plan, event: Event) -> Settings:
    has_key = bool(inputs.take_secret("api-key"))
    plan.comments = inputs.wants_comment() and event.pull_request is not None
    if event.from_fork and event.name == "pull_request_target":
        raise UsageError(
            "Under pull_request_target, a fork's settings could spend your credit and send your "
            "secrets away. Use pull_request, and a merge queue for forks."
        )
    given = inputs.read_inputs()
    os.chdir(given.folder)
    plan.directory, plan.variables = str(given.folder), given.variables
    if given.keeps_baseline:
        plan.variables["REMOTE_GPU_BASELINE"] = str(plan.baseline)
    config, options = _read_arguments(given.args)
    settings = load_settings(options, {**os.environ, **plan.variables}, config.rootpath)

    plan.key_variable = inputs.KEY_VARIABLE.get(settings.provider, "")
    lacks_key = plan.key_variable and not (has_key or _has_key_already(settings, plan.key_variable))
    if lacks_key and not settings.dry_run:
        plan.skipped = given.skips_without_key
        raise UsageError(_why_no_key(settings.provider, event))
    if has_key and not plan.key_variable:
        text = f"`api-key` is not used with provider {settings.provider}."
        print(command("notice", f"{text} If it needs a key, set its own variable with `env`."))

    end = given.args.index("--") if "--" in given.args else len(given.args)
    ours = {
        "junitxml": plan.junit,
        "remote-gpu-report": plan.report,
        "remote-gpu-label": plan.label,
    }
    added = [f"--{name}={value}" for name, value in ours.items()]
    plan.args = [*given.args[:end], *added, *given.args[end:]]
    plan.sweep = ["reap", f"--label={plan.label}", *account_options(settings.for_report())]
    plan.sweep += [f"--profile={settings.profile}"] if settings.profile else []
    plan.poll = settings.poll
    _choose_paths(plan, config, inputs.given("junit") or options.junitxml, settings.report)

    plan.advances_baseline = settings.baseline == str(plan.baseline) and event.on_default_branch
    plan.accepts_regressions = given.accepts_regressions and plan.advances_baseline
    if given.accepts_regressions and not plan.accepts_regressions:
        print(command("warning", "Regressions can be accepted only on the default branch."))
    return settings


def prepare() -> int:
    """A refusal is left to the later steps, so that it reaches the summary and the comment."""
    plan = _new_plan()
    # What an earlier use of the action in this job has left.
    shutil.rmtree(plan.history, ignore_errors=True)
    plan.baseline.unlink(missing_ok=True)
    try:
        settings = _settle(plan, read_event())
    except RemoteGpuError as error:
        plan.refusal = str(error)
    else:
        # Any workflow's durations are better than none, so pull requests get the nightly's.
        shared = (
            f"remotegpu-history-v1-{_digest(settings.provider, inputs.given('working-directory'))}-"
        )
        set_outputs(
            {
                "history": plan.history,
                "history-shared": shared,
                "history-own": f"{shared}{plan.identity}-",
            }
        )
        if settings.baseline == str(plan.baseline):
            prefix = f"remotegpu-baseline-v1-{plan.identity}-"
            set_outputs({"baseline": plan.baseline, "baseline-own": prefix})
    plan.save()
    set_outputs({"leg": plan.label, "results": plan.report.parent})
    return 0
