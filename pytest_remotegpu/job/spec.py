"""The agent's orders: the job as plain data, and how it is packed for each link."""

from __future__ import annotations

import json
import os
import random
import shutil
from collections.abc import Sequence
from typing import Any

import pytest

from ..core import decode as validation
from ..core.shards.plan import pin_files
from ..errors import UsageError
from ..links.bundle import logs_bundle
from ..protocol.spec import SetupSpec
from .arguments import relative, started_as_module
from .job import Job

# They change what pytest itself does or prints.
_PYTEST_VARIABLES = ("CI", "BUILD_NUMBER", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
# A container's system Python is ours to change, whatever its distribution says.
_PIP_IN_A_CONTAINER = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
_REPORTER_OPTIONS = ("htmlpath", "report_log", "json_report")


def artifact_limit(live: bool) -> int:
    return validation.LIVE_ARTIFACT_BYTES if live else validation.LOGS_ARTIFACT_BYTES


def _streams_output(config: pytest.Config) -> bool:
    return bool(
        getattr(config.option, "capture", "no") in ("no", "tee-sys")
        or getattr(config.option, "setupshow", False)
        or getattr(config.option, "log_cli_level", None) is not None
        or (config.pluginmanager.has_plugin("logging") and config.getini("log_cli"))
    )


def _for_setting_up(job: Job) -> SetupSpec:
    recipe, provider, settings = job.recipe, job.provider, job.settings
    needs = {"pytest": 8, **({"pytest-cov": 5} if job.policy.coverage else {})}
    return {
        "project": relative(job.project.folder, job.layout.root),
        "python": recipe.interpreter.command,
        "pythons": list(recipe.interpreter.versions),
        "install": recipe.install,
        "uv_install": recipe.uv_install,
        "tools": recipe.tools,
        "environment": recipe.environment.folder if recipe.environment else "",
        "activate": recipe.activate,
        "install_env": _PIP_IN_A_CONTAINER if provider.rents else {},
        "version_env": recipe.version_variables,
        "keep_torch": recipe.keep_torch,
        "build": settings.build,
        "needs": {} if provider.in_place else needs,
        "own_environment": provider.reuses_machines or not (provider.rents or provider.in_place),
        "frameworks": list(recipe.frameworks),
        "workers": settings.workers,
        "setup_logs": bool(os.environ.get("GITHUB_ACTIONS")),
        "check": "" if settings.check is None and provider.in_place else settings.check,
        "keep": bool(settings.keep),
        "secrets": [entry.partition("=")[0] for entry in settings.secret],
        "worker_per_gpu": provider.worker_per_gpu or settings.count > 1,
    }


def _for_pytest(job: Job, colour: bool) -> dict[str, Any]:
    config, layout, policy = job.config, job.layout, job.policy
    option = config.option
    seed = random.SystemRandom().randrange(1, 1 << 32)
    # One hash seed for all, or a set of parameters would come out in many orders.
    own_seed = os.environ.get("PYTHONHASHSEED", "")
    variables = {name: os.environ[name] for name in _PYTEST_VARIABLES if name in os.environ}
    variables["PYTHONHASHSEED"] = own_seed if own_seed.isdecimal() else str(seed)
    variables["COLUMNS"] = str(shutil.get_terminal_size().columns)
    if _streams_output(config):
        variables["PYTHONUNBUFFERED"] = "1"
    junit = bool(getattr(option, "xmlpath", None))
    only_failed = getattr(option, "lf", False)
    last_failed = job.last_failed() if only_failed or policy.failed_first else None
    return {
        "args": layout.args,
        "cwd": relative(layout.here, layout.root),
        "rootdir": relative(layout.rootdir, layout.root),
        "cwd_on_path": started_as_module(),
        "env": {**variables, **job.variables},
        "seed": seed,
        "artifacts": job.settings.artifacts,
        "preload": [],
        "command": [],
        "isolate": policy.isolate,
        "maxfail": policy.maxfail,
        "reruns": policy.reruns,
        "test_timeout": job.settings.test_timeout,
        "collect_only": policy.collect_only,
        "lastfailed": last_failed or [],
        "lf": option.last_failed_no_failures == "none" if last_failed == [] else only_failed,
        "cache": hasattr(config, "cache"),
        "junit": junit,
        "coverage": policy.coverage,
        "colour": colour,
        "stream": _streams_output(config),
        "passed_output": bool(
            set(getattr(option, "reportchars", "")) & set("PXaA")
            or (junit and config.getini("junit_logging") != "no")
            or any(getattr(option, name, None) for name in _REPORTER_OPTIONS)
        ),
    }


class Orders:
    def __init__(self, job: Job, colour: bool) -> None:
        self._job = job
        self._shared: dict[str, Any] = {**_for_setting_up(job), **_for_pytest(job, colour)}
        text = json.dumps([self._shared, job.settings.label, job.arguments.command])
        if any(key in text for key in job.provider.secrets):
            raise UsageError("An argument or setting holds the account key. No machine gets it.")
        if job.source.commit:
            self._check_size()

    def start_message(
        self, shard: int, cards: int, live: bool, deleted: Sequence[str] = ()
    ) -> dict[str, Any]:
        root, commit = self._job.layout.root, self._job.source.commit
        settings = self._job.settings
        source: dict[str, Any] = {"name": root.name or "project"}
        if self._job.provider.in_place:
            source["path"] = str(root)
        elif not live:
            assert commit
            source["clone"] = self._job.source.clone_command
        job = {
            **self._shared,
            "source": source,
            "worker_per_gpu": self._job.provider.worker_per_gpu or max(cards, settings.count) > 1,
            "env": {**self._shared["env"], "REMOTE_GPU_SHARD": str(shard)},
            "output_limit": validation.LIVE_OUTPUT_BYTES if live else validation.LOGS_OUTPUT_BYTES,
            "artifact_limit": artifact_limit(live),
        }
        if live:
            job.update(preload=self._job.preload)
        if live and not self._job.provider.in_place:
            source["deleted"] = deleted
        if command := self._job.arguments.command:
            job.update(command=command, workers=1, worker_per_gpu=False, preload=None, stream=True)
        return {"do": "start", "job": job}

    def recorded(self, share: dict[str, Any], cards: int) -> tuple[str, dict[str, str]]:
        """The loader and variables for a machine on the logs link."""
        provider = self._job.provider
        pace = {
            "interval": provider.log_interval(share["shards"] * len(self._job.plans)),
            "lease": provider.settings.lease,
        }
        start = self.start_message(share["shard"], cards, live=False)
        start["share"] = {**share, **pace}
        rooms = (provider.variables_room, provider.loader_room)
        try:
            return logs_bundle(start["job"], start["share"], *rooms)
        except UsageError:
            # Without the list of what is done, tests run again, and the second result is dropped.
            start["share"].update(files_done=[], tests_done={})
            return logs_bundle(start["job"], start["share"], *rooms)

    def _check_size(self) -> None:
        plan = max(self._job.plans.values(), key=lambda plan: plan.most_shards)
        pins = sorted(pin_files(plan.weights, plan.most_shards).items())
        other_fields = os.urandom(150).hex()
        self.recorded({"shard": 0, "shards": plan.most_shards, "pins": pins, "": other_fields}, 1)

    def prepare_fallback(self) -> bool:
        """Whether the logs link could stand in for SSH, with nothing left out."""
        source = self._job.source
        try:
            if source.may_fall_back:
                source.commit = source.find_commit()
                self._check_size()
        except UsageError:
            source.commit = None
        return source.commit is not None
