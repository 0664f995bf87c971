"""The base of providers that start a container of our choice, and put a proxy before its port."""

from __future__ import annotations

import hmac
import os
import sys

from ..agent.boot import container
from ..agent.boot.packets import hash_token
from ..agent.boot.watchdog import Watchdog
from ..core.model import Instance
from ..settings import Settings
from .base import Launch, Provider, Workload
from .boot import literal, python_script, standalone, watchdog_orders
from .images import PUBLIC_IMAGES, platform_for
from .traits import MachineTraits

# The gateway's port. It is an unusual one, to stay clear of servers that tests start.
PORT = 17878
# For `Tunnel.writers`. One request at a time gets about 2 MiB/s at a round trip of 100 ms.
WRITERS = 8


class ContainerProvider(Provider):
    traits = MachineTraits(links=("http",), images=PUBLIC_IMAGES, image_torch="2.10.0")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._seed = os.urandom(32)
        # By label: those of the machines that earlier runs have kept.
        self._tokens: dict[str, str] = {}
        self._choose_platform(Workload())

    @property
    def image(self) -> str:
        return self.platform.image.name

    def prepare(self, workload: Workload) -> None:
        self._choose_platform(workload)

    def _choose_platform(self, workload: Workload) -> None:
        self.platform = platform_for(self.traits.images or PUBLIC_IMAGES, self.settings, workload)
        # The version that the host's driver must have.
        self.cuda = self.platform.needs.driver

    def token(self, label: str) -> str:
        """The gateway's token. It differs by machine, so no host can control another's."""
        return self._tokens.get(label) or hmac.new(self._seed, label.encode(), "sha256").hexdigest()

    def access_to(self, instance: Instance) -> str:
        return self.token(instance.label)

    def take_kept(self, instance: Instance, access: str) -> None:
        self._tokens[instance.label] = access

    def token_hash(self, label: str) -> str:
        return hash_token(self.token(label))

    def boot_command(
        self,
        launch: Launch,
        watchdog: type[Watchdog] = Watchdog,
        last_resort: str | None = None,
        **more_orders: object,
    ) -> list[str]:
        """Runs the watchdog, and the gateway or the logs link's loader. It holds no secret."""
        orders = {
            **watchdog_orders(launch, self.settings.lease),
            "token_hash": self.token_hash(launch.label),
            "port": PORT,
            # Secrets are masked only when they reach the controller, and others may read a log.
            "mirror": self.traits.mirrors_journal and not self.settings.secret,
            **more_orders,
        }
        source = standalone(container, sys.modules[watchdog.__module__])
        call = f"run_container({watchdog.__name__}({literal(orders)}))"
        return ["/bin/sh", "-c", python_script(source, call, last_resort)]
