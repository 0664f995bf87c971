"""Conditions on offers: from the settings, in the search's terms, and checked again here."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...options import DEFAULT_VRAM_GB
from ...settings import Settings
from ...text import suggestion
from ...values import gpu_matches
from ..cuda import CudaNeeds
from ..gpus import DEFAULT_CAPABILITY, capability_range
from .api import Row
from .names import names_for

DEFAULT_MAX_PRICE = 0.20

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda value, allowed: value in allowed,
    "notin": lambda value, banned: value not in banned,
}
_SPELLINGS = {"=": "eq", "==": "eq", "!=": "neq", ">": "gt", ">=": "gte", "<": "lt", "<=": "lte"}
_SPELLINGS |= {"noteq": "neq", "nin": "notin"}
_FILTER = re.compile(
    r"\s*(\w+)\s*(==|!=|>=|<=|=|>|<|(?<=\s)(?:not ?in|n?in|not ?eq|n?eq|[lg]te?)\b)\s*"
    r"""(\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s\[\]<>=]+)\s*"""
)
_TEXT_FIELDS = "cpu_arch geolocation gpu_arch gpu_name mobo_name ubuntu_version verification"
_FLAG_FIELDS = """
    datacenter external gpu_display_active has_avx rentable rented static_ip verified vms_enabled"""
_NUMBER_FIELDS = """
    bw_nvlink compute_cap cpu_cores cpu_cores_effective cpu_ghz cpu_ram cuda_max_good
    direct_port_count disk_bw disk_space dlperf dlperf_per_dphtotal dph_total duration
    flops_per_dphtotal gpu_frac gpu_max_power gpu_max_temp gpu_mem_bw gpu_ram gpu_total_ram host_id
    id inet_down inet_down_cost inet_up inet_up_cost machine_id num_gpus pci_gen pcie_bw
    reliability storage_cost total_flops cluster_id driver_version min_bid"""
# The other names that Vast's command line and examples use.
_ALIASES = {
    "cuda_vers": "cuda_max_good",
    "display_active": "gpu_display_active",
    "dlperf_usd": "dlperf_per_dphtotal",
    "dph": "dph_total",
    "flops_usd": "flops_per_dphtotal",
    "reliability2": "reliability",
}
_WILDCARDS = ("any", "*", "?")
_DRIVER = re.compile(r"\d{3}(\.\d{1,3}){0,2}")
# As in Vast's own command line, a filter gives memory in GB and duration in days.
UNITS = {"cpu_ram": 1000, "gpu_ram": 1000, "gpu_total_ram": 1000, "duration": 86400}


@dataclass(frozen=True)
class Condition:
    field: str
    operator: str
    value: Any
    # Its wording in messages.
    label: str = ""
    # Whether an offer that lacks the field fails. Some fields exist only as filters.
    needs_field: bool = True
    # Checks an offer here, where that takes more than the comparison that the server makes.
    test: Callable[[Row], bool] | None = None

    def holds(self, row: Row) -> bool:
        found = _read(row, self.field)
        if found is None:
            return not self.needs_field
        try:
            return self.test(row) if self.test else _OPERATORS[self.operator](found, self.value)
        except TypeError:
            return False


def _read(row: Row, field: str) -> Any:
    value = row.get(field)
    if field == "reliability" and value is None:
        return row.get("reliability2")
    if field == "verified" and row.get("verification"):
        return str(row["verification"]).strip() == "verified"
    if field == "geolocation" and isinstance(value, str):
        return value.rpartition(",")[2].strip()
    if field == "driver_version" and isinstance(value, str):
        return _packed(value.strip()) if _DRIVER.fullmatch(value.strip()) else None
    return value.strip() if isinstance(value, str) else value


def _packed(version: str) -> int:
    """A driver's version as Vast's command line sends it: 570.86.10 is 570086010."""
    return int("".join(part.zfill(3) for part in [*version.split("."), "0", "0"][:3]))


def _filter_value(field: str, text: str) -> object:
    text = text.strip().strip("'\"")
    if field in _TEXT_FIELDS.split():
        return text.upper() if field == "geolocation" else text.replace("_", " ")
    if field == "driver_version" and _DRIVER.fullmatch(text):
        return _packed(text)
    if field in _FLAG_FIELDS.split():
        if text.lower() not in ("true", "false"):
            raise UsageError(f"The filter on {field} takes true, false or any, not {text!r}.")
        return text.lower() == "true"
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise UsageError(f"The filter on {field} takes a number, not {text!r}.")
    number = float(text) * UNITS.get(field, 1)
    return int(number) if number.is_integer() else number


def _parse_filters(lines: tuple[str, ...]) -> tuple[list[Condition], set[str]]:
    """The user's conditions, and the fields that they name, also those set to `any`."""
    known = f"{_TEXT_FIELDS} {_FLAG_FIELDS} {_NUMBER_FIELDS}".split()
    conditions, fields = [], set()
    for line in lines:
        if _FILTER.sub("", line):
            examples = "inet_down>=500, datacenter=true or 'geolocation in [US,CA]'"
            raise UsageError(f"The filter {line!r} cannot be read. Write it like {examples}.")
        for found in _FILTER.finditer(line):
            field, spelling, text = found[1].lower(), found[2].replace(" ", ""), found[3]
            field = _ALIASES.get(field, field)
            if field not in known:
                raise UsageError(f"Offers have no field {field}.{suggestion(field, known)}")
            fields.add(field)
            if text.lower() in _WILDCARDS:
                continue
            name = _SPELLINGS.get(spelling, spelling)
            parts = text.strip("[]").split(",") if name.endswith("in") else [text]
            values = [_filter_value(field, part) for part in parts]
            value = values if name.endswith("in") else values[0]
            label, needs_field = f"filter {found[0].strip()}", field == "geolocation"
            conditions.append(Condition(field, name, value, label, needs_field))
    return conditions, fields


