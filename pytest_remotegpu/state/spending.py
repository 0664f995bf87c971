"""What each run from this computer has cost. docs/money.md has the format.

Each run has one file, which it replaces whole, and holds the lock beside it while it lives. So runs
never wait for each other, and an unfinished record whose lock is free is that of a killed run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from ..paths import state_folder, write_whole
from .jsondata import read_versioned, versioned_text

RUNNING, KILLED = "running", "killed"
_VERSION = 1
# Past `_MOST_RUNS` records, all but the latest `_RUNS_KEPT` are merged into monthly totals.
_MOST_RUNS, _RUNS_KEPT = 1100, 1000
_RUN_FILES = "[0-9a-f]" * 12 + ".json"
# Readers take a lock for a moment too, so one failed attempt does not show that a run is alive.
_LOCK_PATIENCE_S = 0.1
# A run may have died while it was renting a machine, which then shows only in a later listing.
_LISTED_WITHIN_S = 30.0


@dataclass(frozen=True)
class StillBilling:
    """A machine that was up when the record was written. Times are by this computer's clock."""

    label: str
    price_per_hour: float
    since: float
    # When it ends itself, or was seen to be gone.
    until: float

    def cost(self, now: float) -> float:
        return self.price_per_hour * max(0.0, min(now, self.until) - self.since) / 3600


@dataclass(frozen=True)
class Spending:
    id: str
    started: float
    project: str
    provider: str
    detached: bool = False
    result: str = RUNNING
    exit_code: int | None = None
    duration_s: float = 0.0
    # The number of tests by outcome, and of machines by GPU model.
    tests: dict[str, int] = field(default_factory=dict)
    gpus: dict[str, int] = field(default_factory=dict)
    # Without what `billing` adds. None if the provider publishes no prices.
    cost_usd: float | None = None
    billing: tuple[StillBilling, ...] = ()

    def cost(self, now: float) -> float | None:
        if self.cost_usd is None:
            return None
        return self.cost_usd + sum(machine.cost(now) for machine in self.billing)

    def is_billing(self, now: float) -> bool:
        return any(machine.until > now for machine in self.billing)


@dataclass
class Month:
    runs: int = 0
    cost_usd: float = 0.0
    runs_without_price: int = 0


@dataclass(frozen=True)
class _Earlier:
    """The runs that no longer have a record."""

    months: dict[str, Month] = field(default_factory=dict)
    # The latest to be added. Their files are deleted next, and must not count twice until then.
    runs: tuple[str, ...] = ()


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


def _folder() -> Path:
    return state_folder() / "spending"


def _lock(name: str, patience: float = _LOCK_PATIENCE_S) -> filelock.BaseFileLock:
    return filelock.FileLock(_folder() / f"{name}.lock", patience, thread_local=False)


def _write(name: str, value: object) -> None:
    write_whole(_folder() / f"{name}.json", versioned_text(value, _VERSION).encode())


def _read(run_id: str) -> Spending | None:
    record = read_versioned(_folder() / f"{run_id}.json", Spending, _VERSION)
    return record if record and record.id == run_id and 0 <= record.started < 1e10 else None


def _earlier() -> _Earlier:
    return read_versioned(_folder() / "earlier.json", _Earlier, _VERSION) or _Earlier()


def _ids() -> list[str]:
    return [path.stem for path in _folder().glob(_RUN_FILES)]


class SpendingFile:
    """A live run's record. It only informs, so a run goes on if it cannot be written."""

    def __init__(self, record: Spending) -> None:
        self._lock = _lock(record.id)
        with contextlib.suppress(OSError):
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
        self.write(record)

    def write(self, record: Spending) -> None:
        with contextlib.suppress(OSError):
            _write(record.id, record)

    def close(self) -> None:
        self._lock.release()
        with contextlib.suppress(OSError):
            Path(self._lock.lock_file).unlink(missing_ok=True)
            _drop_old_records()


def find_run(run_id: str) -> Spending | None:
    record = _read(run_id)
    if not record or record.result != RUNNING:
        return record
    with contextlib.suppress(OSError), _lock(run_id):
        # It may have finished since it was read.
        record = _read(run_id) or record
        if record.result == RUNNING:
            return dataclasses.replace(record, result=KILLED)
    return record


def _runs(earlier: _Earlier) -> list[Spending]:
    records = filter(None, map(find_run, set(_ids()) - set(earlier.runs)))
    return sorted(records, key=lambda record: record.started)


def _with_runs(months: dict[str, Month], runs: Iterable[Spending], now: float) -> dict[str, Month]:
    for run in runs:
        month = months.setdefault(time.strftime("%Y-%m", time.localtime(run.started)), Month())
        cost = run.cost(now)
        month.runs += 1
        month.cost_usd += cost or 0.0
        month.runs_without_price += cost is None
    return dict(sorted(months.items()))


def read_spending(now: float) -> tuple[list[Spending], dict[str, Month], int]:
    """The runs, oldest first; the totals by month; and the number of unreadable records."""
    if not _folder().is_dir():
        return [], {}, 0
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_lock("earlier", patience=5))
        earlier = _earlier()
        ids, runs = set(_ids()) - set(earlier.runs), _runs(earlier)
    unreadable = len(ids - {run.id for run in runs})
    return runs, _with_runs(earlier.months, runs, now), unreadable


def _delete(run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        for suffix in (".json", ".lock"):
            (_folder() / f"{run_id}{suffix}").unlink(missing_ok=True)


def _drop_old_records() -> None:
    if len(_ids()) <= _MOST_RUNS:
        return
    with _lock("earlier"):
        earlier, now = _earlier(), time.time()
        _delete(earlier.runs)
        old = [
            run
            for run in _runs(earlier)[:-_RUNS_KEPT]
            if run.result != RUNNING and not run.is_billing(now)
        ]
        ids = tuple(run.id for run in old)
        _write("earlier", _Earlier(_with_runs(earlier.months, old, now), ids))
        _delete(ids)


def _billed_for(labels: Collection[str]) -> Iterator[str]:
    for record in filter(None, map(_read, _ids())):
        if any(machine.label in labels for machine in record.billing):
            yield record.id


def end_billing(labels: Collection[str], now: float) -> None:
    """These machines, which a run left up, have been destroyed or taken by another run."""
    for run_id in _billed_for(labels) if labels else ():
        # A run that is still alive updates its own record.
        with contextlib.suppress(OSError), _lock(run_id, patience=1):
            if (record := _read(run_id)) and record.cost_usd is not None:
                ended = [each for each in record.billing if each.label in labels]
                cost = record.cost_usd + sum(each.cost(now) for each in ended)
                rest = tuple(each for each in record.billing if each not in ended)
                _write(run_id, dataclasses.replace(record, cost_usd=cost, billing=rest))


def note_listing(run_id: str, listed: Collection[str], now: float) -> None:
    """A dead run's machines whose labels its account no longer lists have ended by now."""
    if not (record := _read(run_id)) or not record.is_billing(now):
        return
    with contextlib.suppress(OSError), _lock(run_id):
        record = _read(run_id) or record
        billing = tuple(
            each
            if each.label in listed or now < each.since + _LISTED_WITHIN_S
            else dataclasses.replace(each, until=min(each.until, now))
            for each in record.billing
        )
        if billing != record.billing:
            _write(run_id, dataclasses.replace(record, billing=billing))
