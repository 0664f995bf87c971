"""Keeps a run's record for `remotegpu runs` up to date, in case the run is killed."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping

from ...core.fleet.machine import State
from ...engine.engine import Engine
from ...engine.events import Progress
from ...job.job import Job
from ...state.spending import Spending, SpendingFile, StillBilling, end_billing
from . import bill

_LOOK_EVERY_S, _WRITE_EVERY_S = 0.1, 5.0


class Meter:
    """It has a thread of its own, since the machines bill on while the terminal blocks."""

    def __init__(self, engine: Engine, job: Job, detached: bool) -> None:
        self._engine, self._is_priced = engine, job.provider.traits.priced
        self._opening = Spending(
            engine.run_id,
            time.time(),
            str(job.layout.root),
            job.provider.name,
            detached,
            cost_usd=0.0 if self._is_priced else None,
        )
        self._file = SpendingFile(self._opening)
        self._taken: set[str] = set()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="remotegpu-meter", daemon=True)
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def _watch(self) -> None:
        written, written_at = None, 0.0
        while not self._is_over.wait(_LOOK_EVERY_S):
            progress = self._engine.progress
            states = [(each.state, each.gpu, each.paid_until) for each in progress.machines]
            if states != written or time.monotonic() > written_at + _WRITE_EVERY_S:
                written, written_at = states, time.monotonic()
                self._file.write(self._record(progress, {}))

    def _record(self, progress: Progress, transfer_costs: Mapping[str, float]) -> Spending:
        now, machines = time.time(), progress.machines
        for each in machines:
            if each.was_warm and each.label not in self._taken:
                self._taken.add(each.label)
                end_billing([each.label], now - (progress.now - each.created_at))
        return dataclasses.replace(
            self._opening,
            duration_s=round(now - self._opening.started, 3),
            gpus=Counter(each.gpu for each in machines if each.id and each.gpu),
            cost_usd=sum(bill.costs(progress, transfer_costs)) if self._is_priced else None,
            billing=tuple(
                StillBilling(each.label, price, now, now + each.paid_until - progress.now)
                for each in machines
                if each.state is not State.GONE and (price := each.offer.price_per_hour)
            ),
        )

    def finish(
        self,
        result: str,
        exit_code: int | None,
        outcomes: Iterable[str],
        transfer_costs: Mapping[str, float],
    ) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()
        record = self._record(self._engine.progress, transfer_costs)
        self._file.write(
            dataclasses.replace(record, result=result, exit_code=exit_code, tests=Counter(outcomes))
        )
        self._file.close()
