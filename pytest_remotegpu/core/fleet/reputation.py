"""How hosts did in this run, and how that history changes the rating of their later offers."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..model import Offer, Status
from .hedging import patience
from .machine import EndReason, Machine, Phase

# These words are stored in the host history.
WORKED, SLOW, FAILED = "worked", "slow", "failed"
# The part of a host's reliability that a fresh outcome takes away.
_PENALTY = {SLOW: 0.4, FAILED: 0.8}
# Hosts get repaired, and drop cached images, so an outcome counts half after this long.
HALF_LIFE_S = 4 * 86400
# The chance that a host still has an image that it has just started.
_IMAGE_STAYS = 0.9


class HostOutcome(NamedTuple):
    host: str
    at: float
    outcome: str
    # The image that it started: its name, or a digest of that.
    image: str = ""


def host_outcomes(machines: Sequence[Machine], image: str) -> Iterator[HostOutcome]:
    # If no machine was reached, the fault may be ours: this computer's network, or the image.
    reached_any = any(machine.heard_at for machine in machines)
    for machine in machines:
        offer, ended = machine.offer, machine.phases.get(Phase.ENDING)
        if not offer.boot_s or machine.id is None or ended is None:
            continue
        is_late = ended > (machine.answered_at or ended) + patience(offer.boot_s)
        if machine.end_reason is EndReason.LOST:
            may_be_ours = machine.running_at or machine.status is Status.PULL_REFUSED
            if (reached_any or not may_be_ours) and not machine.was_warm:
                yield HostOutcome(offer.host, ended, FAILED)
        elif machine.heard_at:
            yield HostOutcome(offer.host, ended, WORKED, image)
        elif is_late and (machine.end_reason is EndReason.LOST_RACE or not machine.running_at):
            yield HostOutcome(offer.host, ended, SLOW)


def apply_history(
    offers: Iterable[Offer], history: Iterable[HostOutcome], image: str, now: float
) -> list[Offer]:
    """The offers, with `reliability` and `holds_image` corrected by their hosts' past outcomes."""
    by_host: defaultdict[str, list[HostOutcome]] = defaultdict(list)
    for past in sorted(history, key=lambda past: past.at):
        by_host[past.host].append(past)

    def corrected(offer: Offer) -> Offer:
        trust, holds_image = 1.0, 0.0
        for past in by_host[offer.host]:
            weight = 0.5 ** (max(0.0, now - past.at) / HALF_LIFE_S)
            if past.outcome in _PENALTY:
                trust *= 1 - _PENALTY[past.outcome] * weight
            else:
                trust = (1 + trust) / 2
                holds_image = _IMAGE_STAYS * weight if past.image == image else holds_image
        reliability = offer.reliability * trust
        return dataclasses.replace(offer, reliability=reliability, holds_image=holds_image)

    return [corrected(offer) if offer.host in by_host else offer for offer in offers]
