"""Conditions on offers: from the settings, in the search's terms, and checked again here."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...options import DEFAULT_VRAM_GB
from ...settings import Settings, suggestion
from ...values import gpu_key, gpu_matches
from ..gpus import DEFAULT_CAPABILITY, capability_range
from .api import Row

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
_FILTER = re.compile(
    r"\s*(\w+)\s*(==|!=|>=|<=|=|>|<|(?<=\s)(?:notin|not in|in)\b)\s*"
    r"""(\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s\[\]<>=]+)\s*"""
)
_TEXT_FIELDS = "cpu_arch driver_version geolocation gpu_arch gpu_name verification"
_FLAG_FIELDS = "datacenter external gpu_display_active has_avx rentable rented static_ip verified"
_NUMBER_FIELDS = """
    bw_nvlink compute_cap cpu_cores cpu_cores_effective cpu_ghz cpu_ram cuda_max_good
    direct_port_count disk_bw disk_space dlperf dlperf_per_dphtotal dph_total duration
    flops_per_dphtotal gpu_frac gpu_max_power gpu_max_temp gpu_mem_bw gpu_ram gpu_total_ram host_id
    id inet_down inet_down_cost inet_up inet_up_cost machine_id num_gpus pci_gen pcie_bw
    reliability storage_cost total_flops"""
# As in Vast's own command line, a filter gives memory in GB and duration in days.
UNITS = {"cpu_ram": 1000, "gpu_ram": 1000, "gpu_total_ram": 1000, "duration": 86400}
_FORM_FACTORS = ("", " PCIE", " SXM", " SXM4", " NVL")


@dataclass(frozen=True)
class Condition:
    field: str
    operator: str
    value: Any
    # How the user would say it.
    label: str = ""
    # Whether an offer that lacks the field fails. Some fields exist only as filters.
    needs_field: bool = True
    test: Callable[[Any], bool] | None = None

    def holds(self, row: Row) -> bool:
        found = _read(row, self.field)
        if found is None:
            return not self.needs_field
        try:
            return self.test(found) if self.test else _OPERATORS[self.operator](found, self.value)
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
    return value.strip() if isinstance(value, str) else value


def _spellings(wanted: str) -> list[str]:
    """Vast's likely names for a GPU, since its search has no partial match."""
    key = gpu_key(wanted)
    names = {re.sub(r"[\s_-]+", " ", wanted).strip()}
    found = re.fullmatch(r"(rtx|gtx)?(pro)?([a-z]{0,2}\d+)([a-z]*\d?)", key)
    if found:
        series, pro, model, suffix = found.groups()
        endings = {suffix.upper(), suffix.capitalize(), f" {suffix.upper()}", f" {suffix.title()}"}
        stems = [f"{series.upper()} "] if series else ["", "RTX ", "GTX ", "Tesla "]
        for stem in [*stems, "Q RTX "] if series == "rtx" else stems:
            for ending in endings if suffix else _FORM_FACTORS if not series else [""]:
                names.add(f"{stem}{'PRO ' if pro else ''}{model.upper()}{ending}")
    return sorted(names)


def _filter_value(field: str, text: str) -> object:
    text = text.strip().strip("'\"")
    if field in _TEXT_FIELDS.split():
        return {"geolocation": text.upper(), "gpu_name": text.replace("_", " ")}.get(field, text)
    if field in _FLAG_FIELDS.split():
        if text.lower() not in ("true", "false"):
            raise UsageError(f"The filter on {field} takes true, false or any, not {text!r}.")
        return text.lower() == "true"
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise UsageError(f"The filter on {field} takes a number, not {text!r}.")
    number = float(text) * UNITS.get(field, 1)
    return int(number) if number.is_integer() else number


def _parse_filters(lines: tuple[str, ...]) -> tuple[list[Condition], set[str]]:
    """The user's conditions, and the fields that they speak of, if only to say `any`."""
    known = f"{_TEXT_FIELDS} {_FLAG_FIELDS} {_NUMBER_FIELDS}".split()
    conditions, fields = [], set()
    for line in lines:
        if _FILTER.sub("", line):
            examples = "inet_down>=500, datacenter=true or 'geolocation in [US,CA]'"
            raise UsageError(f"The filter {line!r} cannot be read. Write it like {examples}.")
        for found in _FILTER.finditer(line):
            field, spelling, text = found[1].lower(), found[2], found[3]
            if field not in known:
                raise UsageError(f"Offers have no field {field}.{suggestion(field, known)}")
            fields.add(field)
            if text.lower() == "any":
                continue
            name = _SPELLINGS.get(spelling, spelling.replace(" ", ""))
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


def conditions_for(settings: Settings, cuda: float | None) -> list[Condition]:
    """All but the price, the likeliest to empty the list first. Basic ones have no label.

    `cuda` is the version that the image and the project's packages are built for.
    """
    conditions, filtered = _parse_filters(settings.filter)
    if settings.type:
        names = [name for wanted in settings.type for name in _spellings(wanted)]

        def is_wanted(name: str) -> bool:
            return any(gpu_matches(wanted, str(name)) for wanted in settings.type)

        label = f"type={','.join(settings.type)}"
        conditions.insert(0, Condition("gpu_name", "in", names, label, test=is_wanted))
    capability, newest = capability_range(settings, cuda)
    if newest:
        label = f"image (CUDA {cuda:g} runs on no GPU above capability {newest:g})"
        conditions.append(Condition("compute_cap", "lte", round(newest * 100), label))
    least = [
        ("vram", "gpu_ram", settings.vram, 1000),
        ("ram", "cpu_ram", settings.ram, 1000),
        ("cores", "cpu_cores_effective", settings.cores, 1),
        ("capability", "compute_cap", capability, 100),
        ("cuda", "cuda_max_good", settings.cuda or cuda, 1),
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
    return conditions + [each for each in defaults if each.field not in filtered]
