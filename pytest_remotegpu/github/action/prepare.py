"""The step before renting: turns the inputs and the project's config into pytest's arguments."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from ... import registry
from ...accounts import account_options
from ...cache.store import scope_folder
from ...cli.launcher import LocalArguments, local_arguments, split_settings, with_last_options
from ...errors import RemoteGpuError, UsageError
from ...job.arguments import expand_files
from ...options import SETTINGS, destination
from ...providers import load_provider
from ...settings import Settings, load_settings
from ..commands import command, set_outputs
from ..event import Event, read_event
from . import inputs, untrusted
from .check import digest
from .plan import Plan, load_plan

# The project's `addopts` may lower these below the workflow's values, but not raise them.
_LIMITS = ("budget", "max-price", "timeout", "shards")


def _options_in(args: Sequence[str]) -> argparse.Namespace:
    return split_settings(args, "--junitxml --junit-xml", "--cov-config")[0]


def _workflow_settings(args: Sequence[str]) -> dict[str, str]:
    """What the workflow itself has set and the project must not override, by name."""
    options = _options_in([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *args])
    found = {}
    for name in SETTINGS:
        if inputs.given(name) or name in (*_LIMITS, "provider", "rate"):
            option = getattr(options, destination(name))
            found[name] = option or os.environ.get(destination(name).upper(), "")
    return {name: value for name, value in found.items() if value}


def _size(name: str, value: str) -> float:
    settings = load_settings(argparse.Namespace(**{destination(name): value}), {}, None)
    return getattr(settings, name.replace("-", "_")) or math.inf


def _restated(workflow: dict[str, str], options: argparse.Namespace) -> Iterator[str]:
    """The workflow's settings that the project's `addopts` or `@files` override, as options."""
    for name, value in workflow.items():
        option = getattr(options, destination(name))
        lowers = option and name in _LIMITS and _size(name, option) < _size(name, value)
        if option not in (None, value) and not lowers:
            yield f"--remote-gpu-{name}={value}"


def _has_key_already(settings: Settings, variable: str) -> bool:
    """Such as in the job's `env`, or in a file on a self-hosted runner."""
    with contextlib.suppress(RemoteGpuError):
        if any(load_provider(dataclasses.replace(settings, image_login=None)).secrets):
            return True
    return bool(os.environ.get(variable, "").strip())


def _refuse_for_no_key(plan: Plan, event: Event, provider: str) -> NoReturn:
    if event.from_fork and event.name == "pull_request":
        reason = (
            "GitHub gives no secrets to a pull request from a fork. A maintainer can test it with "
            "the workflow for forks in docs/forks.md, or in a merge queue."
        )
    elif event.by_dependabot:
        reason = "GitHub gives Dependabot only its own secrets. Add the key to those too."
    else:
        reason = "Check that the repository has the secret, and that its name is spelled right."
    plan.skipped = inputs.skips_without_key()
    raise UsageError(f"Nothing ran: {provider} needs a key, and `api-key` is empty. {reason}")


def _settle_key(plan: Plan, event: Event, settings: Settings, has_key: bool) -> None:
    entry = registry.providers().get(settings.provider)
    plan.key_variable = next(iter(entry.key_variables if entry else ()), "")
    lacks_key = plan.key_variable and not (has_key or _has_key_already(settings, plan.key_variable))
    if lacks_key and not settings.dry_run:
        _refuse_for_no_key(plan, event, f"provider {settings.provider}")
    if has_key and not plan.key_variable:
        text = f"`api-key` is not used with provider {settings.provider}."
        print(command("notice", f"{text} If it needs a key, set its own variable with `env`."))


def _refuse_local_beside_a_key(settings: Settings, has_key: bool) -> None:
    entry = registry.providers().get(settings.provider)
    if not (entry and entry.load().traits.in_place):
        return
    if has_key or any(os.environ.get(name) for name in registry.withheld_variables()):
        raise UsageError(
            f"The project chooses provider {settings.provider} ({settings.origins['provider']}), "
            "and would run on the runner, beside the key. If that is meant, set the input "
            "`provider` too."
        )


def _read_arguments(plan: Plan, args: list[str]) -> tuple[LocalArguments, dict[str, str]]:
    """Set `plan.args`. Returns the local pytest's arguments, and the workflow's settings."""
    if plan.untrusted_tree:
        untrusted.enter_base(plan)
        local = untrusted.base_arguments(plan, args)
    else:
        os.chdir(plan.directory)
        local = local_arguments(args)
    if local.args.count("--") > list(expand_files(args)).count("--"):
        raise UsageError("`--` in `addopts` would turn the action's options into paths. Remove it.")
    workflow = _workflow_settings(args)
    restated = list(_restated(workflow, _options_in(local.args)))
    plan.args = with_last_options(list(expand_files(args)), restated)
    return dataclasses.replace(local, args=with_last_options(local.args, restated)), workflow


