"""Jobs as `squeue` lists them. A job's name is its label."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import quote, unquote

from ...core.fleet.labels import parse_label
from ...core.model import Instance, Status
from .commands import OWN_JOBS
from .script import NO_PYTHON

_FIELDS = "JobID:|,State:|,Reason:|,exit_code:|,SubmitTime:|,tres-per-node:|,Name:"
SQUEUE = ("squeue", "--noheader", "--all", "--states=all", OWN_JOBS, f"--Format={_FIELDS}")
_ENDED = {
    "COMPLETED": "has ended, having heard nothing from us for the `lease`",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit",
    "OUT_OF_MEMORY": "ran out of memory. Raise `ram`",
    "NODE_FAIL": "lost its node",
    "PREEMPTED": "was preempted",
    "BOOT_FAIL": "got a node that did not boot",
    "DEADLINE": "reached its deadline",
    "FAILED": "failed",
}
# squeue prints the raw wait status up to Slurm 22.05, and STATUS:SIGNAL from 23.02.
_NO_PYTHON_CODES = (str(NO_PYTHON << 8), f"{NO_PYTHON}:0")
_REVOKED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "DEADLINE")
_TOO_LONG = "`timeout` is longer than a job may be. Lower it, or change `partition`"
_REASONS = {
    "Resources": "the GPUs are busy",
    "Priority": "other jobs are ahead of it",
    "PartitionConfig": "the partition allows no such job; `timeout` may be too long for it",
    "PartitionTimeLimit": _TOO_LONG,
    "QOSMaxWallDurationPerJobLimit": _TOO_LONG,
    "AssocMaxWallDurationPerJobLimit": _TOO_LONG,
}


def job_name(label: str) -> str:
    """The label, percent-encoded: Slurm's programs split at spaces, commas and bars."""
    return re.sub(r"[^\w.\x80-\U0010ffff-]", lambda found: quote(found[0], safe=""), label)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str
    exit_code: str
    submitted: str
    gres: str
    name: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    def _status(self) -> tuple[Status, str]:
        reason = "" if self.reason == "None" else self.reason
        if self.state == "PENDING":
            if not reason:
                return Status.STARTING, "Slurm has not looked at it yet"
            meaning = f" ({_REASONS[reason]})" if reason in _REASONS else ""
            return Status.QUEUED, f"job {self.id} waits for {reason}{meaning}"
        if self.exit_code in _NO_PYTHON_CODES:
            advice = "Set `python` to the path of one"
            return Status.FAILED, f"job {self.id} found no Python 3.9+ on its node. {advice}"
        if self.ended:
            why = f" ({reason})" if reason and self.state == "FAILED" else ""
            status = Status.REVOKED if self.state in _REVOKED else Status.FAILED
            return status, f"job {self.id} {_ENDED[self.state]}{why}"
        known = {"RUNNING": Status.RUNNING, "CONFIGURING": Status.STARTING}
        return known.get(self.state, Status.UNREACHABLE), f"job {self.id} is {self.state.lower()}"

    def instance(self) -> Instance:
        kind = re.search(r"gpu:([^:,=]+)[:=]\d", self.gres)
        return Instance(
            self.id,
            unquote(self.name),
            *self._status(),
            gpu=kind[1] if kind else "",
            created_at=float(self.submitted) if self.submitted.isdecimal() else None,
        )


def parse_jobs(lines: Iterable[str]) -> Iterator[Job]:
    """Skips jobs that this tool did not submit."""
    for fields in ([field.strip() for field in line.split("|")] for line in lines):
        if len(fields) == 7 and parse_label(unquote(fields[-1])):
            yield Job(*fields)
