"""The part of a job that differs between the profiles of a matrix: machines, install and plan."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING

from ..core.model import Instance, MachineSpec, Offer, Variant
from ..core.shards.plan import Plan, make_plan
from ..errors import UsageError
from ..project.recipe import make_recipe
from ..protocol.requirements import NO_REQUIREMENTS
from ..providers.base import Launch, Workload
from ..providers.cuda import CudaNeeds
from ..providers.images import platform_for
from ..settings import Settings
from ..state.durations import load_history
from ..state.hosts import with_history
from ..text import count
from ..values import gpu_key
from .preloading import modules_to_preload
from .variables import named_variables

if TYPE_CHECKING:
    from .job import Job

MOST_ENTRIES = 64
_MOST_MODELS = 16
# The settings that say what a profile tests.
_SOFTWARE = ("image", "python", "install", "extras", "with", "build", "env")
# All that may differ between the profiles of one run.
PER_PROFILE = (
    *_SOFTWARE,
    *("check", "type", "matrix", "vram", "count", "cuda", "capability", "disk", "max-price"),
    *("shards", "workers", "gpus-per-worker", "test-timeout"),
)


def settings_by_profile(settings: Settings, in_place: bool) -> dict[str, Settings]:
    """Without `matrix-profiles` there is one profile, whose name is empty."""
    for name in settings.profiles:
        if not re.fullmatch(r"\w[\w.+-]{0,39}", name):
            raise UsageError(
                f"The profile {name[:40]!r} becomes part of each test's name. Rename it, with at "
                "most 40 letters, digits and `_.+-`."
            )
        _check_keys(settings, name)
    found = {name: settings.under(name) for name in settings.profiles}
    if in_place:
        _check_sharing(list(found.values()))
    return found or {"": settings}


def _check_keys(settings: Settings, profile: str) -> None:
    for key, value in settings.profiles[profile].values.items():
        if settings.with_values({key: value}) == settings:
            continue
        is_outranked = settings.is_outside_config(key)
        if is_outranked and key in _SOFTWARE:
            raise UsageError(
                f"{settings.origins[key]} would replace the `{key}` of the profile {profile}, "
                "which then would not test what its name says. Move it into the profiles."
            )
        if not is_outranked and key not in PER_PROFILE:
            raise UsageError(
                f"The profile {profile} sets `{key}`, which is the same for a whole run. Move it "
                f"to [tool.remotegpu]. Only these may differ: {', '.join(PER_PROFILE)}."
            )


def _check_sharing(profiles: list[Settings]) -> None:
    """Tests that run in place have one folder, and one environment for each interpreter."""
    installs = {(each.python, each.install, each.with_) for each in profiles}
    if len(installs) > len({each.python for each in profiles}):
        raise UsageError(
            "These profiles would install different packages into one environment on this "
            "computer. Give each its own `python`, or use another provider."
        )
    if len({each.build for each in profiles}) > 1:
        raise UsageError(
            "These profiles would run different `build` commands in one folder on this computer. "
            "Use another provider."
        )


class Profile:
    def __init__(self, job: Job, name: str, settings: Settings, secrets: dict[str, str]) -> None:
        """`job` must have its layout, project and baseline."""
        self.name, self.settings, self._job = name, settings, job
        request = job.request
        self.provider = provider = (
            job.provider.copy_with(settings, Workload()) if name else job.provider
        )
        provider.refuse_unsupported()
        self.variables = {**named_variables(settings.env, "env", provider.secrets), **secrets}
        self.recipe = make_recipe(job.project, job.layout.root, settings, provider)
        provider.prepare(self.recipe.workload)
        self.notices = list(self.recipe.notices)
        if name:
            self._check_own_settings()
        self._check_gpus_per_worker()
        self.preload = modules_to_preload(
            settings, request.rootdir, request.files, self.recipe.frameworks_used
        )
        check = provider.traits.default_check if settings.check is None else settings.check
        self.check = None if check == "auto" else check
        self.plans = {Variant(model, name): self._make_plan(model) for model in self._models()}

    def _check_own_settings(self) -> None:
        own = self._job.settings.of_profile(self.name)
        if own.get("image") and not self.provider.image:
            raise UsageError(
                f"The profile {self.name} has an `image`, and provider {self.provider.name} runs "
                "none. Use another provider, or leave that profile out."
            )
        if own.get("type") and self.settings.matrix:
            self.notices.append(
                f"`matrix` chooses the GPU models, so the `type` of {self.name} has no effect. "
                "To keep it to its own models, give the profile a `matrix`."
            )

    def _check_gpus_per_worker(self) -> None:
        traits, size, gpus = (
            self.provider.traits,
            self.settings.gpus_per_worker,
            self.settings.count,
        )
        # The user's own hosts have the GPUs that they have, whatever `count` says.
        if size == "all" or traits.in_place or traits.worker_per_gpu:
            return
        if size > gpus:
            raise UsageError(
                f"`gpus-per-worker` is {size}, but each machine would have {count(gpus, 'GPU')}. "
                f"Add --remote-gpu-count={size}."
            )
        if gpus % size:
            self.notices.append(
                f"With `gpus-per-worker` at {size}, no worker sees {gpus % size} of each "
                f"machine's {gpus} GPUs. Make `count` a multiple of it."
            )

    def gpus_per_worker(self, offered: int) -> int:
        """For the job of a machine with so many GPUs. With 0, each worker sees all that it has."""
        settings, size = self.settings, self.settings.gpus_per_worker
        may_have_several = self.provider.traits.worker_per_gpu or max(offered, settings.count) > 1
        is_asked = self.provider.traits.in_place and "gpus-per-worker" in settings.origins
        return size if size != "all" and (may_have_several or is_asked) else 0

    def _models(self) -> list[str]:
        settings, origins = self.settings, self.settings.origins
        if settings.matrix and settings.type and origins["type"].startswith("--"):
            raise UsageError("`type` and `matrix` both choose the GPU models. Leave out one.")
        if len(settings.matrix) > _MOST_MODELS:
            raise UsageError(f"`matrix` takes at most {_MOST_MODELS} models. Split the run.")
        models: dict[str, str] = {}
        for model in settings.matrix:
            if not re.fullmatch(r"\w[\w .+-]{0,59}", model):
                raise UsageError(f"`matrix` names {model[:60]!r}, which is not a GPU model.")
            models.setdefault(gpu_key(model), model)
        return list(models.values()) or [""]

    def _make_plan(self, model: str) -> Plan:
        job, provider, settings = self._job, self.provider, self.settings
        files, options = dict(job.request.files), job.request.options
        if options.only_failed:
            failed = {nodeid.partition("::")[0] for nodeid in job.request.last_failed()}
            files = {name: file for name, file in files.items() if name in failed} or files
        gpu = model or (settings.type[0] if len(settings.type) == 1 else None)
        durations = {
            **(job.baseline.durations(files, gpu) if job.baseline else {}),
            **load_history(job.request.cache, provider.name, gpu).durations,
        }
        shards = 1 if options.collect_only or job.has_one_worker else settings.shards
        if options.debugger:
            shards = shards or 1  # Any other would bill while it waits for its turn at the prompt.
        size = self.gpus_per_worker(settings.count) or settings.count
        picks_tests = any("::" in argument for argument in job.layout.args)
        return make_plan(
            files,
            durations,
            shards or provider.traits.usual_machines,
            provider.traits.typical_boot,
            provider.traits.most_auto_shards,
            workers=max(1, settings.workers) * max(1, settings.count // size),
            narrowed=bool(options.keyword or options.only_failed or picks_tests),
        )

    def offers(self, kind: MachineSpec) -> list[Offer]:
        settings, needs, model = self.settings, kind.needs, kind.variant.model
        if not model and needs == NO_REQUIREMENTS:
            return with_history(self.provider.offers(), self.provider)
        narrowed = dataclasses.replace(
            settings,
            type=(model,) if model else settings.type,
            vram=max(settings.vram, needs.vram),
            count=max(settings.count, needs.gpus),
            capability=max(settings.capability or 0, needs.capability) or None,
        )
        offers = self.provider.offers_for(narrowed, self.recipe.workload)
        if model and not all(offer.gpu for offer in offers):
            raise UsageError(
                f"Provider {self.provider.name} names no GPU models. Leave out `matrix`"
            )
        return with_history(offers, self.provider)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        provider = self._job.provider
        # A new copy each time, which knows what the run's provider has learned meanwhile.
        if self.name:
            provider = provider.copy_with(self.settings, self.recipe.workload)
        return provider.launch(offer, launch)

    def cuda_needs(self) -> CudaNeeds:
        """What the image and the project's packages need of a host's driver and GPU."""
        if images := self.provider.traits.images:
            return platform_for(images, self.settings, self.recipe.workload).needs
        return CudaNeeds()
