"""Finds this tool's machines in an account, and destroys abandoned ones."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..accounts import command_for
from ..core.fleet.labels import Label, RunState, parse_label, run_state
from ..core.model import Instance
from ..errors import KeyRefused, ProviderError
from ..links.bundle import STREAM_LOADER, stream_program
from ..protocol.commands import Attach, Quit
from ..protocol.journal import dump
from ..providers.base import Provider, Route
from ..state.ledger import recorded_runs
from ..state.spending import end_billing, note_listing
from ..state.warm_pool import KeptMachine, has_unreadable_record, kept_machines

_ROUNDS = 4
_LISTING_LAG_S = 2.0
_CLEARING_S = 60.0


@dataclass(frozen=True)
class Found:
    instance: Instance
    label: Label
    run_state: RunState
    # Its record, if this computer has kept it.
    kept: KeptMachine | None = None

    @property
    def abandoned(self) -> bool:
        return self.run_state.abandoned


def reap_command(provider: Provider) -> str:
    return command_for("reap", {**provider.settings.for_report(), "provider": provider.name})


def reap_kept_command(provider: Provider, root: Path) -> str:
    """It ends only the machines that are kept for this project."""
    return f"{reap_command(provider)} --kept={shlex.quote(str(root))}"


def _states_of_kept(provider: Provider, listed: set[tuple[str, str]]) -> dict[str, RunState]:
    states = {}
    for kept in kept_machines(provider.account):
        if not kept.claim():
            states[kept.instance.id] = RunState.LIVE
        elif (kept.instance.id, kept.instance.label) in listed:
            states[kept.instance.id] = (
                RunState.KEPT if provider.now() < kept.until else RunState.DEAD
            )
            kept.release()
        else:
            kept.forget()
    return states


def instances_of(provider: Provider) -> list[Instance]:
    """On the user's own hosts, only our records tell of the machines that are kept."""
    if provider.traits.outlives_controller:
        return provider.instances()
    records = kept_machines(provider.account)
    return [each.instance for each in records if provider.now() < each.until]


def find_machines(provider: Provider) -> list[Found]:
    """Only machines with our label. All others in the account are somebody else's."""
    labelled = [(each, parse_label(each.label)) for each in instances_of(provider)]
    now = provider.now()
    runs = {run.id: run for run in recorded_runs(provider.account)}
    # Read after the ledger: a run writes its warm-pool records before it unlocks its ledger.
    kept = _states_of_kept(provider, {(each.id, each.label) for each, _ in labelled})
    records = {each.instance.id: each for each in kept_machines(provider.account)}
    found = []
    for instance, label in labelled:
        if label:
            run = runs.get(label.run)
            state = kept.get(instance.id) or run_state(label, now, run.alive if run else None)
            if state is RunState.ELSEWHERE and has_unreadable_record(provider.account, instance.id):
                state = RunState.KEPT
            found.append(Found(instance, label, state, records.get(instance.id)))
    for run in runs.values():
        if run.alive:
            continue
        note_listing(run.id, {each.label for each, _ in labelled}, time.time())
        if now > run.expires and all(f.label.run != run.id for f in found):
            run.forget()
    return found


def _clear_host(provider: Provider, kept: KeptMachine) -> bool:
    """An agent that finds no daemon, and may not start one, removes all that is ours."""
    start = Attach(detach=True, first=False, disposable=False, lease=0)
    for route in provider.connect(kept.instance, STREAM_LOADER, None):
        if isinstance(route, Route):
            given = stream_program(route.home, start) + dump(Quit(do="quit")) + b"\n"
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    route.command,
                    env=route.environment,
                    input=given,
                    capture_output=True,
                    timeout=_CLEARING_S,
                    check=True,
                )
                return True
    return False


def end_machines(provider: Provider, machines: Sequence[Found]) -> list[Instance]:
    """Returns those that are not confirmed to be gone."""
    if provider.traits.outlives_controller:
        return destroy_confirmed(provider, [found.instance for found in machines])
    left = []
    for found in machines:
        if found.kept and _clear_host(provider, found.kept):
            found.kept.forget()
        else:
            left.append(found.instance)
    return left


def destroy_confirmed(provider: Provider, instances: Sequence[Instance]) -> list[Instance]:
    """Destroys them, and returns those that no listing has confirmed to be gone."""
    left = _destroy_in_rounds(provider, list(instances))
    end_billing({each.label for each in instances if each not in left}, time.time())
    return left


def _destroy_in_rounds(provider: Provider, left: list[Instance]) -> list[Instance]:
    for round_number in range(_ROUNDS):
        ids = [each.id for each in left]
        # A bulk request may stop at its first failure, so later rounds send one id at a time.
        for batch in [[each] for each in ids] if round_number else [ids] if ids else []:
            try:
                provider.destroy(batch)
            except KeyRefused:
                return left
            except ProviderError:
                continue
        for pause in (0.0, _LISTING_LAG_S):
            if not left:
                return []
            time.sleep(pause)
            try:
                listed = {each.id for each in provider.instances([each.label for each in left])}
            except ProviderError:
                continue
            left = [each for each in left if each.id in listed]
    return left
