"""Finding offers, and saying why there are none."""

from __future__ import annotations

import contextlib
import math
import statistics

from ...core.fleet.offers import expected_costs
from ...core.model import Offer
from ...errors import NoOffers, ProviderError
from ...settings import Settings
from ..images import Platform
from .api import Row, VastApi
from .conditions import Condition, conditions_for, price_condition

# Rows per search. Vast limits the rows that an account may fetch in a day.
_ROWS = 64
_QUICK_ROWS = 32
# Seconds to start a container whose image the host has already.
_START_S = 25.0
# The share of its listed bandwidth that a host delivers (from 0.1 to 1), and the Mbit/s that we
# assume where none is listed.
_REAL_BANDWIDTH = 0.4
_POOR_BANDWIDTH = 100.0
# Vast's own QA finds that hosts with fewer open ports pull very slowly, whatever they list.
_FEW_PORTS = 8
# `offers` are sorted by the cost of a run with this many seconds of tests.
_TYPICAL_S = 900.0
_MOST_PROBES = 4


def number(row: Row, field: str) -> float | None:
    value = row.get(field)
    if isinstance(value, (int, float)) and math.isfinite(value) and value >= 0:
        return float(value)
    return None


def _offer(row: Row, platform: Platform) -> Offer | None:
    price, base = number(row, "dph_total"), number(row, "dph_base")
    if not isinstance(row.get("id"), int) or price is None:
        return None
    costs = (number(row, "inet_down_cost"), number(row, "inet_up_cost"))
    # Where a price is not listed, assume the 90th percentile of all hosts.
    per_gb_down, per_gb_up = (0.039 if cost is None else cost for cost in costs)
    listed, ports = number(row, "inet_down") or _POOR_BANDWIDTH, number(row, "direct_port_count")
    if ports is not None and ports < _FEW_PORTS:
        listed = min(listed, _POOR_BANDWIDTH)
    bandwidth = max(1.0, listed) * _REAL_BANDWIDTH
    count = int(number(row, "num_gpus") or 1)
    return Offer(
        id=str(row["id"]),
        host=str(row.get("machine_id") or f"of offer {row['id']}"),
        gpu=str(row.get("gpu_name") or "unknown GPU").strip(),
        price_per_hour=price,
        boot_price_per_hour=max(0.0, price - (base or price)),
        transfer_usd=platform.download_gb * per_gb_down,
        usd_per_gb=max(per_gb_down, per_gb_up),
        vram_gb=(number(row, "gpu_ram") or 0) / 1024,
        capability=(number(row, "compute_cap") or 0) / 100,
        count=count,
        start_s=_START_S,
        pull_s=platform.image.gb * 8000 / bandwidth,
        reliability=min(1.0, number(row, "reliability") or number(row, "reliability2") or 0.9),
        gpu_speed=(number(row, "dlperf") or 0) / max(1, count),
        cpu_speed=number(row, "cpu_ghz") or 0,
    )


class OfferSearch:
    def __init__(self, api: VastApi, settings: Settings, platform: Platform) -> None:
        self._api = api
        self._platform = platform
        self._disk = settings.disk
        self._conditions = conditions_for(settings, platform.needs)
        self._price = price_condition(settings)

    def _ask(self, conditions: list[Condition], rows: int = _ROWS) -> list[Row]:
        query: Row = {}
        for condition in conditions:
            query.setdefault(condition.field, {}).setdefault(condition.operator, condition.value)
        query.update(
            type="on-demand",
            order=[["dph_total", "asc"]],
            limit=rows,
            allocated_storage=self._disk,
        )
        return self._api.search(query)

    def _fitting(self, rows: list[Row], conditions: list[Condition]) -> list[Offer]:
        fitting = (row for row in rows if all(each.holds(row) for each in conditions))
        offers = [offer for row in fitting if (offer := _offer(row, self._platform))]
        return sorted(offers, key=expected_costs(offers, _TYPICAL_S))

    def _quick_to_start(self, cheapest: list[Row], conditions: list[Condition]) -> list[Row]:
        """Hosts with a higher hourly price but fast, cheap downloads, which may cost less."""
        speeds = sorted(number(row, "inet_down") or 0 for row in cheapest)
        costs = [number(row, "inet_down_cost") or 0 for row in cheapest]
        narrower = [
            Condition("inet_down", "gte", speeds[len(speeds) * 2 // 3]),
            Condition("inet_down_cost", "lte", statistics.median(costs)),
            Condition("dph_total", "gte", max(number(row, "dph_total") or 0 for row in cheapest)),
        ]
        seen = [row.get("id") for row in cheapest]
        with contextlib.suppress(ProviderError):
            rows = self._ask([*narrower, *conditions], _QUICK_ROWS)
            return [row for row in rows if row.get("id") not in seen]
        return []

    def offers(self) -> list[Offer]:
        everything = [*self._conditions, *filter(None, [self._price])]
        rows = self._ask(everything)
        if len(rows) >= _ROWS:
            rows += self._quick_to_start(rows, everything)
        if offers := self._fitting(rows, everything):
            return offers
        # Drop one condition at a time, to find the one that empties the list.
        suspects = [each for each in self._conditions if each.label]
        wanted = ", ".join(each.label for each in everything if each.label)
        reason = f"no offer meets all of: {wanted}. Loosen them, or try again later"
        with contextlib.suppress(ProviderError):
            for dropped in [None, *self._by_suspicion(suspects)][: 1 + _MOST_PROBES]:
                if dropped is None and self._price is None:
                    continue
                rest = [each for each in self._conditions if each is not dropped]
                rows = self._ask(rest)
                # The server may spell a GPU in a way that we did not guess.
                if offers := self._fitting(rows, everything):
                    return offers
                if near := self._fitting(rows, rest):
                    reason = self._explain(dropped or self._price, near)
                    break
        raise NoOffers(reason)

    @staticmethod
    def _by_suspicion(conditions: list[Condition]) -> list[Condition]:
        usual = ("vram=8", "disk=32", "count=1", "capability=7.5", "filter direct_port_count>=1")
        return sorted(conditions, key=lambda condition: condition.label in usual)

    @staticmethod
    def _explain(culprit: Condition | None, near: list[Offer]) -> str:
        assert culprit
        best = min(near, key=lambda offer: offer.price_per_hour)
        return (
            f"no offer meets {culprit.label}. Without that condition, the cheapest fit is "
            f"{best.gpu} ({best.vram_gb:.0f} GB) at ${best.price_per_hour:.3f}/h"
        )
