"""What the machines of a run have cost, and the lines that say so."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ...core.fleet.budget import likely_cost, worst_cost_of
from ...core.fleet.machine import State
from ...engine.events import Ended, Progress, Settled
from ...engine.reap import reap_command, reap_kept_command
from ...providers.base import Provider
from ...text import count, dollars, format_duration


def costs(progress: Progress, transfer_costs: Mapping[str, float]) -> list[float]:
    """In dollars, for each machine."""
    # The provider's figure is for a machine's whole life, and so its first run's.
    return [
        likely_cost(
            each, progress.now, None if each.was_warm else transfer_costs.get(each.id or "")
        )
        for each in progress.machines
    ]


def survivors_alert(settled: Settled, provider: Provider) -> str:
    return (
        f"NOT CONFIRMED DESTROYED, and maybe still billing: {', '.join(settled.survivors)} "
        f"({settled.why_not_gone}). Run: {reap_command(provider)}"
    )


def budget_alert(ended: Ended) -> str:
    estimate = "No test had finished, so the cost of the whole run is unknown"
    if ended.cost_to_finish:
        estimate = f"At this pace the whole run costs about {dollars(ended.cost_to_finish)}"
    return f"The budget ran out. {estimate}; raise it with --remote-gpu-budget."


def last_line(settled: Settled, provider: Provider, root: Path, seconds: float) -> str:
    used = [machine for machine in settled.progress.machines if machine.id]
    gpus = Counter(machine.gpu for machine in used if machine.gpu)
    models = ", ".join(f"{number} x {gpu}" for gpu, number in gpus.items())
    total = sum(costs(settled.progress, settled.transfer_costs))
    parts = [
        f"{count(len(used), 'machine')} on {provider.name}" + (f" ({models})" if models else ""),
        format_duration(seconds),
        dollars(total) if provider.traits.priced else "cost unknown (set `rate`)",
    ]
    kept = [machine for machine in used if machine.state is State.KEPT]
    if settled.survivors and provider.traits.billed:
        parts.append("SOME NOT DESTROYED")
    if kept:
        left = max(machine.paid_until for machine in kept) - settled.progress.now
        most = sum(worst_cost_of(m.offer, left) - m.offer.transfer_usd for m in kept)
        cost = f", at most {dollars(most)} more" if most else ""
        parts.append(
            f"{len(kept)} kept for {format_duration(left)}{cost} "
            f"(`{reap_kept_command(provider, root)}` ends that)"
        )
    elif provider.traits.billed and used and not settled.survivors:
        parts.append(provider.traits.when_released)
    return ", ".join(parts)
