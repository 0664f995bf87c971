"""`remotegpu doctor`: checks what a run needs, and says how to mend what is missing."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..core.model import Instance, Status
from ..engine.reap import find_machines, reap_command
from ..errors import USAGE, ProviderError, RemoteGpuError
from ..job.source import choose_link
from ..project.git import git
from ..project.recipe import prepare_for_project_here
from ..providers import load_provider
from ..providers.base import Provider
from ..providers.ssh import SshProvider
from ..providers.vast import VastProvider
from ..providers.vast.api import VastApi
from ..providers.vast_serverless import VastServerlessProvider
from ..settings import load_settings
from ..text import Masker, abbreviate, count, dollars, make_safe
from .listing import print_listing

Finding = tuple[str, str, str]
_OK, _WARNING, _PROBLEM = "ok", "warning", "problem"


def _programs(provider: Provider) -> Iterator[Finding]:
    """What each link needs here. A lack is a problem only if no other link may be used."""
    link = provider.settings.link
    usable = provider.links if link == "auto" else (link,)
    if "ssh" in usable and provider.rents:
        if all(map(shutil.which, ("ssh", "ssh-keygen"))):
            yield "ssh", _OK, "ssh and ssh-keygen are installed"
        else:
            advice = "missing, and the ssh link needs it. Install the OpenSSH client"
            yield "ssh", _WARNING if "logs" in usable else _PROBLEM, advice
    if "logs" in usable:
        needed = _PROBLEM if usable == ("logs",) else _WARNING
        if not shutil.which("git"):
            yield "git", needed, "missing, and the logs link needs it. Install git"
        elif provider.settings.repo or git(Path.cwd(), "remote"):
            yield "git", _OK, "there is a remote for machines to clone"
        else:
            advice = "no repository with a remote here; the logs link needs one. Push it"
            yield "git", needed, advice


def _account(provider: Provider) -> Iterator[Finding]:
    try:
        credit = provider.check_access()
        abandoned = sum(found.abandoned for found in find_machines(provider))
    except RemoteGpuError as error:
        yield "key" if provider.rents else "access", _PROBLEM, str(error)
    else:
        yield "key", _OK, "accepted" if provider.rents else f"{provider.name} needs none"
        if isinstance(provider, SshProvider):
            yield from _hosts(provider)
        if isinstance(provider, VastProvider | VastServerlessProvider):
            yield from _saved_variables(provider.api)
        yield from (("caution", _WARNING, text) for text in provider.cautions)
        budget = provider.settings.budget
        if credit is not None and credit < budget:
            advice = f"{dollars(credit)}, less than the budget of {dollars(budget)}. Add credit"
            yield "credit", _WARNING if credit > 0 else _PROBLEM, advice
        elif credit is not None:
            yield "credit", _OK, dollars(credit)
        if abandoned:
            advice = f"{count(abandoned, 'machine')} still billing. Run `{reap_command(provider)}`"
            yield "leftovers", _PROBLEM, advice
    if provider.needs_sweeping:
        try:
            offers = provider.offers()
        except RemoteGpuError as error:
            yield "offers", _PROBLEM, str(error)
        else:
            cheapest = min(offer.price_per_hour for offer in offers)
            price = f"from ${cheapest:.3f}/h" if provider.priced else "without prices"
            found = count(len({offer.flavor for offer in offers}), "offer")
            yield "offers", _OK, f"{found}, {price}" if provider.rents else found


def _saved_variables(api: VastApi) -> Iterator[Finding]:
    with contextlib.suppress(ProviderError):  # The key may lack the right to see them.
        if names := api.saved_variables():
            advice = (
                f"Vast gives the account's saved {abbreviate(names)} to every machine, where the "
                "host and the tests can read them. Remove any secret among them in Vast's settings"
            )
            yield "variables", _WARNING, make_safe(advice)


def _hosts(provider: Provider) -> Iterator[Finding]:
    """Log in to each of the user's own hosts, as a run would."""
    probe = "import sys; sys.exit(sys.version_info < (3, 9) and 'its Python is older than 3.9')"
    for offer in provider.offers():
        instance = Instance(offer.id, "", Status.RUNNING, offer.host)
        command = provider.routes(instance, probe, None)[0].command
        try:
            done = subprocess.run(command, input=b"", capture_output=True, timeout=30)
            trouble = done.returncode and (done.stderr.decode(errors="replace").strip() or "failed")
        except subprocess.TimeoutExpired:
            trouble = "no answer in 30 s"
        advice = f"{trouble}. Make `ssh {offer.host} python3 -V` work without a question"
        yield (offer.host, _PROBLEM, advice) if trouble else (offer.host, _OK, "can be reached")


def doctor(options: argparse.Namespace) -> int:
    provider = None
    try:
        provider = load_provider(load_settings(options, os.environ, Path.cwd()))
        provider.refuse_unsupported()
        choose_link(provider)
        prepare_for_project_here(provider)
    except RemoteGpuError as error:
        findings = [("settings", _PROBLEM, line.strip()) for line in str(error).splitlines()]
    else:
        findings = [("settings", _OK, f"provider {provider.name}"), *_account(provider)]
        findings += _programs(provider)
    mask = Masker(provider.masked if provider else ())
    rows = [
        {"check": name, "result": result, "detail": mask(text)} for name, result, text in findings
    ]
    columns = {name: (name.title(), str) for name in ("check", "result", "detail")}
    print_listing(rows, columns, options.json, "")
    return USAGE if any(result == _PROBLEM for _, result, _ in findings) else 0
