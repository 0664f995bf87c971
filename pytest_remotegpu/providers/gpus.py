"""Facts about GPU models, and offers from a provider's fixed kinds of machine."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.model import Offer
from ..errors import NoOffers
from ..settings import Settings
from ..values import gpu_key, gpu_matches
from .cuda import CudaNeeds

DEFAULT_CAPABILITY = 7.5
# By compute capability: each model, and the memory in GB of its smallest variant.
_MODELS = {
    6.0: "P100=12",
    6.1: "P4=8 P40=24 GTX1080=8 GTX1080Ti=11",
    7.0: "V100=16",
    7.5: "T4=16 RTX2060=6 RTX2070=8 RTX2080=8 RTX2080Ti=11",
    8.0: "A30=24 A100=40 A800=40",
    8.6: """A2=16 A10=24 A10G=24 A16=16 A40=48 RTXA2000=6 RTXA4000=16 RTXA4500=20 RTXA5000=24
        RTXA6000=48 RTX3060=8 RTX3060Ti=8 RTX3070=8 RTX3070Ti=8 RTX3080=10 RTX3080Ti=12
        RTX3090=24 RTX3090Ti=24""",
    8.9: """L4=24 L20=48 L40=48 L40S=48 RTX2000Ada=16 RTX4000Ada=20 RTX4000SFFAda=20
        RTX4500Ada=24 RTX5000Ada=32 RTX6000Ada=48 RTX4060=8 RTX4060Ti=8 RTX4070=12 RTX4070Ti=12
        RTX4080=16 RTX4090=24""",
    9.0: "H20=96 H100=80 H200=141 H800=80 GH200=96",
    10.0: "B200=180 GB200=186",
    10.3: "B300=270 GB300=279",
    12.0: """RTX5060=8 RTX5060Ti=8 RTX5070=12 RTX5070Ti=16 RTX5080=16 RTX5090=32 RTXPRO4000=24
        RTXPRO4500=32 RTXPRO5000=48 RTXPRO6000=96""",
}
_FACTS = {
    gpu_key(model): (float(memory), capability)
    for capability, entries in _MODELS.items()
    for model, memory in (entry.split("=") for entry in entries.split())
}


def facts_of(name: str) -> tuple[float, float] | None:
    """Memory in GB and compute capability, from a name such as `NVIDIA A100-SXM4-80GB`."""
    words = re.split(r"[\s_-]+", name)
    keys = (gpu_key("".join(words[:length])) for length in range(len(words), 0, -1))
    facts = next((_FACTS[key] for key in keys if key in _FACTS), None)
    stated = re.search(r"\b(\d+) ?GB\b", " ".join(words), re.IGNORECASE)
    return (float(stated[1]), facts[1]) if facts and stated else facts


@dataclass(frozen=True)
class Bound:
    capability: float
    # The setting or fact that imposes it, for messages.
    label: str


def capability_range(settings: Settings, needs: CudaNeeds) -> tuple[Bound, Bound | None]:
    """The oldest and the newest GPU that both the settings and the code allow."""
    wanted = settings.capability or DEFAULT_CAPABILITY
    least, most = Bound(wanted, f"capability={wanted:g}"), None
    label = f"the limit that {needs.limited_by} runs on no GPU {{}} capability {{:g}}"
    if needs.oldest_gpu and needs.oldest_gpu > wanted:
        least = Bound(needs.oldest_gpu, label.format("below", needs.oldest_gpu))
    if needs.newest_gpu:
        most = Bound(needs.newest_gpu, label.format("above", needs.newest_gpu))
    return least, most


@dataclass(frozen=True)
class Flavor:
    """A kind of machine. A condition on something that is None counts as met."""

    id: str
    gpu: str
    price_per_hour: float
    count: int = 1
    # Per GPU; 0 takes it from the table of models.
    vram_gb: float = 0.0
    ram_gb: float | None = None
    cores: float | None = None
    disk_gb: float | None = None

    @property
    def memory(self) -> float:
        return self.vram_gb or (facts_of(self.gpu) or (0.0, 0.0))[0]

    @property
    def capability(self) -> float:
        return (facts_of(self.gpu) or (0.0, 0.0))[1]


def _conditions(settings: Settings, needs: CudaNeeds) -> dict[str, Callable[[Flavor], bool]]:
    """Tests of a flavor, by their wording in messages. The most selective come first."""
    found: dict[str, Callable[[Flavor], bool]] = {}
    if price := settings.max_price:
        found[f"max-price={price:g}"] = lambda flavor: flavor.price_per_hour <= price + 1e-4
    least, most = capability_range(settings, needs)
    if most:
        found[most.label] = lambda flavor: flavor.capability <= most.capability
    if settings.type:
        found[f"type={','.join(settings.type)}"] = lambda flavor: any(
            gpu_matches(wanted, flavor.gpu, flavor.memory) or gpu_key(wanted) == gpu_key(flavor.id)
            for wanted in settings.type
        )

    def at_least(field: str, amount: float) -> Callable[[Flavor], bool]:
        return lambda flavor: getattr(flavor, field) is None or getattr(flavor, field) >= amount

    amounts = [
        ("ram", "ram_gb", settings.ram),
        ("cores", "cores", settings.cores),
        ("vram", "memory", settings.vram),
        ("count", "count", settings.count),
        ("disk", "disk_gb", settings.disk),
    ]
    found.update({f"{name}={n:g}": at_least(field, n) for name, field, n in amounts if n})
    # A model that is not in the table is assumed to have the default capability, and no more.
    found[least.label] = lambda flavor: (
        (flavor.capability or DEFAULT_CAPABILITY) >= least.capability
    )
    return found


def offers_from(
    flavors: Iterable[Flavor], settings: Settings, cuda: CudaNeeds | float | None
) -> list[Offer]:
    """The flavors that fit, cheapest first, each repeated on as many made-up hosts as a run needs.

    `cuda` is what the image and the project need, or only the version that they are built for.
    """
    needs = cuda if isinstance(cuda, CudaNeeds) else CudaNeeds.of_toolkit(cuda)
    ranked = sorted(flavors, key=lambda flavor: flavor.price_per_hour)
    conditions = _conditions(settings, needs)
    fitting = [each for each in ranked if all(holds(each) for holds in conditions.values())]
    if not fitting:
        raise NoOffers(_why_none(ranked, conditions))
    # Of each GPU model, offer only the smallest machine, or a replacement could have eight GPUs.
    fewest = {each.gpu: min(f.count for f in fitting if f.gpu == each.gpu) for each in fitting}
    hosts = (settings.shards or 64) * (settings.retries + 1)
    return [
        offer
        for flavor in fitting
        if flavor.count == fewest[flavor.gpu]
        for offer in _copies(flavor, min(hosts, 512))
    ]


def _copies(flavor: Flavor, hosts: int) -> list[Offer]:
    price, memory, capability = flavor.price_per_hour, flavor.memory, flavor.capability
    names = (f"{flavor.id}#{number}" for number in range(hosts))
    # The whole price is billed while the image is pulled.
    return [
        Offer(name, name, flavor.gpu, price, price, 0.0, memory, capability, flavor.count)
        for name in names
    ]


def _why_none(ranked: list[Flavor], conditions: dict[str, Callable[[Flavor], bool]]) -> str:
    if not ranked:
        return "the provider has no GPU free. Try again later"
    for label in conditions:
        for flavor in ranked:
            if all(holds(flavor) for other, holds in conditions.items() if other != label):
                return (
                    f"no offer meets {label}. Without that condition, the cheapest fit is "
                    f"{flavor.gpu} ({flavor.memory:.0f} GB) at ${flavor.price_per_hour:.3f}/h"
                )
    return f"no offer meets all of: {', '.join(conditions)}. Loosen them, or try again later"
