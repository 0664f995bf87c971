"""Hugging Face's list of hardware, as flavors with prices."""

from __future__ import annotations

import contextlib

from ... import values
from ..api import Row
from ..gpus import Flavor

_UNITS_PER_HOUR = {"second": 3600, "minute": 60, "hour": 1}
_EXPOSED_PORT_PER_HOUR = 0.01


def _size(text: object) -> float | None:
    with contextlib.suppress(ValueError):
        return values.size(text)
    return None


def price_of(row: Row) -> float:
    hourly = float(row["unitCostMicroUSD"]) / 1e6 * _UNITS_PER_HOUR[row["unitLabel"]]
    return round(hourly + _EXPOSED_PORT_PER_HOUR, 4)


def flavor_from(row: Row) -> Flavor | None:
    """None for hardware without an NVIDIA GPU, or without a price that we can read."""
    with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        gpu = row["accelerator"]
        if gpu["type"] == "gpu" and gpu["manufacturer"].lower() == "nvidia":
            count, cores = int(gpu["quantity"]), str(row.get("cpu")).partition(" ")[0]
            return Flavor(
                row["name"],
                gpu["model"],
                price_of(row),
                count,
                # The listed memory is the total over all GPUs.
                vram_gb=(_size(gpu.get("vram")) or 0) / count,
                ram_gb=_size(row.get("ram")),
                cores=int(cores) if cores.isdecimal() else None,
                disk_gb=_size(row.get("ephemeralStorage")),
            )
    return None
