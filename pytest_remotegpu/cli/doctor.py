"""`remotegpu doctor`: checks what a run needs, and says how to mend what is missing."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..controller.sweep import find_machines
from ..core.model import Instance, Status
from ..core.text import Masker, count, dollars
from ..errors import USAGE, RemoteGpuError
from ..project.git import git
from ..project.recipe import prepare_for_project_here
from ..providers import load_provider
from ..providers.base import Provider
from ..settings import load_settings
from .tables import print_listing

Finding = tuple[str, str, str]
_OK, _WARNING, _PROBLEM = "ok", "warning", "problem"


def _programs(provider: Provider | None) -> Iterator[Finding]:
    link = provider.settings.link if provider else "auto"
    if all(map(shutil.which, ("ssh", "ssh-keygen"))):
        yield "ssh", _OK, "ssh and ssh-keygen are installed"
    else:
        advice = "missing, so only the logs link can work. Install the OpenSSH client"
        yield "ssh", _PROBLEM if link == "ssh" else _WARNING, advice
    needed = _PROBLEM if link == "logs" else _WARNING
    if not shutil.which("git"):
        yield "git", needed, "missing, and the logs link needs it. Install git"
    elif not git(Path.cwd(), "remote"):
        yield "git", needed, "no repository with a remote here; the logs link needs one. Push it"
    else:
        yield "git", _OK, "this is a repository with a remote"


def _account(provider: Provider) -> Iterator[Finding]:
    try:
        credit = provider.check_access()
        abandoned = sum(found.abandoned for found in find_machines(provider))
    except RemoteGpuError as error:
        yield "key", _PROBLEM, str(error)
    else:
        yield "key", _OK, "accepted" if provider.rents else f"{provider.name} needs none"
        if not provider.rents and not provider.in_place:
            yield from _hosts(provider)
        budget = provider.settings.budget
        if credit is not None and credit < budget:
            advice = f"{dollars(credit)}, less than the budget of {dollars(budget)}. Add credit"
            yield "credit", _WARNING if credit > 0 else _PROBLEM, advice
        elif provider.rents:
            yield "credit", _OK, "the key may not read it" if credit is None else dollars(credit)
        if abandoned:
            advice = f"{count(abandoned, 'machine')} still billing. Run `remotegpu reap`"
            yield "leftovers", _PROBLEM, advice
    if provider.rents:
        try:
            offers = provider.offers()
        except RemoteGpuError as error:
            yield "offers", _PROBLEM, str(error)
        else:
            cheapest = min(offer.price_per_hour for offer in offers)
            yield "offers", _OK, f"{count(len(offers), 'offer')}, from ${cheapest:.3f}/h"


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
        prepare_for_project_here(provider)
    except RemoteGpuError as error:
        findings = [("settings", _PROBLEM, str(error))]
    else:
        findings = [("settings", _OK, f"provider {provider.name}"), *_account(provider)]
    findings += _programs(provider)
    mask = Masker(provider.secrets if provider else ())
    rows = [
        {"check": name, "result": result, "detail": mask(text)} for name, result, text in findings
    ]
    columns = {name: (name.title(), str) for name in ("check", "result", "detail")}
    print_listing(rows, columns, options.json, "")
    return USAGE if any(result == _PROBLEM for _, result, _ in findings) else 0
