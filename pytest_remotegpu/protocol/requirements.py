"""What a test's `remote_gpu` marker asks for, and which machines have it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

MARKER = "remote_gpu(vram, count, capability, exclusive): what a test needs of a remote machine"
# A card sold as 24 GB may show as little as 22.2 GiB.
_LEAST_MIB_PER_GB = 940


def read_marker(item: Any) -> list[Any] | None:
    """`[vram, count, capability, exclusive]`. Raises ValueError if the marker cannot be read."""
    __tracebackhide__ = True
    marks = [*item.iter_markers("remote_gpu")]
    if not marks:
        return None
    given = {"vram": 0, "count": 1, "capability": 0, "exclusive": False}
    for mark in marks[::-1]:
        given.update(mark.kwargs, **{"": 0} if mark.args else {})
    text = "|".join(map(str, given.values()))
    found = re.fullmatch(
        r"(?i)(\d{1,4}(?:\.\d+)?) ?(?:gi?b?)?\|([1-9]\d?)\|"
        r"\(?(\d\d?)(?:[.,] ?(\d))?\)?\|(true|false)",
        text,
    )
    if not found:
        raise ValueError(
            'Write the marker like remote_gpu(vram=24, count=2, capability="8.9", exclusive=True).'
        )
    capability = float(f"{found[3]}.{found[4] or 0}")
    return [float(found[1]), int(found[2]), capability, found[5].lower() == "true"]


def fits(needs: Sequence[Any], cards: Sequence[Sequence[Any]]) -> bool:
    """Each card is its name, MiB and compute capability. Every card must be good enough."""
    vram, count, capability = needs[:3]
    good = all(card[1] >= vram * _LEAST_MIB_PER_GB and card[2] >= capability for card in cards)
    return bool(good and len(cards) >= count) or (vram, count, capability) == (0, 1, 0)
