"""What an endpoint's workers are sure to have, and the most that they cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...settings import Settings
from ...values import gpu_key, gpu_matches
from ..cuda import CudaNeeds
from ..vast.conditions import UNITS, Condition, conditions_for

_LEAST = ("vram", "capability", "cuda", "disk", "ram", "cores")
_SIGNS = {"eq": "=", "neq": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}


@dataclass(frozen=True)
class Plan:
    image: str
    max_price: float
    # Estimated dollars for a new worker's downloads.
    transfer_usd: float
    idle_s: int
    max_workers: int
    types: list[str]
    count: int
    least: dict[str, float]
    filters: list[str]

    @property
    def gpu(self) -> str:
        return " or ".join(self.types) or "any GPU"

    def shortfalls(self, settings: Settings, cuda: float | None) -> Iterator[str]:
        """The settings that some worker of this endpoint might not meet."""
        wanted = settings.type
        if wanted and not (self.types and all(_among(each, wanted) for each in self.types)):
            yield f"type={','.join(wanted)} (it takes {self.gpu})"
        if settings.count != self.count and ("count" in settings.origins or settings.count > 1):
            yield f"count={settings.count} (it has {self.count})"
        for name, amount in least_of(settings, cuda).items():
            if amount > (has := self.least.get(name, 0)):
                yield f"{name}={amount:g}" + (f" (it has {has:g})" if has else "")
        yield from (f"filter {each}" for each in settings.filter if each not in self.filters)
        if settings.max_price and settings.max_price < self.max_price:
            yield f"max-price={settings.max_price:g} (it pays up to {self.max_price:g})"
        if settings.image and settings.image != self.image:
            yield f"image={settings.image} (it has {self.image})"


def _among(model: str, wanted: tuple[str, ...]) -> bool:
    return any(gpu_key(each) == gpu_key(model) or gpu_matches(each, model) for each in wanted)


def least_of(settings: Settings, cuda: float | None) -> dict[str, float]:
    amounts = {name: getattr(settings, name) for name in _LEAST} | {"cuda": settings.cuda or cuda}
    return {name: amount for name, amount in amounts.items() if amount}


def search_text(settings: Settings, needs: CudaNeeds, max_price: float) -> str:
    """The conditions on offers, as `vastai search offers` takes them."""
    price = Condition("dph_total", "lte", max_price)
    # A later condition on a field replaces an earlier one, so no filter can lift the price.
    return " ".join(map(_spelled, [*conditions_for(settings, needs), price]))


def _spelled(condition: Condition) -> str:
    def word(value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, (int, float)):
            return f"{value / UNITS.get(condition.field, 1):.6f}".rstrip("0").rstrip(".")
        return str(value).replace(" ", "_")

    field, operator, value = condition.field, condition.operator, condition.value
    if operator in _SIGNS:
        return f"{field}{_SIGNS[operator]}{word(value)}"
    return f"{field} {operator} [{','.join(map(word, value))}]"
