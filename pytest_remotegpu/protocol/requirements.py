"""What a test's `remote_gpu` marker asks for, and which machines have it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# A GPU sold as 24 GB may show as little as 22.2 GiB.
_LEAST_MIB_PER_GB = 940


class Requirements(NamedTuple):
    """What a test asks of its machine, beyond the settings."""

    vram: float = 0.0
    gpus: int = 1
    capability: float = 0.0
    exclusive: bool = False

    @property
    def hardware(self) -> Requirements:
        return self._replace(exclusive=False) if self.exclusive else self

    @property
    def alone(self) -> bool:
        """Whether no other test may run on the machine meanwhile."""
        return self.exclusive or self.gpus > 1

    def joined(self, other: Requirements) -> Requirements:
        return Requirements._make(map(max, self, other))

    def __str__(self) -> str:
        asked = zip(("vram", "count", "capability"), self, NO_REQUIREMENTS)
        return ", ".join(f"{name}={value:g}" for name, value, usual in asked if value != usual)


NO_REQUIREMENTS = Requirements()


def fits(needs: Requirements, gpus: Sequence[Sequence[Any]]) -> bool:
    """Each GPU is its name, MiB and compute capability. Every one must be good enough."""
    least_mib = needs.vram * _LEAST_MIB_PER_GB
    good = all(gpu[1] >= least_mib and gpu[2] >= needs.capability for gpu in gpus)
    return (good and len(gpus) >= needs.gpus) or needs.hardware == NO_REQUIREMENTS