def price_condition(settings: Settings) -> Condition | None:
    asks_for_more = (
        settings.type
        or settings.count > 1
        or settings.vram > DEFAULT_VRAM_GB
        or (settings.capability or 0) > DEFAULT_CAPABILITY
    )
    price = settings.max_price or (None if asks_for_more else DEFAULT_MAX_PRICE)
    return Condition("dph_total", "lte", price, f"max-price={price:g}") if price else None


def conditions_for(settings: Settings, needs: CudaNeeds) -> list[Condition]:
    """All conditions but the price, the most selective first. The fixed ones have no label."""
    conditions, filtered = _parse_filters(settings.filter)
    if settings.type:
        names = [name for wanted in settings.type for name in names_for(wanted)]

        def is_wanted(row: Row) -> bool:
            name, memory = str(row["gpu_name"]), (row.get("gpu_ram") or 0) / 1024
            return any(gpu_matches(wanted, name, memory) for wanted in settings.type)

        label = f"type={','.join(settings.type)}"
        conditions.insert(0, Condition("gpu_name", "in", names, label, test=is_wanted))
    oldest, newest = capability_range(settings, needs)
    conditions.append(Condition("compute_cap", "gte", round(oldest.capability * 100), oldest.label))
    if newest:
        # First, since it explains better than `type` why a new model has no offers.
        limit = round(newest.capability * 100)
        conditions.insert(0, Condition("compute_cap", "lte", limit, newest.label))
    least = [
        ("vram", "gpu_ram", settings.vram, 1000),
        ("ram", "cpu_ram", settings.ram, 1000),
        ("cores", "cpu_cores_effective", settings.cores, 1),
        ("cuda", "cuda_max_good", settings.cuda or needs.driver, 1),
        ("disk", "disk_space", settings.disk, 1),
    ]
    for name, field, amount, unit in least:
        if amount:
            value = round(amount * unit) if unit > 1 else amount
            conditions.append(Condition(field, "gte", value, f"{name}={amount:g}"))
    conditions.append(Condition("num_gpus", "eq", settings.count, f"count={settings.count}"))
    defaults = [
        Condition("reliability", "gte", 0.98, "filter reliability>=0.98"),
        Condition("verified", "eq", True, "filter verified=true"),
        Condition("duration", "gte", settings.timeout, "timeout (offers that last)", False),
        Condition("rentable", "eq", True, needs_field=False),
        Condition("rented", "eq", False, needs_field=False),
        Condition("external", "eq", False, needs_field=False),
        Condition("cpu_arch", "eq", "amd64", needs_field=False),
        Condition("gpu_arch", "eq", "nvidia", needs_field=False),
    ]
    if settings.link != "logs":
        # Vast's SSH proxy may admit only the account's own keys, so we need a port of the host.
        label = "filter direct_port_count>=1"
        defaults.append(Condition("direct_port_count", "gte", 1, label, needs_field=False))
    return conditions + [each for each in defaults if each.field not in filtered]
