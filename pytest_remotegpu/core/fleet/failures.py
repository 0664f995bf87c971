"""Classifies a failed set-up: either the host is at fault and is replaced, or the job is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from ..records import Failed
from .machine import BOOT_PHASES, Machine, Phase

# If this many hosts fail a check in the same way, and none has passed it, the job is at fault.
_HOSTS_TO_BLAME_THE_IMAGE = 3
_BEFORE_ANY_CHECK = {*BOOT_PHASES, Phase.UPLOADING, Phase.ENDING}
_TORCH_IS_PINNED = (
    "That constraint keeps the image's torch. To have another, name its version in `with`."
)
_REMEDIES = {
    "check": "If no host passes it, change `check`, or choose hosts with `cuda` or `type`.",
    "framework": "Install a build for this CUDA with `with`, `extras` or `install`, choose another "
    "`image`, or choose hosts with `cuda` or `capability`. To test without a GPU, empty `check`.",
    "python": "Set `python`, or an `image` that has the right one.",
    "clone": "Check `repo` and `ref`, or use a live link, which needs no clone.",
    "install": "Add packages with `with` or `extras`, replace the command with `install`, or "
    "choose another `image` or `python`.",
    "build": "Mend `build`, or add what it needs with `with` or `image`.",
}
_SUBJECTS = {"framework": "the check of the project's framework", "gpu": "its GPU"}


def details_of(record: Failed) -> str:
    details = f"{record.text}\n{_REMEDIES.get(record.step, '')}".strip()
    return f"{details}\n{_TORCH_IS_PINNED}" if "(constraint) torch" in record.text else details


def what_failed(record: Failed) -> str:
    return f"{_SUBJECTS.get(record.step, f'`{record.step}`')} failed"


def summary_of(record: Failed) -> str:
    """The last line of a command's output, which stands above its exit status."""
    lines = record.text.splitlines()
    return lines[-2] if len(lines) > 2 and lines[0].startswith("$ ") else record.text[-200:]


class FailureClassifier:
    """Counts the failures of one matrix entry, since a repeated failure is not the host's."""

    def __init__(self) -> None:
        self._failures: Counter[tuple[str, str]] = Counter()

    def cause_to_stop(self, machine: Machine, record: Failed, peers: Iterable[Machine]) -> str:
        """Why no other host is worth trying; empty if one is. `peers` run the same job."""
        is_check = record.step in ("check", "framework")
        key = (record.step, re.sub(r"0x\w+|\d{4,}", "", summary_of(record)) if is_check else "")
        self._failures[key] += 1
        if is_check and record.blames_host:
            # A peer has passed this check if it has reached a phase that this machine has not.
            reached = _BEFORE_ANY_CHECK | set(machine.phases)
            passed = any(set(peer.phases) - reached for peer in peers)
            if passed or self._failures[key] < _HOSTS_TO_BLAME_THE_IMAGE:
                return ""
            return (
                f"{what_failed(record)} in the same way on {self._failures[key]} hosts, so the "
                f"image or the install is at fault: {summary_of(record)}"
            )
        # A network error in these steps may be the host's, but not if it happens on two hosts.
        repeated = (
            record.step in ("install", "clone", "python", "build") and self._failures[key] > 1
        )
        if record.blames_host and not repeated:
            return ""
        summary = f": {summary_of(record)}" if is_check else ""
        return f"{what_failed(record)} on {machine.name}{summary}"
