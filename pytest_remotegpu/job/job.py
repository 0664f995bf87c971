"""Everything about a run that can be settled, or refused, before a machine is rented."""

from __future__ import annotations

import os
from pathlib import Path

from ..core.fleet.labels import LONGEST_TEXT
from ..core.model import Limits
from ..core.shards.base import Policy
from ..core.shards.rechecks import RecheckPolicy
from ..errors import UsageError
from ..project.metadata import nearest_project
from ..project.tox import read_tox
from ..providers.base import Provider, Workload
from ..results.baseline import Baseline
from ..state.durations import load_history
from .layout import Layout, refuse_missing_paths
from .output_files import OutputPlan
from .profile import MOST_ENTRIES, Profile, settings_by_profile
from .request import Request
from .snapshots import SnapshotPlan
from .source import Source
from .unsent import sources_of_tests
from .variables import UnsentVariables


class Job:
    def __init__(
        self,
        request: Request,
        provider: Provider,
        secrets: dict[str, str],
        source: type[Source] = Source,
    ) -> None:
        self.request = request
        self.provider = provider
        self.settings = settings = provider.settings
        self.arguments = arguments = request.arguments
        if not settings.label.isprintable() or len(settings.label) > LONGEST_TEXT:
            raise UsageError(f"`label` must be one line of at most {LONGEST_TEXT} characters.")
        provider.refuse_unsupported()
        in_place = provider.traits.in_place
        for pattern in settings.artifacts:
            if pattern.startswith("/") or os.path.isabs(pattern) or ".." in pattern.split("/"):
                raise UsageError(f"`artifacts` must lie inside the current folder: {pattern}")
        for pattern in settings.sync_back:
            if ".." in pattern.split("/"):
                raise UsageError(f"`sync-back` takes paths from `root`, without `..`: {pattern}")
        if not settings.ref and not settings.repo:
            refuse_missing_paths(request, in_place)
        by_profile = settings_by_profile(settings, in_place)
        self.layout = layout = Layout(request, settings, in_place)
        self.outputs = outputs = OutputPlan(
            arguments.output_files, settings.artifacts, layout.here, request.cache
        )
        layout.add_outputs(outputs.leftovers)
        self.source = source(provider, layout)
        if what := self._what_needs_a_live_link():
            self.source.insist_on_live_link(what)
        self.snapshots = SnapshotPlan(request, settings)
        self.has_one_worker = bool(
            arguments.command or outputs.needs_one_worker or self.snapshots.needs_one_worker
        )
        self.project = nearest_project(layout.project_search_start(), layout.root)
        self.last_gpu = load_history(request.cache, provider.name).gpu
        self.baseline = Baseline(Path(settings.baseline)) if settings.baseline else None
        self.profiles = {
            name: Profile(self, name, own, secrets) for name, own in by_profile.items()
        }
        if settings.profiles:
            provider.prepare(Workload())  # Each profile has prepared only its own copy.
        profiles = self.profiles.values()
        self.plans = {variant: plan for each in profiles for variant, plan in each.plans.items()}
        if len(self.plans) > MOST_ENTRIES:
            raise UsageError(f"A matrix has at most {MOST_ENTRIES} entries. Split the run.")

        sources = [] if arguments.command else sources_of_tests(request, layout)
        self.notices = [*provider.cautions, *self.source.notices(sources), *outputs.notices]
        self.notices += self.snapshots.notices(in_place)
        self.notices += dict.fromkeys(notice for each in profiles for notice in each.notices)
        tox = read_tox(self.project).variables
        sent = {name for each in profiles for name in each.variables}
        self.unsent_variables = UnsentVariables(sent, tox, provider.secrets)
        if not in_place:
            uses_tox = any(each.recipe.uses_tox for each in profiles)
            self.notices += self.unsent_variables.notices(sources, uses_tox)
        if self.baseline:
            self.notices += self.baseline.notices
        options = request.options
        self.policy = Policy(
            isolate="none" if arguments.command else settings.isolate,
            maxfail=options.maxfail,
            collect_only=options.collect_only,
            despite_collection_errors=options.despite_collection_errors,
            artifacts=bool(settings.artifacts),
            sync_back=bool(settings.sync_back) and not in_place,
            debugger=self.source.live and not (arguments.command or options.is_detached),
            coverage=options.coverage,
            reruns=settings.reruns,
            rechecks=self._recheck_policy(),
        )

    def _recheck_policy(self) -> RecheckPolicy | None:
        """None without earlier results, or where a second run would spoil the first one's files."""
        baseline, traits = self.baseline, self.provider.traits
        if not (baseline and baseline.report["tests"]) or self.arguments.command:
            return None
        if self.outputs.files or self.settings.sync_back:
            return None
        is_new = baseline.newness(self.request.options.junit_prefix)
        return RecheckPolicy(is_new, may_rent=traits.billed, has_one_host=traits.in_place)

    def _what_needs_a_live_link(self) -> str | None:
        features = {
            "`keep`": self.settings.keep,
            "`remotegpu exec`": self.arguments.command,
            "`sync-back`": self.settings.sync_back,
            "`cache`": self.settings.cache,
            self.request.options.debugger: self.request.options.debugger,
        }
        return next((name for name, is_used in features.items() if is_used), None)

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
            reuse=traits.reuse_window,
        )
