"""The provider: turns Vast's offers and instances into ours, and builds the create request."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, ProviderError, RentingRefused, UsageError
from ...settings import Settings
from ...text import abbreviate, one_line
from ..api import ApiProvider, Row
from ..base import MACHINE_HOME, Finding, Launch, Route, Workload
from ..images import BAD_IMAGE, VAST_IMAGES, image_login, platform_for
from ..ssh import SSH, path_option, ssh_environment
from ..traits import MachineTraits
from . import KEY_VARIABLES
from .api import VariablesRefused, VastApi
from .onstart import Pieces, onstart_script, split_variables
from .search import OfferSearch, number

_LEAST_DISK_GB = 8
_BAD_HOST = re.compile(
    r"error response from daemon|failed to pull image|no space left on device|unexpected eof"
    r"|oci runtime create failed|failed to inject cdi devices|gpu error|docker_build\(\)"
    r"|secrets fetch failed",
    re.IGNORECASE,
)


def _text(row: Row, field: str) -> str:
    return str(row.get(field) or "").strip()


def _status(row: Row, is_public: bool) -> tuple[Status, str]:
    """`is_public` says that the image needs no login, so a refusal to pull it is the host's."""
    actual, message = _text(row, "actual_status"), one_line(_text(row, "status_msg"))
    if actual != "running":
        unauthorized = "unauthorized" in message.lower()
        if BAD_IMAGE.search(message) or (unauthorized and not is_public):
            return Status.PULL_REFUSED, message
        if unauthorized or _BAD_HOST.search(message):
            return Status.FAILED, message
    if _text(row, "intended_status") == "stopped" or actual == "stopped":
        return Status.REVOKED, "Vast has stopped it"
    # `exited` is also what a container reads between two restarts.
    if actual in ("exited", "offline", "unknown"):
        return Status.UNREACHABLE, f"its status is {actual}"
    # The status can lag behind the container, which has ports only once it runs.
    if actual == "running" or row.get("ports"):
        return Status.RUNNING, ""
    return Status.STARTING, message or actual


def _address(host: str, port: object) -> tuple[str, int] | None:
    is_usable = re.fullmatch(r"\w[\w.:-]*", host) and str(port).strip().isdecimal()
    return (host, int(str(port))) if is_usable else None


def _proxy(row: Row) -> tuple[str, int] | None:
    return _address(_text(row, "ssh_host"), row.get("ssh_port"))


def _addresses(row: Row) -> tuple[tuple[str, int], ...]:
    direct = None
    with contextlib.suppress(LookupError, TypeError):
        direct = _address(_text(row, "public_ipaddr"), row["ports"]["22/tcp"][0]["HostPort"])
    return tuple(filter(None, (direct, _proxy(row))))


def _instance(row: Row, is_public: bool) -> Instance:
    if not isinstance(row.get("id"), int):
        raise ProviderError("listing instances gave a row without an id")
    return Instance(
        str(row["id"]),
        _text(row, "label"),
        *_status(row, is_public),
        gpu=_text(row, "gpu_name"),
        price_per_hour=number(row, "dph_total") or 0.0,
        created_at=number(row, "start_date"),
        addresses=_addresses(row),
    )


def saved_variables_warning(api: VastApi) -> Iterator[Finding]:
    with contextlib.suppress(ProviderError):  # The key may lack the right to see them.
        if names := api.saved_variables():
            advice = (
                f"Vast gives the account's saved {abbreviate(names)} to every machine, where the "
                "host and the tests can read them. Remove any secret among them in Vast's settings"
            )
            yield Finding("variables", "warning", advice)


