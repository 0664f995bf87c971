"""The label on a rented machine: it tells any computer which run rented it, and until when."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

LONGEST_TEXT = 180
_LABEL = re.compile(r"remotegpu-v1-([0-9a-f]{12})-m([0-9]{1,6})-([0-9]{1,12})(?: (.+))?", re.DOTALL)


@dataclass(frozen=True)
class Label:
    run: str
    attempt: int
    # On the provider's clock. After this time the run is over, so anyone may destroy the machine.
    expires: int
    text: str = ""

    def __str__(self) -> str:
        return f"remotegpu-v1-{self.run}-m{self.attempt}-{self.expires} {self.text}".rstrip()


def parse_label(label: str) -> Label | None:
    """None for a machine that this tool did not rent."""
    found = _LABEL.fullmatch(label.strip())
    return Label(found[1], int(found[2]), int(found[3]), found[4] or "") if found else None


class RunState(enum.Enum):
    """What has become of the run that rented a labelled machine."""

    LIVE = "live"
    KEPT = "kept"
    DEAD = "dead"
    EXPIRED = "expired"
    ELSEWHERE = "elsewhere"

    @property
    def abandoned(self) -> bool:
        return self in (RunState.DEAD, RunState.EXPIRED)


def run_state(label: Label, now: float, alive: bool | None) -> RunState:
    """`alive` is what this computer's ledger says; None if it has no record of the run."""
    if now > label.expires:
        return RunState.EXPIRED
    return RunState.ELSEWHERE if alive is None else RunState.LIVE if alive else RunState.DEAD
