"""The commands about offers and machines: offers, ps, reap and logs."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..accounts import command_for
from ..core import records
from ..core.decode import LOGS_ARTIFACT_BYTES, Validator
from ..core.fleet.labels import RunState
from ..core.model import Offer
from ..engine.reap import Found, end_machines, find_machines
from ..errors import INCOMPLETE, UsageError
from ..links.decoding import FrameDecoder, without_frames
from ..project.recipe import prepare_for_project_here
from ..providers import load_provider
from ..providers.base import Provider
from ..settings import load_settings
from ..text import count, dollars, format_duration, make_safe
from .account import account_settings, masking
from .listing import Columns, print_listing

_OFFER_COLUMNS: Columns = {
    "gpu": ("GPU", str),
    "offers": ("Offers", str),
    "price_per_hour": ("Cheapest", "${:.3f}/h".format),
    "vram_gb": ("Memory", "{:.0f} GB".format),
}
_MACHINE_COLUMNS: Columns = {
    "id": ("Id", str),
    "gpu": ("GPU", str),
    "status": ("Status", str),
    "age_s": ("Age", format_duration),
    "cost_usd": ("Cost", dollars),
    "run_state": ("Run", str),
    "left_s": ("Time left", format_duration),
    "project": ("Project", str),
    "label": ("Label", str),
}


def run(options: argparse.Namespace) -> int:
    try:
        provider = load_provider(load_settings(options, os.environ, Path.cwd()))
    except UsageError:
        if options.command == "offers":
            raise
        provider = load_provider(account_settings(options))
    commands = {"offers": offers, "ps": ps, "reap": reap, "logs": logs}
    with masking(provider):
        return commands[options.command](provider, options)


def _command(name: str, provider: Provider) -> str:
    return f"`{command_for(name, provider.settings.for_report())}`"


def offers(provider: Provider, options: argparse.Namespace) -> int:
    prepare_for_project_here(provider)
    by_model: defaultdict[str, list[Offer]] = defaultdict(list)
    for offer in sorted(provider.offers(), key=lambda offer: offer.price_per_hour):
        by_model[offer.gpu or "any"].append(offer)
    rows = [
        {
            "gpu": gpu,
            "offers": len({offer.flavor for offer in found}),
            "price_per_hour": provider.traits.known_price(found[0].price_per_hour),
            "vram_gb": round(found[0].vram_gb) or None,
        }
        for gpu, found in by_model.items()
    ]
    print_listing(rows, _OFFER_COLUMNS, options.json, "No offers.")
    return 0


def _row(found: Found, provider: Provider) -> dict[str, Any]:
    instance, now = found.instance, provider.now()
    price = provider.traits.known_price(instance.price_per_hour)
    age = None if instance.created_at is None else max(0.0, now - instance.created_at)
    kept = found.kept
    return {
        "id": instance.id,
        "gpu": instance.gpu or (kept.offer.gpu if kept else ""),
        "status": instance.status.value,
        "age_s": age and round(age),
        "price_per_hour": price,
        "cost_usd": None if age is None or price is None else round(price * age / 3600, 6),
        "run": found.label.run,
        "run_state": found.run_state.value,
        "expires": found.label.expires,
        "label": found.label.text,
        "project": kept.root if kept else None,
        "left_s": round(kept.until - now) if kept and kept.until > now else None,
    }


def _nothing(provider: Provider, words: str) -> str:
    hint = " It rents none; for another's machines, add --provider=vast or the like."
    return (
        f"{words} on provider {provider.name}.{'' if provider.traits.outlives_controller else hint}"
    )


def ps(provider: Provider, options: argparse.Namespace) -> int:
    rows = [_row(found, provider) for found in find_machines(provider)]
    print_listing(rows, _MACHINE_COLUMNS, options.json, _nothing(provider, "No machines"))
    return 0


def reap(provider: Provider, options: argparse.Namespace) -> int:
    if options.kept == "":
        raise UsageError("--kept= names no folder. For all kept machines, leave out the `=`.")
    if options.label is not None and not options.label.strip():
        raise UsageError("--label is empty. To destroy all of this tool's machines, use --all.")
    machines, root = find_machines(provider), None
    if options.label:
        chosen = [found for found in machines if found.label.text == options.label.strip()]
    elif isinstance(options.kept, str) and not options.all:
        root = str(Path(options.kept).expanduser().resolve())
        kept_ones = (found for found in machines if found.run_state is RunState.KEPT)
        chosen = [found for found in kept_ones if found.kept and found.kept.root == root]
    else:
        chosen = [
            found
            for found in machines
            if found.abandoned or options.all or (options.kept and found.run_state is RunState.KEPT)
        ]
    instances = [found.instance for found in chosen]
    left = instances if options.dry_run else end_machines(provider, chosen)
    kept = "would destroy" if options.dry_run else "NOT DESTROYED"
    rows = [
        {**_row(found, provider), "result": kept if found.instance in left else "destroyed"}
        for found in chosen
    ]
    columns = {**_MACHINE_COLUMNS, "result": ("Result", str)}
    words = (
        f"No machine is kept for a project whose root is {root}" if root else "Nothing to destroy"
    )
    print_listing(rows, columns, options.json, _nothing(provider, words))
    if len(machines) > len(chosen) and not options.json and not options.label:
        spared = count(len(machines) - len(chosen), "machine")
        listing = _command("ps", provider)
        whose = "of other runs or projects" if root else "whose run may be alive, or has kept it"
        print(f"Spared {spared} {whose}; see {listing}.")
    if left and not options.dry_run:
        ids = ", ".join(each.id for each in left)
        is_plain = not (options.kept or options.all or options.label)
        again = _command("reap", provider) if is_plain else "this command"
        advice = f"Run {again} again, or end them at the provider."
        print(f"remotegpu: not confirmed destroyed: {ids}. {advice}", file=sys.stderr)
        return INCOMPLETE
    return 0


def _readable(log: str) -> Iterator[str]:
    """The log's own lines, then what its frames say, as far as its tail reaches."""
    yield from without_frames(log)
    validator = Validator("<project>", str, LOGS_ARTIFACT_BYTES)
    decoder, results = FrameDecoder(), 0
    for record in map(validator.read, decoder.feed(log)):
        match record:
            case records.Phase(name):
                yield f"phase: {name}"
            case records.Failed() | records.Output() | records.Note():
                yield record.text.rstrip()
            case records.Result():
                results += 1
                yield from (r.traceback.rstrip() for r in record.reports if r.traceback)
            case records.Ended(status={"stop": {"text": str(text)}}):
                yield text.rstrip()
            case records.End():
                yield "The agent has finished."
    if results:
        yield f"{count(results, 'test')} reported."
    if decoder.has_gap:
        yield "Part of the journal is missing from this log, so what follows it is not shown."


def logs(provider: Provider, options: argparse.Namespace) -> int:
    if options.machine not in (found.instance.id for found in find_machines(provider)):
        listing = _command("ps", provider)
        raise UsageError(f"This tool has no machine {options.machine}. See {listing}.")
    lines = [make_safe(line) for line in _readable(provider.read_log(options.machine))]
    print(json.dumps(lines, indent=2) if options.json else "\n".join(lines))
    return 0
