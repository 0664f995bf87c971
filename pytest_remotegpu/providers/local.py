"""Provider `local`: the same agent, in subprocesses here, in place and with this Python."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from ..core.model import Instance, Offer
from .base import KEY_VARIABLES, OwnedProvider, Route


class LocalProvider(OwnedProvider):
    name = "local"
    in_place = True
    reconnects = False
    # Far more than a process takes to start: a short suite should look as it does in plain pytest.
    typical_boot = 20.0

    @property
    def most_machines(self) -> int:
        return os.cpu_count() or 1

    @property
    def login_patience(self) -> float:
        return 0.0

    def offers(self) -> list[Offer]:
        return [Offer(str(number), f"local-{number}", "") for number in range(256)]

    def routes(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        withheld = (*KEY_VARIABLES, "PYTEST_ADDOPTS")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in withheld and not name.startswith("COV_CORE_")
        }
        home = os.path.join(tempfile.gettempdir(), instance.id)
        return [Route([sys.executable, "-I", "-c", source], home, environment)]
