"""What a run is about to do: its opening lines, and the whole of a dry run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..core.fleet.budget import worst_cost_of
from ..core.fleet.offers import shortlist
from ..core.model import MachineSpec, Offer
from ..core.shards.autoscale import most_machines
from ..core.shards.plan import Plan, pin_files
from ..errors import NoOffers
from ..project.worktree import megabytes
from ..protocol.ids import shard_of
from ..text import count, dollars, format_duration
from .job import Job
from .profile import Profile


def opening_lines(job: Job) -> Iterator[str]:
    plan, provider, settings = next(iter(job.plans.values())), job.provider, job.settings
    shards = sum(_shards(job, each) for each in job.plans.values())
    money = _about_the_money(job, plan) if provider.traits.billed else ""
    files = "a command" if job.arguments.command else count(len(plan.weights), "test file")
    yield f"{provider.name}, {files}, {count(shards, 'shard')}{money}"
    if any(job.plans):
        yield f"matrix: {('; ' if settings.profiles else ', ').join(map(str, job.plans))}"
    profiles = [(f"{name}: " if name else "", each) for name, each in job.profiles.items()]
    for prefix, profile in profiles:
        if profile.provider.image:
            yield f"{prefix}image: {profile.provider.image}"
    yield from _source(job)
    for prefix, profile in profiles:
        if profile.recipe.install or not job.source.in_place:
            origin = " (detected)" if profile.settings.install is None else ""
            yield f"{prefix}install{origin}: {profile.recipe.install or 'nothing'}"


def _about_the_money(job: Job, plan: Plan) -> str:
    settings, reason = job.settings, f" ({plan.reason})" if plan.reason else ""
    if job.provider.traits.priced:
        return f"{reason}, budget {dollars(settings.budget)}"
    return (
        f"{reason}, no prices: only the timeout of {format_duration(settings.timeout)} bounds the "
        "bill (set `rate` for a budget)"
    )


def _source(job: Job) -> Iterator[str]:
    tree, commit = job.source.tree, job.source.commit
    if tree:
        yield f"upload: {tree.root} ({count(len(tree.files), 'file')}, {megabytes(tree.size)})"
    elif commit:
        yield f"source: commit {commit.sha[:10]} of {commit.repo}; results over logs"


def _shards(job: Job, plan: Plan) -> int:
    """The logs link divides whole files, and cannot add machines later."""
    return plan.shards if job.source.live else max(1, min(plan.most_shards, len(plan.weights)))


def _choices_of_profile(job: Job, profile: Profile) -> Iterator[str]:
    origins, recipe = profile.settings.origins, profile.recipe
    if profile.provider.image:
        yield f"image: {profile.provider.image}"
        yield f"  from: {origins.get('image', recipe.workload.reason)}"
    yield f"python: {recipe.interpreter.description}"
    yield f"install: {recipe.install or 'nothing'}"
    yield f"  from: {recipe.install_origin}"
    yield f"  runs in: {job.project.folder}"
    if profile.settings.build:
        yield f"build: {profile.settings.build}"
        yield f"  from: {origins['build']}"


def _choices(job: Job) -> Iterator[str]:
    """Each choice, and where it came from."""
    origins = job.settings.origins
    for name, profile in job.profiles.items():
        yield from [f"profile {name}:"] if name else ()
        yield from (f"  {line}" if name else line for line in _choices_of_profile(job, profile))
    yield from _source(job)
    if job.source.tree:
        found = "git's top level" if (job.layout.root / ".git").exists() else "pytest's rootdir"
        changes = [origins[name] for name in ("include", "exclude") if name in origins]
        yield f"  from: {', '.join([origins.get('root', found), *changes])}"
    elif job.source.commit:
        yield f"  from: {origins.get('ref', 'HEAD')}, {origins.get('repo', 'the detected remote')}"


def _division(job: Job, plan: Plan, offers: list[Offer], shards: int) -> Iterator[str]:
    pins = pin_files(plan.weights, shards)
    for shard in range(shards):
        files = [name for name in plan.weights if shard_of(name, shards, pins) == shard]
        yield ""
        yield f"shard {shard}: {count(len(files), 'file')}"
        yield from (f"  {name}" for name in files)
    if job.source.live and shards > 1:
        yield ""
        yield "Machines share one queue, so this division is only a forecast."
    if job.provider.traits.billed:
        yield ""
        for index, offer in enumerate(offers):
            role = f"shard {index}" if index < shards else "spare"
            yield f"{role:<9}{_described(offer)}"


def dry_run_lines(job: Job) -> Iterator[str]:
    """Raises NoOffers if nothing could be rented, or nothing for an entry of the matrix."""
    settings = job.settings
    yield next(opening_lines(job))
    yield from _choices(job)
    yield from job.notices
    chosen, lacking = [], []
    for variant, plan in job.plans.items():
        yield from ("", f"{variant}:") if variant else ()
        wanted = _shards(job, plan)
        try:
            demand = dataclasses.replace(plan.demand, machines=wanted, most=0)
            found = job.profiles[variant.profile].offers(MachineSpec(variant))
            offers = shortlist(found, demand, job.last_gpu)
        except NoOffers as error:
            lacking.append(f"{variant.profile}: {error}" if variant.profile else str(error))
            continue
        if plan.grows_to and offers:
            money = settings.budget / len(job.plans)
            most, why = most_machines(plan, offers, money, job.provider.traits.typical_boot)
            if most < wanted:
                wanted = most
                yield f"Using {count(most, 'machine')}: {why}."
            if job.source.live and wanted < plan.grows_to:
                yield f"If the suite turns out long, machines are added, up to {plan.grows_to}."
        chosen += offers[:wanted]
        yield from _division(job, plan, offers, len(offers[:wanted]))
    if lacking:
        raise NoOffers(". ".join(lacking))
    if not job.provider.traits.billed:
        return
    yield ""
    machines, timeout = count(len(chosen), "machine"), format_duration(settings.timeout)
    if job.provider.traits.priced:
        full_time = sum(worst_cost_of(o, settings.timeout + (settings.keep or 0)) for o in chosen)
        yield (
            f"worst case: {dollars(min(full_time, settings.budget))} for {machines} "
            f"until the timeout of {timeout}; with replacements, at most the budget "
            f"of {dollars(settings.budget)}"
        )
    else:
        yield f"worst case: {machines} for {timeout}, at your own price"
    yield "This was a dry run: nothing was rented."


def _described(offer: Offer) -> str:
    facts = [
        f"{offer.count} x {offer.gpu}" if offer.count > 1 else offer.gpu,
        offer.vram_gb and f"{offer.vram_gb:.0f} GB",
        offer.price_per_hour and f"${offer.price_per_hour:.3f}/h",
        offer.transfer_usd and f"about {dollars(offer.transfer_usd)} of transfer",
        offer.boot_s and f"about {format_duration(offer.boot_s)} to boot",
    ]
    return f"offer {offer.flavor}: {', '.join(str(fact) for fact in facts if fact)}"
