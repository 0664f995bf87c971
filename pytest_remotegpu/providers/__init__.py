"""Providers find, launch, list and destroy machines, and say how to reach them.

They know nothing of tests, and decide nothing about money or retries: the core does that, alike
for all of them. The contract is `Provider` in `base.py`, which is five methods (`offers`, `launch`,
`instances`, `destroy`, `connect`) and a `MachineTraits` value that describes the machines. A
provider also declares its own settings and the variables of its keys; `registry.py`, one level up,
collects those from all providers without importing their code.

A rented machine must end itself if the controller dies. So its start command, which `boot.py`
builds, runs a watchdog before anything else. `container.py` is the base for services that start a
container and put a proxy before its port, and `api.py` and `http.py` for those with a JSON API.
`images.py`, `cuda.py` and `gpus.py` choose an image, and the drivers and GPUs that can run it.

Each built-in provider is a module or package here. `compat.py` maps the first release's contract
onto this one. The names in `__all__` are public, and are listed in docs/providers/writing.md.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .. import values
from ..core.model import Instance, Offer, Status
from ..errors import (
    KeyRefused,
    MachineGone,
    NoOffers,
    OfferTaken,
    ProviderError,
    RentingRefused,
    SoldOut,
    UsageError,
)
from ..hookspecs import hookimpl
from ..options import Setting
from ..registry import provider_class
from ..settings import Settings
from .base import Finding, Launch, OwnedProvider, Provider, Route, Tunnel, Workload
from .lazy import lazy_exports
from .traits import MachineTraits, Tenancy

if TYPE_CHECKING:
    from ..agent.boot.watchdog import Watchdog
    from .api import ApiProvider
    from .container import PORT, ContainerProvider
    from .gpus import Flavor, offers_from
    from .http import Answer, Http, Limiter, PlainTransport, base_url, key_from

__all__ = [
    "PORT",
    "Answer",
    "ApiProvider",
    "ContainerProvider",
    "Finding",
    "Flavor",
    "Http",
    "Instance",
    "KeyRefused",
    "Launch",
    "Limiter",
    "MachineGone",
    "MachineTraits",
    "NoOffers",
    "Offer",
    "OfferTaken",
    "OwnedProvider",
    "PlainTransport",
    "Provider",
    "ProviderError",
    "RentingRefused",
    "Route",
    "Setting",
    "Settings",
    "SoldOut",
    "Status",
    "Tenancy",
    "Tunnel",
    "UsageError",
    "Watchdog",
    "Workload",
    "base_url",
    "hookimpl",
    "key_from",
    "load_provider",
    "offers_from",
    "values",
]
# These take a while to import, and providers `local`, `ssh` and `slurm` need none of them.
__getattr__ = lazy_exports(__name__, __all__, ".http", ".api", ".gpus", ".container")


def load_provider(settings: Settings, plugins: Iterable[object] = ()) -> Provider:
    """`plugins` are pytest's, which may implement the provider hook too."""
    return provider_class(settings.provider, plugins)(settings)
