"""What the `remotegpu endpoint` commands do."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from pathlib import Path
from typing import Any

from ....cli.account import account_settings, masking
from ....cli.listing import Columns, print_listing
from ....engine.reap import destroy_confirmed, find_machines
from ....errors import INCOMPLETE, ProviderError, UsageError
from ....project.recipe import prepare_for_project_here
from ....settings import Settings, load_settings
from ....text import count, format_duration, make_safe
from ...vast import VastProvider
from ...vast.conditions import price_condition
from ...vast.search import number
from .. import ENDPOINT, VastServerlessProvider, endpoints
from ..api import ServerlessApi
from ..plan import Plan, least_of, search_text

_DEFAULT_WORKERS = 4
# Without a `max-price`, room for the cheapest offers to be taken by the time of a run.
_PRICE_HEADROOM = 1.25
_COLUMNS: Columns = {
    "name": ("Name", str),
    "gpu": ("GPU", str),
    "max_workers": ("Most workers", str),
    "max_price": ("Most each", "${:.3f}/h".format),
    "idle_s": ("Idle", format_duration),
    "running": ("Running", str),
    "stopped": ("Stopped", str),
    "price_per_hour": ("GPUs now", "${:.3f}/h".format),
}


def _settings(options: argparse.Namespace) -> Settings:
    if options.action == "create":
        settings = load_settings(options, os.environ, Path.cwd())
    else:
        settings = account_settings(options)
    return settings.with_values({ENDPOINT.name: options.name or settings[ENDPOINT]})


def run(options: argparse.Namespace) -> int:
    settings = _settings(options)
    provider, vast = VastServerlessProvider(settings), VastProvider(settings)
    with masking(provider, vast):
        if options.action == "list":
            return _list(provider.api, options.json)
        name = endpoints.checked_name(settings[ENDPOINT])
        if options.action == "create":
            return _create(provider, vast, name, options)
        return _delete(provider, vast, name, options.force)


def _make_plan(vast: VastProvider, options: argparse.Namespace) -> Plan:
    settings = vast.settings
    workers = options.max_workers or settings.shards or _DEFAULT_WORKERS
    cheapest = sorted(vast.offers(), key=lambda offer: offer.price_per_hour)[:workers]
    limit = price_condition(settings)
    usual = math.ceil(cheapest[-1].price_per_hour * _PRICE_HEADROOM * 100) / 100
    return Plan(
        image=vast.image,
        max_price=limit.value if limit else usual,
        transfer_usd=round(max(offer.transfer_usd for offer in cheapest), 4),
        idle_s=math.ceil(options.idle),
        max_workers=workers,
        types=list(settings.type),
        count=settings.count,
        least=least_of(settings, vast.platform.needs.driver),
        filters=list(settings.filter),
    )


def _create(
    provider: VastServerlessProvider, vast: VastProvider, name: str, options: argparse.Namespace
) -> int:
    if vast.settings.image_login:
        raise UsageError("An endpoint cannot keep an `image-login`. Use a public image.")
    if endpoints.find_endpoint(provider.api, name):
        raise UsageError(
            f"Endpoint {name} exists already. To change it, run "
            f"`remotegpu endpoint delete {name}` first."
        )
    prepare_for_project_here(vast)
    plan = _make_plan(vast, options)
    if not options.dry_run:
        search = search_text(vast.settings, vast.platform.needs, plan.max_price)
        endpoints.create_endpoint(provider.api, name, plan, search)
    most = plan.max_workers * plan.max_price
    lines = [
        f"{'Would create' if options.dry_run else 'Created'} endpoint {name}: up to "
        f"{count(plan.max_workers, 'worker')} ({plan.gpu}), each at most ${plan.max_price:.3f}/h.",
        f"Image: {plan.image}",
        f"After a run, Vast lets the workers idle for at least {format_duration(plan.idle_s)}, "
        f"at up to ${most:.3f}/h in all. Stopped ones bill for their disks, perhaps for hours.",
        f"Run on it: pytest --remote-gpu --remote-gpu-provider=vast-serverless "
        f"--remote-gpu-endpoint={name}",
        f"End all its billing: remotegpu endpoint delete {name}",
    ]
    print(make_safe("\n".join(lines[:3] if options.dry_run else lines)))
    return 0


def _delete(provider: VastServerlessProvider, vast: VastProvider, name: str, force: bool) -> int:
    api = provider.api
    endpoint = endpoints.find_endpoint(api, name)
    if not endpoint:
        print(f"The account has no endpoint {name}. See `remotegpu endpoint list`.")
        return 0
    endpoints.refuse_if_shared(api, endpoint)
    workers: set[str] = set()
    # A failure of either listing must not prevent the delete, which ends the bill.
    with contextlib.suppress(ProviderError):
        workers = {str(row["id"]) for row in api.workers(endpoint.id)}
        in_use = endpoint.plan and not force
        if in_use and (live := [each for each in find_machines(provider) if not each.abandoned]):
            raise UsageError(
                f"Endpoint {name} has {count(len(live), 'session')} whose run may be alive. "
                "Wait for that, or add --force."
            )
    workers.update(api.delete_endpoint(endpoint.id))
    try:
        stayed = [each for each in vast.instances() if each.id in workers] if workers else []
        left = [each.id for each in destroy_confirmed(vast, stayed)]
    except ProviderError:
        stayed, left = [], sorted(workers)
    print(f"Deleted endpoint {name}, with {count(len(workers) - len(left), 'worker')}.")
    if singly := [each.id for each in stayed if each.id not in left]:
        print(f"Vast had left these, which are destroyed now: {', '.join(singly)}.")
    if left:
        print(
            f"remotegpu: NOT CONFIRMED DESTROYED, and maybe still billing: {', '.join(left)}. "
            "Destroy these instances in Vast's console.",
            file=sys.stderr,
        )
    try:
        api.delete_template(endpoint.template_id)
    except ProviderError as error:
        print(make_safe(f"remotegpu: its template stays, at no cost: {error}."), file=sys.stderr)
    return INCOMPLETE if left else 0


def _list(api: ServerlessApi, as_json: bool) -> int:
    found = endpoints.own_endpoints(api)
    instances = api.instances() if found else []
    rows = []
    for endpoint in found:
        row: dict[str, Any] = {**dict.fromkeys(_COLUMNS), "name": endpoint.name, "id": endpoint.id}
        if plan := endpoint.plan:
            row |= {
                key: getattr(plan, key) for key in ("gpu", "max_workers", "max_price", "idle_s")
            }
        try:
            ids = {each["id"] for each in api.workers(endpoint.id)} if instances else set()
        except ProviderError as error:
            print(make_safe(f"remotegpu: {endpoint.name}: {error}."), file=sys.stderr)
        else:
            own = [each for each in instances if each.get("id") in ids]
            up = [each for each in own if str(each.get("intended_status")).strip() != "stopped"]
            price = round(sum(number(each, "dph_total") or 0.0 for each in up), 6)
            row.update(running=len(up), stopped=len(own) - len(up), price_per_hour=price)
        rows.append(row)
    print_listing(rows, _COLUMNS, as_json, "This tool has no endpoints in the account.")
    return 0
