"""Fills in the engine's `RunSpec`, and the `JobSpec` of `protocol/spec.py` for each link."""

from __future__ import annotations

import json
import os
import random
import shutil
import uuid
from collections.abc import Callable

from ..cache.store import scope_folder
from ..core import decode
from ..core.shards.plan import pin_files
from ..engine.spec import ProfileSpec, RunSpec
from ..errors import UsageError
from ..links.bundle import logs_bundle
from ..project.worktree import rules_of
from ..protocol.spec import JobSpec, LogsStart, SessionSpec, SetupSpec, Shard, Source
from .arguments import relative
from .job import Job
from .profile import Profile

# They change what pytest itself does or prints.
_PYTEST_VARIABLES = ("CI", "BUILD_NUMBER", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
# A container's system Python is ours to change, whatever its distribution says.
_PIP_IN_A_CONTAINER = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}


def _for_setting_up(job: Job, profile: Profile) -> SetupSpec:
    recipe, traits, settings = profile.recipe, job.provider.traits, profile.settings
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
        "install_env": _PIP_IN_A_CONTAINER if traits.billed else {},
        "version_env": recipe.version_variables,
        "keep_torch": recipe.keep_torch,
        "build": settings.build,
        "needs": {} if traits.in_place else needs,
        "own_environment": traits.own_environment,
        "frameworks": list(recipe.frameworks),
        "workers": settings.workers,
        "setup_logs": bool(os.environ.get("GITHUB_ACTIONS")),
        "setup_output": job.source.live and job.request.options.is_verbose,
        # A stall is seen within two such periods. An own host has no replacement.
        "stall_timeout": settings.boot_timeout / 2 if traits.billed else 0,
        "adopt_orphans": bool(settings.keep) or not traits.fresh,
        "check": profile.check,
        "keep": bool(settings.keep),
        "caches": None,
        "secrets": [entry.partition("=")[0] for entry in settings.secret],
        "gpus_per_worker": 0,
    }


def _for_pytest(job: Job, profile: Profile) -> SessionSpec:
    layout, policy, options = job.layout, job.policy, job.request.options
    seed = random.SystemRandom().randrange(1, 1 << 32) if options.seed is None else options.seed
    wants_failed = options.only_failed or options.failed_first
    last_failed = job.request.last_failed() if wants_failed else None
    return {
        "args": layout.args,
        "cwd": relative(layout.here, layout.root),
        "rootdir": relative(layout.rootdir, layout.root),
        "cwd_on_path": options.started_as_module,
        "numprocesses": None if job.request.arguments.numprocesses is None else 0,
        "location_args": layout.location_args,
        "run_id": uuid.uuid4().hex,
        "shard": 0,
        "shards": 1,
        "dist": job.snapshots.dist,
        "despite_errors": policy.despite_collection_errors,
        "has_baseline": bool(job.baseline),
        "failed_first": options.failed_first,
        "shortcuts": False,
        "seed": seed,
        "artifacts": list(job.settings.artifacts),
        "output_files": job.outputs.for_machines(layout.root, layout.here),
        "reporters": {**options.reporters, **job.outputs.overrides},
        "stand_ins": job.arguments.stand_ins,
        "watch_files": False,
        "debugger": False,
        "sync_back": rules_of(job.settings.sync_back, "`sync-back`"),
        "preload": [],
        "preload_after_crash": [],
        "command": list(job.arguments.command),
        "isolate": policy.isolate,
        "maxfail": policy.maxfail,
        "reruns": policy.reruns,
        "test_timeout": profile.settings.test_timeout,
        "collect_only": policy.collect_only,
        "lastfailed": last_failed or [],
        "lf": options.none_without_failures if last_failed == [] else options.only_failed,
        "cache": job.request.cache is not None,
        "junit": bool(options.junit_path),
        "coverage": policy.coverage,
        "colour": options.colour,
        "stream": options.streams_output,
        "passed_output": options.passed_output,
    }


def _variables(profile: Profile, session: SessionSpec) -> dict[str, str]:
    # One hash seed for all, or a set of parameters would come out in many orders.
    own_seed = os.environ.get("PYTHONHASHSEED", "")
    variables = {name: os.environ[name] for name in _PYTEST_VARIABLES if name in os.environ}
    variables["PYTHONHASHSEED"] = own_seed if own_seed.isdecimal() else str(session["seed"] % 2**32)
    variables["COLUMNS"] = str(shutil.get_terminal_size().columns)
    if session["stream"]:
        variables["PYTHONUNBUFFERED"] = "1"
    return {**variables, **profile.variables}


