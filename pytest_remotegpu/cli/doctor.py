"""`remotegpu doctor`: checks what a run needs, and says how to mend what is missing."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from ..engine.reap import find_machines, reap_command
from ..errors import USAGE, ProviderError, RemoteGpuError
from ..job.source import choose_link
from ..project.git import git
from ..project.recipe import prepare_for_project_here
from ..providers import Finding, Provider, load_provider
from ..settings import load_settings
from ..text import Masker, count, dollars, make_safe
from .listing import print_listing


def _programs(provider: Provider) -> Iterator[Finding]:
    """What each link needs here. A missing program is a problem only if no other link will do."""
    traits, link = provider.traits, provider.settings.link
    usable = traits.links if link == "auto" else (link,)
    if "ssh" in usable and traits.needs_ssh_key:
        if all(map(shutil.which, ("ssh", "ssh-keygen"))):
            yield Finding("ssh", "ok", "ssh and ssh-keygen are installed")
        else:
            advice = "missing, and the ssh link needs it. Install the OpenSSH client"
            yield Finding("ssh", "warning" if "logs" in usable else "problem", advice)
    if "logs" in usable:
        if not shutil.which("git"):
            advice = "missing, and the logs link needs it. Install git"
        elif not (provider.settings.repo or git(Path.cwd(), "remote")):
            advice = "no repository with a remote here; the logs link needs one. Push it"
        else:
            yield Finding("git", "ok", "there is a remote for machines to clone")
            return
        yield Finding("git", "problem" if usable == ("logs",) else "warning", advice)


def _account(provider: Provider) -> Iterator[Finding]:
    has_key = bool(provider.key_variables) or provider.traits.billed
    try:
        credit = provider.check_access()
        abandoned = sum(found.abandoned for found in find_machines(provider))
    except RemoteGpuError as error:
        yield Finding("key" if has_key else "access", "problem", str(error))
        return
    yield Finding("key", "ok", "accepted" if has_key else f"{provider.name} needs none")
    try:
        yield from provider.diagnose()
    except RemoteGpuError as error:
        yield Finding(provider.name, "problem", str(error))
    yield from (Finding("caution", "warning", text) for text in provider.cautions)
    budget = provider.settings.budget
    if credit is not None and credit < budget:
        advice = f"{dollars(credit)}, less than the budget of {dollars(budget)}. Add credit"
        yield Finding("credit", "warning" if credit > 0 else "problem", advice)
    elif credit is not None:
        yield Finding("credit", "ok", dollars(credit))
    if abandoned:
        advice = f"{count(abandoned, 'machine')} still billing. Run `{reap_command(provider)}`"
        yield Finding("leftovers", "problem", advice)


def _offers(provider: Provider) -> Finding:
    try:
        offers = provider.offers()
    except RemoteGpuError as error:
        return Finding("offers", "problem", str(error))
    found = count(len({offer.flavor for offer in offers}), "offer")
    cheapest = provider.traits.known_price(min(offer.price_per_hour for offer in offers))
    if cheapest is None:
        found += ", without prices"
    elif cheapest:
        found += f", from ${cheapest:.3f}/h"
    return Finding("offers", "ok", found)


def _settings(provider: Provider) -> Finding:
    own = (
        f"{each.name}={value}"
        for each in provider.own_settings
        if not each.secret and (value := provider.settings[each])
    )
    return Finding("settings", "ok", ", ".join([f"provider {provider.name}", *own]))


def doctor(options: argparse.Namespace) -> int:
    provider = None
    try:
        provider = load_provider(load_settings(options, os.environ, Path.cwd()))
        provider.refuse_unsupported()
        choose_link(provider)
        prepare_for_project_here(provider)
    except RemoteGpuError as error:
        check = "key" if isinstance(error, ProviderError) else "settings"
        findings = [Finding(check, "problem", line.strip()) for line in str(error).splitlines()]
    else:
        findings = [_settings(provider), *_account(provider)]
        findings += [_offers(provider)] if provider.traits.outlives_controller else []
        findings += _programs(provider)
    mask = Masker(provider.masked if provider else ())
    rows = [{**asdict(each), "detail": make_safe(mask(each.detail))} for each in findings]
    columns = {name: (name.title(), str) for name in ("check", "result", "detail")}
    print_listing(rows, columns, options.json, "")
    return USAGE if any(each.result == "problem" for each in findings) else 0
