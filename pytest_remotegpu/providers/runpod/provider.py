"""Pods as machines on the HTTP link. A pod's log holds a copy of its journal."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from ...core.model import Instance, Offer, Status
from ...errors import SoldOut, UsageError
from ...settings import Settings
from ..api import ApiProvider, Row, destroy_each, seconds_of
from ..base import Launch, Tunnel
from ..container import PORT, WRITERS, ContainerProvider
from ..gpus import offers_from
from ..http import PlainTransport, base_url
from . import KEY_VARIABLES
from .api import RunpodApi
from .catalog import amount, flavors, placement_of
from .script import END_POD, preamble
from .watchdog import RunpodWatchdog

# A pod has no labels. Its name holds our part of the label, and this variable the user's.
_TEXT_VARIABLE = "REMOTEGPU_LABEL_TEXT"
_GPU_VARIABLE = "REMOTEGPU_GPU"
# Dollars an hour, for prices that are rounded to a cent.
_ROUNDING = 0.006
_STATES = {
    # Only the gateway's answer proves that it is ready, so it is tried even without a `runtime`.
    "RUNNING": (Status.RUNNING, ""),
    "EXITED": (Status.REVOKED, "it has been stopped"),
    "ERROR": (Status.FAILED, "RunPod reports an error. If others fail too, check `image`"),
}


class RunpodProvider(ApiProvider, ContainerProvider):
    api: RunpodApi
    name = "runpod"
    key_variables = KEY_VARIABLES
    traits = replace(
        ContainerProvider.traits,
        most_machines=16,
        takes_image_login=True,
        mirrors_journal=True,
        keeps=True,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        # A pod may be listed as running while its image is still being pulled.
        self.traits = replace(self.traits, login_patience=settings.boot_timeout)
        self.api = RunpodApi(lambda line: self.debug(line))
        self._proxy = base_url("RUNPOD_PROXY_URL", "https://{id}-{port}.proxy.runpod.net")
        # A create takes no price cap, so each pod's cost is compared with its offer afterwards.
        # These are the offers by label, and by flavor the costs that turned out higher.
        self._offered: dict[str, Offer] = {}
        self._costs: dict[str, float] = {}

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        placement_of(self.settings)
        if (login := self.settings.image_login) and not re.fullmatch(r"\w[\w-]*", login):
            raise UsageError(
                "RunPod takes no password with a request. Store the registry's login in its "
                "console, and set `image-login` to the id of that credential."
            )

    def check_access(self) -> None:
        self.api.pods()

    @property
    def _least_cuda(self) -> str | None:
        version = self.settings.cuda or self.cuda
        return f"{version:.1f}" if version else None

    def offers(self) -> list[Offer]:
        found = flavors(self.api, self.settings, self._least_cuda)
        return offers_from(found, self.settings, self.platform.needs)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        if overpriced := self._overpriced(offer, self._costs.get(offer.flavor, 0.0)):
            raise SoldOut(overpriced)
        self._offered[launch.label] = offer
        pod = self.api.create(self._request(offer, launch), self.renting_stopped)
        return Instance(pod["id"], launch.label, Status.STARTING)

    def _request(self, offer: Offer, launch: Launch) -> Row:
        settings, api = self.settings, self.api.http.base
        cloud, _, gpu = offer.flavor.split("/", 2)
        name, _, text = launch.label.partition(" ")
        shell, option, script = self.boot_command(launch, RunpodWatchdog, END_POD, api=api)
        variables = {
            # Quoted, as RunPod fills in a stored secret wherever a value names one in braces.
            _TEXT_VARIABLE: quote(text),
            _GPU_VARIABLE: offer.gpu,
            # Undocumented; dstack sends it to run as root, which installing Python needs.
            "RUNPOD_POD_USER": "0",
        }
        least = {
            "minCudaVersion": self._least_cuda,
            "minRamPerGpu": settings.ram and math.ceil(settings.ram / offer.count),
            "minVcpuCountPerGpu": settings.cores and math.ceil(settings.cores / offer.count),
        }
        request = {
            "name": name,
            "image": self.image,
            "registry": settings.image_login,
            "cloud": cloud.upper(),
            "dataCenterIds": list(placement_of(settings).data_centers),
            "disk": math.ceil(settings.disk),
            "gpu": {"id": gpu, "count": offer.count, **_given(least)},
            "entrypoint": [shell],
            "cmd": [option, preamble(api) + script],
            "env": _given(variables),
            "ports": [f"{PORT}/http"],
        }
        return _given(request)

    @staticmethod
    def _overpriced(offer: Offer, cost: float) -> str:
        if cost <= offer.price_per_hour + _ROUNDING:
            return ""
        return f"{offer.gpu} costs ${cost:.3f}/h, not the ${offer.price_per_hour:.3f}/h offered"

    def _misplaced(self, pod: Row, status: Status) -> tuple[Status, str] | None:
        """RunPod takes `dataCenterIds` as a preference. Only a running pod gets the upload."""
        wanted, place = placement_of(self.settings).data_centers, pod.get("dataCenterId")
        if wanted and place and place not in wanted:
            return Status.FAILED, f"RunPod put it in {place}, not in {' or '.join(wanted)}"
        if wanted and not place and status is Status.RUNNING:
            return Status.STARTING, "RunPod has not said which data centre it is in"
        return None

    def _instance(self, pod: Row) -> Instance:
        variables = pod["env"] if isinstance(pod.get("env"), dict) else {}
        text = unquote(str(variables.get(_TEXT_VARIABLE) or ""))
        label = f"{pod.get('name') or ''} {text}".rstrip()
        state, cost = str(pod.get("status")), amount(pod.get("cost"))
        status, detail = _STATES.get(state, (Status.STARTING, state.lower()))
        if status is Status.RUNNING and not pod.get("runtime"):
            detail = "its container has not started"
        if offer := self._offered.get(label):
            status, detail = self._misplaced(pod, status) or (status, detail)
            if overpriced := self._overpriced(offer, cost):
                self._costs[offer.flavor] = cost
                status, detail = Status.FAILED, overpriced
        gpu = str(variables.get(_GPU_VARIABLE) or "")
        return Instance(
            pod["id"], label, status, detail, gpu, cost, seconds_of(pod.get("createdAt"))
        )

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        return [self._instance(pod) for pod in self.api.pods() if pod.get("status") != "TERMINATED"]

    def destroy(self, ids: Sequence[str]) -> None:
        destroy_each(ids, self.api.delete)

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Tunnel]:
        url = self._proxy.replace("{id}", instance.id).replace("{port}", str(PORT))
        return [Tunnel(PlainTransport(url), self.token(instance.label), writers=WRITERS)]

    def read_log(self, instance_id: str) -> str:
        """The container's output; until there is any, RunPod's own log of pulling the image."""
        logs = (self.api.log(instance_id, source) for source in ("container", "system"))
        return next(filter(None, logs), "")


def _given(fields: Row) -> Row:
    return {name: value for name, value in fields.items() if value}
