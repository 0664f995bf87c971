"""Everything about a run that can be settled, or refused, before a machine is rented."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

from ..core.fleet.labels import LONGEST_TEXT
from ..core.model import Limits, MachineSpec, Offer
from ..core.shards.base import Policy
from ..core.shards.plan import Plan, make_plan
from ..errors import UsageError
from ..project.metadata import nearest_project
from ..project.recipe import make_recipe
from ..project.tox import read_tox
from ..providers.base import Provider
from ..providers.cuda import CudaNeeds
from ..providers.images import platform_for
from ..registry import withheld_variables
from ..results.baseline import Baseline
from ..state.durations import load_history
from ..state.hosts import with_history
from ..values import gpu_key
from .layout import Layout, refuse_missing_paths
from .output_files import OutputPlan
from .preloading import modules_to_preload
from .request import Request
from .source import Source
from .unsent import sources_of_tests
from .variables import UnsentVariables

_MOST_MODELS = 16


def named_variables(
    entries: tuple[str, ...], setting: str, keys: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals and name not in os.environ:
            raise UsageError(f"`{setting}` names {name}, which is not set here. Set it.")
        variables[name] = value if equals else os.environ[name]
        if name in withheld_variables() or any(key in variables[name] for key in keys):
            raise UsageError(f"{name} is an account key, which no machine gets. Take it out.")
    return variables


class Job:
    def __init__(self, request: Request, provider: Provider, secrets: dict[str, str]) -> None:
        self.request = request
        self.provider = provider
        self.settings = settings = provider.settings
        self.arguments = arguments = request.arguments
        if not settings.label.isprintable() or len(settings.label) > LONGEST_TEXT:
            raise UsageError(f"`label` must be one line of at most {LONGEST_TEXT} characters.")
        provider.refuse_unsupported()
        in_place = provider.traits.in_place
        for pattern in settings.artifacts:
            if os.path.isabs(pattern) or ".." in pattern.split("/"):
                raise UsageError(f"`artifacts` must lie inside the current folder: {pattern}")
        if not settings.ref and not settings.repo:
            refuse_missing_paths(request, in_place)
        self.variables = {**named_variables(settings.env, "env", provider.secrets), **secrets}
        self.layout = layout = Layout(request, settings, in_place)
        self.outputs = outputs = OutputPlan(
            arguments.output_files, settings.artifacts, layout.here, request.cache
        )
        layout.outputs.update(outputs.leftovers)
        self.has_one_worker = bool(arguments.command) or outputs.needs_one_worker
        self.source = Source(provider, layout)
        if not self.source.live and (settings.keep or arguments.command):
            what = "`keep`" if settings.keep else "`remotegpu exec`"
            raise UsageError(f"{what} needs a live link, and this run would use the logs link.")
        self.source.may_fall_back &= not (settings.keep or arguments.command)
        self.project = nearest_project(layout.project_search_start(), layout.root)
        self.recipe = make_recipe(self.project, layout.root, settings, provider)
        provider.prepare(self.recipe.workload)

        self.preload = modules_to_preload(
            settings, request.rootdir, request.files, self.recipe.frameworks_used
        )
        sources = [] if arguments.command else sources_of_tests(request, layout)
        self.notices = [*provider.cautions, *self.source.notices(sources), *self.recipe.notices]
        self.notices += outputs.notices
        tox = read_tox(self.project).variables
        self.unsent_variables = UnsentVariables(self.variables, tox, provider.secrets)
        if not in_place:
            self.notices += self.unsent_variables.notices(sources, self.recipe.uses_tox)
        self.last_gpu = load_history(request.cache, provider.name).gpu
        self.baseline = Baseline(Path(settings.baseline)) if settings.baseline else None
        if self.baseline:
            self.notices += self.baseline.notices
        self.plans = {model: self._make_plan(model) for model in self._models()}
        check = provider.traits.default_check if settings.check is None else settings.check
        self.check = None if check == "auto" else check
        self.checks_gpu = self.check != ""
        options = request.options
        self.policy = Policy(
            isolate="none" if arguments.command else settings.isolate,
            maxfail=options.maxfail,
            collect_only=options.collect_only,
            despite_collection_errors=options.despite_collection_errors,
            artifacts=bool(settings.artifacts),
            coverage=options.coverage,
            reruns=settings.reruns,
        )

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

    def offers(self, kind: MachineSpec) -> list[Offer]:
        settings, needs = self.settings, kind.needs
        if kind == MachineSpec():
            return with_history(self.provider.offers(), self.provider)
        narrowed = dataclasses.replace(
            settings,
            type=(kind.model,) if kind.model else settings.type,
            vram=max(settings.vram, needs.vram),
            count=max(settings.count, needs.gpus),
            capability=max(settings.capability or 0, needs.capability) or None,
        )
        offers = self.provider.offers_for(narrowed, self.recipe.workload)
        if kind.model and not all(offer.gpu for offer in offers):
            raise UsageError(
                f"Provider {self.provider.name} names no GPU models. Leave out `matrix`"
            )
        return with_history(offers, self.provider)

    def cuda_needs(self) -> CudaNeeds:
        """What the image and the project's packages need of a host's driver and GPU."""
        if images := self.provider.traits.images:
            return platform_for(images, self.settings, self.recipe.workload).needs
        return CudaNeeds()

    def limits(self, budget: float) -> Limits:
        settings, traits = self.settings, self.provider.traits
        # A local agent ends when its pipe closes, and may be suspended with us.
        lease = settings.timeout if traits.in_place else settings.lease
        return Limits(
            budget,
            settings.timeout,
            settings.boot_timeout,
            lease,
            settings.poll,
            settings.retries,
            traits.typical_boot,
            settings.keep or 0.0,
            hedges=traits.may_hedge,
        )

    def _make_plan(self, model: str) -> Plan:
        files, options = dict(self.request.files), self.request.options
        if options.only_failed:
            failed = {nodeid.partition("::")[0] for nodeid in self.request.last_failed()}
            files = {name: file for name, file in files.items() if name in failed} or files
        provider, settings = self.provider, self.settings
        gpu = model or (settings.type[0] if len(settings.type) == 1 else None)
        durations = {
            **(self.baseline.durations(files, gpu) if self.baseline else {}),
            **load_history(self.request.cache, provider.name, gpu).durations,
        }
        shards = 1 if options.collect_only or self.has_one_worker else self.settings.shards
        picks_tests = any("::" in argument for argument in self.layout.args)
        return make_plan(
            files,
            durations,
            shards or provider.traits.usual_machines,
            provider.traits.typical_boot,
            provider.traits.most_auto_shards,
            workers=max(1, settings.workers) * settings.count,
            narrowed=bool(options.keyword or options.only_failed or picks_tests),
        )