class Specs:
    """The `JobSpecs` of `engine/spec.py`. It refuses a job that no machine could be given."""

    def __init__(self, job: Job, profile: Profile) -> None:
        self._job, self._profile = job, profile
        self._setup, self._session = _for_setting_up(job, profile), _for_pytest(job, profile)
        self._variables = _variables(profile, self._session)
        text = json.dumps([self._setup, self._session, self._variables, job.settings.label])
        if any(key in text for key in job.provider.secrets):
            raise UsageError("An argument or setting holds the account key. No machine gets it.")
        if job.source.commit:
            self._check_size()

    def for_machine(self, place: tuple[int, int], gpus: int, live: bool) -> JobSpec:
        job, root = self._job, self._job.layout.root
        source = Source(name=root.name or "project")
        if job.source.in_place:
            source["path"] = str(root)
        elif live:
            source["deleted"] = []
        else:
            source["clone"] = job.source.clone_command
        spec: JobSpec = {
            **self._setup,
            **self._session,
            "source": source,
            "env": {**self._variables, "REMOTE_GPU_SHARD": str(place[0])},
            "output_limit": decode.LIVE_OUTPUT_BYTES if live else decode.LOGS_OUTPUT_BYTES,
            "artifact_limit": decode.artifact_limit(live),
        }
        spec["shard"], spec["shards"] = place
        spec["debugger"] = live and job.policy.debugger
        spec["watch_files"] = live and not job.source.in_place
        # Without the setting, a machine that starts cold only says how long it has compiled.
        if live and (job.settings.cache or job.provider.traits.fresh):
            image = self._profile.provider.image or ""
            spec["caches"] = {"parts": list(job.settings.cache), "image": image}
        spec["gpus_per_worker"] = self._profile.gpus_per_worker(gpus)
        if job.has_one_worker:
            spec["workers"], spec["gpus_per_worker"] = 1, 0
        if live and spec["isolate"] == "file":
            spec["shortcuts"], spec["preload"] = True, self._profile.preload
        elif live:
            spec["preload_after_crash"] = self._profile.preload
        return spec

    def for_logs_link(self, shard: Shard, gpus: int) -> tuple[str, dict[str, str]]:
        traits, settings = self._job.provider.traits, self._job.settings
        start = LogsStart(
            job=self.for_machine((shard["number"], shard["count"]), gpus, live=False),
            shard=shard,
            interval=traits.log_interval(shard["count"] * len(self._job.plans), settings.poll),
            lease=settings.lease,
        )
        rooms = (traits.variables_room, traits.loader_room)
        try:
            return logs_bundle(start, *rooms)
        except UsageError:
            # Without the list of what is done, tests run again, and the second result is dropped.
            start["shard"] = {**shard, "files_done": [], "tests_done": {}}
            return logs_bundle(start, *rooms)

    def _check_size(self) -> None:
        plan = max(self._profile.plans.values(), key=lambda plan: plan.most_shards)
        shard = Shard(
            number=0,
            count=plan.most_shards,
            pins=sorted(pin_files(plan.weights, plan.most_shards).items()),
            # Leaves a margin for what differs between machines.
            files_digest=os.urandom(150).hex(),
            files_done=[],
            tests_done={},
        )
        self.for_logs_link(shard, 1)

    def prepare_fallback(self) -> bool:
        source = self._job.source
        try:
            if source.may_fall_back:
                source.commit = source.find_commit()
                self._check_size()
        except UsageError:
            source.commit = None
        return source.commit is not None


def profile_specs(job: Job) -> dict[str, ProfileSpec]:
    return {
        name: ProfileSpec(
            each.provider, Specs(job, each), each.offers, each.launch, each.cuda_needs()
        )
        for name, each in job.profiles.items()
    }


def run_spec(
    job: Job, profiles: dict[str, ProfileSpec], budget: float, mask: Callable[[str], str]
) -> RunSpec:
    return RunSpec(
        provider=job.provider,
        limits=job.limits(budget),
        plans=job.plans,
        policy=job.policy,
        profiles=profiles,
        mask=mask,
        root=job.layout.root,
        here=job.layout.here,
        tree=job.source.tree,
        is_output=job.layout.is_output,
        live=job.source.live,
        last_gpu=job.last_gpu,
        cache_folder=scope_folder(job.provider.name, job.request.rootdir)
        if job.settings.cache
        else None,
    )
