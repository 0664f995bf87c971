"""Finds this tool's machines in an account, and destroys abandoned ones."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..accounts import command_for
from ..core.fleet.labels import Label, RunState, parse_label, run_state
from ..core.model import Instance
from ..errors import KeyRefused, ProviderError
from ..providers.base import Provider
from ..state.ledger import recorded_runs
from ..state.spending import end_billing
from ..state.warm_pool import has_unreadable_record, kept_machines

_ROUNDS = 4
_LISTING_LAG_S = 2.0


@dataclass(frozen=True)
class Found:
    instance: Instance
    label: Label
    run_state: RunState

    @property
    def abandoned(self) -> bool:
        return self.run_state.abandoned


def reap_command(provider: Provider) -> str:
    return command_for("reap", {**provider.settings.for_report(), "provider": provider.name})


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


def find_machines(provider: Provider) -> list[Found]:
    """Only machines with our label. All others in the account are somebody else's."""
    labelled = [(each, parse_label(each.label)) for each in provider.instances()]
    now = provider.now()
    runs = {run.id: run for run in recorded_runs(provider.account)}
    # Read after the ledger: a run writes its warm-pool records before it unlocks its ledger.
    kept = _states_of_kept(provider, {(each.id, each.label) for each, _ in labelled})
    found = []
    for instance, label in labelled:
        if label:
            run = runs.get(label.run)
            state = kept.get(instance.id) or run_state(label, now, run.alive if run else None)
            if state is RunState.ELSEWHERE and has_unreadable_record(provider.account, instance.id):
                state = RunState.KEPT
            found.append(Found(instance, label, state))
    for run in runs.values():
        if not run.alive and now > run.expires and all(f.label.run != run.id for f in found):
            run.forget()
    return found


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
