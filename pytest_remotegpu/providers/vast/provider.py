"""What we make of Vast's offers and instances."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, ProviderError, RentingRefused, UsageError
from ...settings import Settings
from ...text import one_line
from ..api import ApiProvider, Row
from ..base import MACHINE_HOME, Launch, Route, Workload
from ..images import Images, image_login, needed_cuda
from ..ssh import SSH, path_option
from .api import VastApi
from .onstart import onstart_script
from .search import OfferSearch, number

# Each has Python 3.12, git, g++ and nvcc. Hosts often hold Vast's own images already.
_CUDA_IMAGE = "vastai/base-image:cuda-{}-cudnn-devel-ubuntu24.04-py312-2026-09-07"
_IMAGES = Images(
    "vastai/pytorch:2.10.0-cu128-cuda-12.9-mini-py312-2026-08-21",
    _CUDA_IMAGE.format("12.8.1"),
    _CUDA_IMAGE.format("13.0.3"),
)
_LEAST_DISK_GB = 8
_BAD_IMAGE = re.compile("manifest unknown|unauthorized", re.IGNORECASE)
_BAD_HOST = re.compile(
    r"error response from daemon|failed to pull image|no space left on device|unexpected eof"
    r"|oci runtime create failed|failed to inject cdi devices|gpu error|docker_build\(\)"
    r"|secrets fetch failed",
    re.IGNORECASE,
)


def _text(row: Row, field: str) -> str:
    return str(row.get(field) or "").strip()


def _status(row: Row) -> tuple[Status, str]:
    actual, message = _text(row, "actual_status"), one_line(_text(row, "status_msg"))
    if actual != "running" and _BAD_IMAGE.search(message):
        return Status.BAD_IMAGE, message
    if actual != "running" and _BAD_HOST.search(message):
        return Status.FAILED, message
    if _text(row, "intended_status") == "stopped" or actual == "stopped":
        return Status.REVOKED, "Vast has stopped it"
    # `exited` is also what a container reads between two restarts.
    if actual in ("exited", "offline", "unknown"):
        return Status.UNREACHABLE, f"its status is {actual}"
    return (Status.RUNNING, "") if actual == "running" else (Status.STARTING, message or actual)


def _addresses(row: Row) -> tuple[tuple[str, int], ...]:
    direct = None
    with contextlib.suppress(LookupError, TypeError):
        direct = row["ports"]["22/tcp"][0]["HostPort"]
    pairs = [(_text(row, "public_ipaddr"), direct), (_text(row, "ssh_host"), row.get("ssh_port"))]
    return tuple(
        (host, int(str(port)))
        for host, port in pairs
        if re.fullmatch(r"\w[\w.:-]*", host) and str(port).strip().isdecimal()
    )


def _instance(row: Row) -> Instance:
    if not isinstance(row.get("id"), int):
        raise ProviderError("listing instances gave a row without an id")
    return Instance(
        str(row["id"]),
        _text(row, "label"),
        *_status(row),
        gpu=_text(row, "gpu_name"),
        price_per_hour=number(row, "dph_total") or 0.0,
        created_at=number(row, "start_date"),
        addresses=_addresses(row),
    )


class VastProvider(ApiProvider):
    api: VastApi
    name = "vast"
    links = ("ssh", "logs")
    image_torch = "2.10.0"
    takes_image_login = True
    keeps = True
    variables_room = 31_500
    loader_room = 12_600

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.disk < _LEAST_DISK_GB:
            raise UsageError(f"Vast rents no disk under {_LEAST_DISK_GB} GB. Raise `disk`.")
        self._workload = Workload()
        self.api = VastApi(lambda line: self.debug(line))
        self.prepare(self._workload)
        self._attached: set[str] = set()

    @property
    def masked(self) -> tuple[str, ...]:
        with contextlib.suppress(UsageError):
            if login := image_login(self.settings):
                return (*self.secrets, login.token)
        return self.secrets

    @property
    def image(self) -> str:
        return _IMAGES.choose(self.settings, self._workload)

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if any(key in (self.settings.image_login or "") for key in self.secrets):
            raise UsageError("`image-login` holds the account key. No machine gets it.")
        image_login(self.settings)

    def prepare(self, workload: Workload) -> None:
        self._workload = workload
        self._search = OfferSearch(self.api, self.settings, needed_cuda(self.image, workload))

    def log_interval(self, machines: int) -> float:
        # Requests are 2 s apart, and a host takes a poll or two to upload its log.
        return max(self.settings.poll, 2 * machines) + 2 * self.settings.poll

    def check_access(self) -> float | None:
        try:
            return self.api.credit()
        except KeyRefused:
            self.api.instances(["remotegpu"])  # The key may lack only the right to see the credit.
            return None

    def offers(self) -> list[Offer]:
        return self._search.offers()

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        script = onstart_script(launch, self.api.http.base, self.settings.lease)
        if len(script) >= 16_000:
            raise RentingRefused("the onstart script is past Vast's size limit")
        request: Row = {
            "client_id": "me",
            "image": self.image,
            "disk": math.ceil(self.settings.disk),
            "label": launch.label,
            "env": dict(launch.variables),
            "user": "root",
            "cancel_unavail": True,
        }
        if login := image_login(self.settings):
            request["image_login"] = f"-u {login.user} -p {login.token} {login.registry}"
        if launch.loader:
            request.update(runtype="args", onstart="/bin/sh", args=["-c", script])
        else:
            request.update(runtype="ssh_direc ssh_proxy", onstart=script)
        created = self.api.create(offer.id, request, self.renting_stopped)
        return Instance(created, launch.label, Status.STARTING)

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        return [_instance(row) for row in self.api.instances(labels)]

    def destroy(self, ids: Sequence[str]) -> None:
        self.api.destroy(ids)

    def routes(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        assert key
        if instance.id not in self._attached:
            # The onstart script installs the key too, so a failure here need not be the end.
            with contextlib.suppress(ProviderError):
                self.api.attach_key(instance.id, key.with_suffix(".pub").read_text().strip())
                self._attached.add(instance.id)
        options = {
            "IdentityFile": path_option(key),
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "StrictHostKeyChecking": "accept-new",
            "UserKnownHostsFile": path_option(key.with_name("known_hosts-" + instance.id)),
            "GlobalKnownHostsFile": os.devnull,
            "ControlPath": "none",
            "LogLevel": "ERROR",
        }
        ssh = [*SSH, *(f"-o{name}={value}" for name, value in options.items())]
        # The watchdog writes this script, once the deadline is armed.
        remote = f'exec "$HOME/remotegpu/python" -I -c {shlex.quote(source)}'
        return [
            Route([*ssh, "-p", str(port), f"root@{host}", remote], MACHINE_HOME)
            for host, port in instance.addresses
        ]

    def read_log(self, instance_id: str) -> str:
        return self.api.log(instance_id)

    def transfer_costs(self, since: float) -> dict[str, float]:
        costs: dict[str, float] = {}
        for row in self.api.charges(since, self.now()):
            for item in row.get("items") or ():
                if isinstance(item, dict) and item.get("type") in ("bwd", "bwu"):
                    name = _text(row, "source").removeprefix("instance-")
                    costs[name] = costs.get(name, 0.0) + (number(item, "amount") or 0.0)
        return costs
