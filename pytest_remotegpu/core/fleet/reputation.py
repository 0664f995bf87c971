"""What a run has learnt of its hosts, and what that says of their offers in later runs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..model import Machine, Offer
from .hedging import OUTPACED, patience

WORKED, SLOW, FAILED = "worked", "slow", "failed"
# By outcome: how much of a host's reliability it takes away, while it is fresh.
_HARM = {SLOW: 0.4, FAILED: 0.8}
# Hosts get mended, and drop images, so each lesson counts half after this long.
HALF_LIFE_S = 4 * 86400
_IMAGE_STAYS = 0.9


class Lesson(NamedTuple):
    host: str
    at: float
    outcome: str
    # The image that it started, in any spelling that stays the same.
    image: str = ""


def lessons_of(machines: Sequence[Machine], image: str) -> Iterator[Lesson]:
    # If no machine lets us in, the fault may be this computer's.
    we_get_in = any(machine.heard_at for machine in machines)
    for machine in machines:
        offer, ended = machine.offer, machine.phases.get("ending")
        if not offer.boot_s or machine.id is None or ended is None:
            continue
        is_late = ended > (machine.answered_at or ended) + patience(offer.boot_s)
        if machine.fate.startswith("lost"):
            if (we_get_in or not machine.running_at) and not machine.was_warm:
                yield Lesson(offer.host, ended, FAILED)
        elif machine.heard_at:
            yield Lesson(offer.host, ended, WORKED, image)
        elif is_late and (machine.fate == OUTPACED or not machine.running_at):
            yield Lesson(offer.host, ended, SLOW)


def informed(
    offers: Iterable[Offer], lessons: Iterable[Lesson], image: str, now: float
) -> list[Offer]:
    by_host: defaultdict[str, list[Lesson]] = defaultdict(list)
    for lesson in sorted(lessons, key=lambda lesson: lesson.at):
        by_host[lesson.host].append(lesson)

    def inform(offer: Offer) -> Offer:
        trust, holds_image = 1.0, 0.0
        for lesson in by_host[offer.host]:
            fresh = 0.5 ** (max(0.0, now - lesson.at) / HALF_LIFE_S)
            if lesson.outcome in _HARM:
                trust *= 1 - _HARM[lesson.outcome] * fresh
            else:
                trust = (1 + trust) / 2
                holds_image = _IMAGE_STAYS * fresh if lesson.image == image else holds_image
        reliability = offer.reliability * trust
        return dataclasses.replace(offer, reliability=reliability, holds_image=holds_image)

    return [inform(offer) if offer.host in by_host else offer for offer in offers]
