"""RunPod's catalogue of GPUs as flavors, and the `filter` setting that narrows it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...errors import UsageError
from ...settings import Settings
from ..api import Row
from ..gpus import Flavor
from .api import RunpodApi

_CLOUDS = {"secure": ("SECURE",), "community": ("COMMUNITY",), "any": ("SECURE", "COMMUNITY")}
# Dollars per gigabyte-hour of container disk, which is billed on top of the GPU.
_DISK_PRICE = 0.10 / 720


@dataclass(frozen=True)
class Placement:
    clouds: tuple[str, ...] = _CLOUDS["secure"]
    data_centers: tuple[str, ...] = ()


def placement_of(settings: Settings) -> Placement:
    clouds, centers = _CLOUDS["secure"], []
    for line in settings.filter:
        for condition in re.split(r"\s+(?=\w+\s*=)", line.strip()):
            name, _, value = (part.strip().lower() for part in condition.partition("="))
            if name == "cloud" and value in _CLOUDS:
                clouds = _CLOUDS[value]
            elif name == "datacenter" and re.fullmatch(r"\w+(-\w+)+(\s*,\s*\w+(-\w+)+)*", value):
                centers += [each.strip().upper() for each in value.split(",")]
            else:
                raise UsageError(
                    f"RunPod has no filter {condition!r:.80}. It takes cloud=secure, "
                    "cloud=community, cloud=any, and data centres as in datacenter=US-KS-2,EU-RO-1."
                )
    return Placement(clouds, tuple(centers))


def amount(value: object) -> float:
    """0 for anything but a positive number."""
    usable = isinstance(value, (int, float)) and math.isfinite(value) and value > 0
    return float(value) if usable else 0.0  # type: ignore[arg-type]


def _for_cloud(row: Row, field: str, cloud: str) -> float:
    values = row.get(field)
    return amount(values.get(cloud.lower())) if isinstance(values, dict) else 0.0


def _is_free(row: Row, data_centers: tuple[str, ...]) -> bool:
    places = row.get("dataCenters")
    if not data_centers:
        return row.get("availability") != "NONE"
    return isinstance(places, list) and any(
        isinstance(each, dict)
        and each.get("id") in data_centers
        and each.get("availability") != "NONE"
        for each in places
    )


def flavors(api: RunpodApi, settings: Settings, least_cuda: str | None) -> Iterator[Flavor]:
    """Each id is `CLOUD/COUNTx/GPU`, which is all that a request needs."""
    placement, count = placement_of(settings), settings.count
    for cloud in placement.clouds:
        for row in api.gpus(cloud, count, least_cuda):
            gpu, price = str(row["id"]), _for_cloud(row, "price", cloud)
            usable = price and row.get(cloud.lower()) is not False and not gpu.startswith("AMD")
            if usable and _is_free(row, placement.data_centers):
                gpus = min(count, int(_for_cloud(row, "maxCount", cloud)) or count)
                yield Flavor(
                    f"{cloud.lower()}/{gpus}x/{gpu}",
                    str(row.get("name") or gpu),
                    price * gpus + math.ceil(settings.disk) * _DISK_PRICE,
                    gpus,
                    amount(row.get("memory")),
                )
