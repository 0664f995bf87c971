"""Provider `local`: the same agent, in subprocesses here, in place and with this Python."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from ..core.model import Instance, Offer
from ..errors import NoOffers, UsageError
from ..registry import withheld_variables
from ..settings import Settings
from .base import OwnedProvider, Route, Workload
from .traits import MachineTraits, Tenancy


class LocalProvider(OwnedProvider):
    name = "local"
    traits = MachineTraits(
        tenancy=Tenancy.LOCAL,
        # Far more than a process takes to start, so that a short suite gets only one shard.
        typical_boot=20.0,
        most_machines=os.cpu_count() or 1,
        reconnects=False,
        login_patience=0.0,
    )
    unsupported: ClassVar[Mapping[str, str]] = {
        "matrix": "it has only this computer's GPU. Leave it out",
    }

    def offers(self) -> list[Offer]:
        if sys.platform == "win32":
            raise UsageError("Provider local needs Linux or macOS. On Windows, run it in WSL.")
        return [Offer(str(number), f"local-{number}", "") for number in range(256)]

    def offers_for(self, settings: Settings, workload: Workload) -> list[Offer]:
        raise NoOffers("this computer does not have it, and provider local has no other")

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        withheld = (*withheld_variables(), "PYTEST_ADDOPTS")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in withheld and not name.startswith("COV_CORE_")
        }
        home = os.path.join(tempfile.gettempdir(), instance.id)
        return [Route([sys.executable, "-I", "-c", source], home, environment)]