class VastProvider(ApiProvider):
    api: VastApi
    name = "vast"
    key_variables = KEY_VARIABLES
    traits = MachineTraits(
        keeps=True,
        images=VAST_IMAGES,
        image_torch="2.10.0",
        takes_image_login=True,
        links=("ssh", "logs"),
        variables_room=31_500,
        loader_room=12_400,
        # A host uploads its log only on request.
        log_request_gap=2.0,
        log_lag_polls=2,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.disk < _LEAST_DISK_GB:
            raise UsageError(f"Vast rents no disk under {_LEAST_DISK_GB} GB. Raise `disk`.")
        # A machine counts its lease from its own start, a minute or so before it is listed as
        # running, so the first lease is longer.
        self._first_lease = 2 * settings.lease
        self.traits = replace(self.traits, login_patience=self._first_lease)
        self.api = VastApi(lambda line: self.debug(line))
        self.prepare(Workload())
        self._shows_no_credit = False
        self._attached: set[str] = set()
        # The addresses that belong to Vast's SSH proxy, and not to a host.
        self._proxies: set[tuple[str, int] | None] = set()

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.api.secrets

    @property
    def masked(self) -> tuple[str, ...]:
        with contextlib.suppress(UsageError):
            if login := image_login(self.settings):
                return (*self.secrets, login.token)
        return self.secrets

    @property
    def cautions(self) -> tuple[str, ...]:
        no_credit = "The Vast account shows no credit, so Vast will probably refuse to rent."
        return tuple(
            filter(None, [self.api.key_change, no_credit if self._shows_no_credit else ""])
        )

    @property
    def image(self) -> str:
        return self.platform.image.name

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if any(key in (self.settings.image_login or "") for key in self.secrets):
            raise UsageError("`image-login` holds the account key. No machine gets it.")
        image_login(self.settings)

    def prepare(self, workload: Workload) -> None:
        self.platform = platform_for(VAST_IMAGES, self.settings, workload)
        self._search = OfferSearch(self.api, self.settings, self.platform)

    def check_access(self) -> float | None:
        try:
            credit = self.api.credit()
        except KeyRefused:
            self.api.instances(["remotegpu"])  # The key may lack only the right to see the credit.
            return None
        # No source says that an account without credit can never rent, so Vast gets to decide.
        self._shows_no_credit = credit is not None and credit <= 0
        return None if self._shows_no_credit else credit

    def diagnose(self) -> Iterator[Finding]:
        return saved_variables_warning(self.api)

    def offers(self) -> list[Offer]:
        return self._search.offers()

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        try:
            created = self._create(offer, launch, launch.variables)
        except VariablesRefused:
            # Nothing was rented. Vast's specification may forbid long values, so try short ones.
            created = self._create(offer, launch, *split_variables(launch.variables))
        return Instance(created, launch.label, Status.STARTING)

    def _create(
        self, offer: Offer, launch: Launch, variables: Mapping[str, str], pieces: Pieces = ()
    ) -> str:
        script = onstart_script(launch, self.api.http.base, self._first_lease, pieces)
        if len(script) >= 16_000:
            raise RentingRefused("the onstart script is past Vast's size limit")
        request: Row = {
            "client_id": "me",
            "image": self.image,
            "disk": math.ceil(self.settings.disk),
            "label": launch.label,
            "env": dict(variables),
            "user": "root",
            "cancel_unavail": True,
        }
        if login := image_login(self.settings):
            request["image_login"] = f"-u {login.user} -p {login.token} {login.registry}"
        if launch.loader:
            request.update(runtype="args", onstart="/bin/sh", args=["-c", script])
        else:
            request.update(runtype="ssh_direc ssh_proxy", onstart=script)
        return self.api.create(offer.id, request, self.renting_stopped)

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        rows = self.api.instances(labels)
        self._proxies.update(_proxy(row) for row in rows)
        return [_instance(row, not self.settings.image) for row in rows]

    def destroy(self, ids: Sequence[str]) -> None:
        self.api.destroy(ids)

    def take_kept(self, instance: Instance, access: str) -> None:
        self._attached.add(instance.id)

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        assert key
        if instance.id not in self._attached:
            # The onstart script installs the key too, so the login may work even if this fails.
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
            Route(
                [*ssh, "-p", str(port), f"root@{host}", remote],
                MACHINE_HOME,
                ssh_environment(),
                name,
            )
            for host, port in instance.addresses
            for name in ["proxy" if (host, port) in self._proxies else "direct"]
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

    def charges(self, since: float) -> dict[str, float]:
        totals: dict[str, float] = {}
        for row in self.api.charges(since, self.now()):
            name = _text(row, "source").removeprefix("instance-")
            totals[name] = totals.get(name, 0.0) + (number(row, "amount") or 0.0)
        return totals