def _choose_paths(plan: Plan, local: LocalArguments, junit: str, report: str | None) -> None:
    here, config = Path(plan.directory), local.config
    plan.rootdir = str(config.rootpath)
    plan.junit_copy = str(here / os.path.expanduser(junit)) if junit else ""
    plan.report_copy = str(here / os.path.expanduser(report)) if report else ""
    with contextlib.suppress(ValueError):  # `-p no:cacheprovider`
        cache = os.path.expandvars(os.path.expanduser(config.getini("cache_dir")))
        plan.pytest_cache = str(config.rootpath / cache)


def _settle_baseline(plan: Plan, event: Event, settings: Settings, accepts: bool) -> None:
    is_ours = event.on_default_branch and not (plan.untrusted_tree or plan.status_on)
    plan.advances_baseline = is_ours and settings.baseline == str(plan.baseline)
    plan.accepts_regressions = accepts and plan.advances_baseline
    if accepts and not plan.accepts_regressions:
        print(command("warning", "Regressions can be accepted only on the default branch."))


def _settle_bisecting(plan: Plan, settings: Settings) -> None:
    if not inputs.flag("bisect"):
        return
    if not settings.baseline:
        raise UsageError(f"`bisect` needs a baseline. Add `baseline: {inputs.AUTOMATIC}`.")
    if plan.untrusted_tree:
        print(command("notice", "A checkout that is not trusted is not bisected."))
    set_outputs({"bisect": not plan.untrusted_tree})


def _settle(plan: Plan, event: Event, has_key: bool) -> Settings:
    given = inputs.read_inputs(Path(plan.directory))
    automatic = {"REMOTE_GPU_BASELINE": str(plan.baseline)} if given.keeps_baseline else {}
    plan.variables = {**given.variables, **automatic, **plan.variables}
    plan.apply_variables()
    local, workflow = _read_arguments(plan, given.args)
    options = _options_in(local.args)
    settings = load_settings(options, os.environ, local.config.rootpath)
    if plan.untrusted_tree:
        untrusted.refuse_provider(load_provider(settings))
    elif "provider" not in workflow:
        _refuse_local_beside_a_key(settings, has_key)
    _settle_key(plan, event, settings, has_key)
    _choose_paths(plan, local, inputs.given("junit") or options.junitxml or "", settings.report)
    _settle_baseline(plan, event, settings, given.accepts_regressions)
    _settle_bisecting(plan, settings)

    ours = [
        f"--junitxml={plan.junit}",
        f"--remote-gpu-report={plan.report}",
        f"--remote-gpu-label={plan.label}",
    ]
    plan.args = with_last_options(plan.args, ours)
    plan.poll = settings.poll
    plan.sweep = ["reap", f"--label={plan.label}", *account_options(settings.for_report())]
    if plan.untrusted_tree:
        restricted = untrusted.restrict(plan, local, settings, options.cov_config)
        plan.local_args = with_last_options(restricted, ours)
        if plan.report_copy:
            plan.report_copy = str(untrusted.in_tree(plan, Path(plan.report_copy)))
    else:
        plan.sweep += [f"--config={os.path.abspath(settings.config)}"] if settings.config else []
        plan.sweep += [f"--profile={settings.profile}"] if settings.profile else []
    return settings


def _name_caches(plan: Plan, settings: Settings) -> None:
    # Any workflow's durations are better than none, so pull requests get the nightly's.
    shared = f"remotegpu-history-v1-{digest(settings.provider, inputs.given('working-directory'))}-"
    own = f"{shared}{plan.identity}-"
    set_outputs({"history": plan.history, "history-shared": shared, "history-own": own})
    if settings.cache and not plan.untrusted_tree:
        plan.store = str(scope_folder(settings.provider, Path(plan.rootdir)))
        plan.prepared_at = time.time()
        shared = f"remotegpu-cache-v1-{Path(plan.store).name}-"
        own = f"{shared}{plan.identity}-"
        set_outputs({"cache": plan.store, "cache-shared": shared, "cache-own": own})
    if settings.baseline == str(plan.baseline):
        prefix = f"remotegpu-baseline-v1-{plan.identity}-"
        set_outputs({"baseline": plan.baseline, "baseline-own": prefix})


def prepare() -> int:
    plan, event = load_plan(), read_event()
    has_key = bool(inputs.take_secret("api-key"))
    try:
        if not plan.refusal:
            _name_caches(plan, _settle(plan, event, has_key))
        elif (
            plan.untrusted_tree and event.name == "pull_request" and event.from_fork and not has_key
        ):
            # Whatever else went wrong, this is what stands in the way.
            _refuse_for_no_key(plan, event, "the provider")
    except RemoteGpuError as error:
        plan.refusal = str(error)
    plan.save()
    return 0
