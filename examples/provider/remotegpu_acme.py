"""Provider `acme`, for a made-up cloud that bills a container until its command exits."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pytest_remotegpu.providers import (
    PORT,
    Answer,
    ContainerProvider,
    Flavor,
    Http,
    Instance,
    KeyRefused,
    Launch,
    Limiter,
    Offer,
    OfferTaken,
    PlainTransport,
    Provider,
    ProviderError,
    Setting,
    Settings,
    Status,
    Tunnel,
    UsageError,
    base_url,
    hookimpl,
    key_from,
    offers_from,
    values,
)

# Also --remote-gpu-acme-region, REMOTE_GPU_ACME_REGION, and `acme-region` in [tool.remotegpu].
# Each region lists only its own machines, so `ps` and `reap` need it too.
REGION = Setting(
    "acme-region", values.choice("eu", "us"), "eu", "where Acme's machines are", finds_machines=True
)


class AcmeProvider(ContainerProvider):
    name = "acme"
    traits = replace(ContainerProvider.traits, typical_boot=60.0, most_machines=8)
    own_settings = (REGION,)
    key_variables = ("ACME_API_KEY",)
    unsupported: ClassVar[Mapping[str, str]] = {"filter": "use `type`, `vram` or `max-price`"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._key = key_from(*self.key_variables)
        base = f"{base_url('ACME_URL', 'https://api.acme.invalid')}/{settings[REGION]}"
        self._http = Http(base, self._key, lambda line: self.debug(line))
        self._limiter = Limiter(gap=0.1, burst=20)

    @property
    def account(self) -> str:
        return f"acme {self._http.base}"

    def _call(self, method: str, path: str, also: int = 200, **request: Any) -> Answer:
        """Any status but 200 and `also` is an error."""
        if not self._key:
            raise UsageError("Provider acme needs a key. Set ACME_API_KEY.")
        answer = self._http.call(method, path, self._limiter, **request)
        if answer.status == 401:
            raise KeyRefused("Acme refuses the key. Check ACME_API_KEY")
        if answer.status not in (200, also):
            raise ProviderError(f"{method} {path} failed: {answer.message}")
        return answer

    def offers(self) -> list[Offer]:
        rows = self._call("GET", "/flavors").data["flavors"]
        flavors = [Flavor(row["id"], row["gpu"], row["price"], row["count"]) for row in rows]
        return offers_from(flavors, self.settings, self.cuda)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        body = {
            "flavor": offer.flavor,
            "name": launch.label,
            "image": self.image,
            "command": self.boot_command(launch),
            "port": PORT,
        }
        # `once`: a request that may have rented is never sent again.
        answer = self._call("POST", "/machines", 409, body=body, once=self.renting_stopped)
        if answer.status == 409:
            raise OfferTaken(answer.message)
        return _instance(answer.data)

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        found: list[Instance] = []
        after = "0"
        while rows := self._call("GET", "/machines", query={"after": after}).data["machines"]:
            found += map(_instance, rows)
            after = found[-1].id
        return found

    def destroy(self, ids: Sequence[str]) -> None:
        for each in ids:
            self._call("DELETE", f"/machines/{each}", 404)

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Tunnel]:
        transport = PlainTransport(f"{self._http.base}/proxy/{instance.id}")
        return [Tunnel(transport, self.token(instance.label))]


def _instance(row: dict[str, Any]) -> Instance:
    status = Status.RUNNING if row["running"] else Status.STARTING
    return Instance(str(row["id"]), row["name"], status)


@hookimpl
def pytest_remotegpu_providers() -> list[type[Provider]]:
    return [AcmeProvider]
