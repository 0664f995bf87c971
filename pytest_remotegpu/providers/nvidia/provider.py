"""Tasks as machines on the logs link. A task's results stand in for its log."""

from __future__ import annotations

import contextlib
import math
import re
import shlex
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, OfferTaken, ProviderError, RentingRefused, UsageError
from ...options import DEFAULT_VRAM_GB
from ...protocol.frames import FRAME_TAG
from ...settings import Settings
from ...text import abbreviate, one_line
from ..api import ApiProvider, Row, destroy_each, refuse_missing, seconds_of
from ..base import Launch, real_keys
from ..container import ContainerProvider
from ..gpus import offers_from
from ..images import BAD_IMAGE, registry_of
from ..tags import label_of, tags_of
from . import KEY_VARIABLES, OWN_SETTINGS, RESULTS_KEY_VARIABLE, machines
from .api import SCOPES, TasksApi, TooManyTasks, has_ended
from .registry import Registry
from .relay import Relay

# A task that has just been cancelled may count against the account's cap a little longer.
_TRIES_AT_THE_CAP = 3
_REVOKED = ("CANCELED", "EXCEEDED_MAX_RUNTIME_DURATION")
_LONGEST_ON_GFN_S = 8 * 3600
# How long a task's first result may take to be listed, once the server has accepted its progress.
_POLLS_FOR_A_RESULT = 12
_NO_RESULTS = "NVIDIA accepts a task's progress but lists no results, so no test could report"
_NEEDS_KEY = f"a key with the scopes {SCOPES}, in NGC_API_KEY"
_NEEDS_RESULTS_KEY = (
    f"a second key, with only the Private Registry service, in {RESULTS_KEY_VARIABLE}. NVIDIA "
    "returns results only for tasks that upload to a registry, and the machines can read that key"
)
_NEEDS_ORGANISATION = "the NGC organisation that owns that registry, in `account` or NGC_CLI_ORG"
# A task's container has no capabilities, so apt can neither become its own user nor enter that
# user's folders. It must still install Python and git where the image lacks them.
_APT_WITHOUT_CAPABILITIES = """\
apt="${TMPDIR:-/tmp}/remotegpu-apt"
mkdir -p "$apt/partial" "$apt/lists/partial"
export APT_CONFIG="$apt/conf"
cat >"$apt/conf" <<END
APT::Sandbox::User "root";
APT::Install-Recommends "false";
Dir::State::Lists "$apt/lists";
Dir::Cache::Archives "$apt";
END
"""


def _label(task: Row) -> str:
    tags = task.get("tags") if isinstance(task.get("tags"), list) else None
    return label_of({name: text for name, _, text in (str(t).partition("=") for t in tags or ())})


def _field(task: Row, table: str, name: str) -> str:
    fields = task.get(table)
    return str(fields.get(name) or "") if isinstance(fields, dict) else ""


def _with_registry(image: str) -> str:
    """NVIDIA takes all before the first slash for the registry's host."""
    if registry_of(image) != "docker.io":
        return image
    path = image.removeprefix("docker.io/")
    return f"docker.io/{path}" if "/" in path else f"docker.io/library/{path}"


class NvidiaProvider(ApiProvider, ContainerProvider):
    api: TasksApi
    name = "nvidia"
    own_settings = OWN_SETTINGS
    key_variables = KEY_VARIABLES
    traits = replace(
        ContainerProvider.traits,
        exposes="its machines can read a key that writes to your registry",
        links=("logs",),
        # NVIDIA states no limit; these are far below what Linux allows one variable or argument.
        variables_room=48_000,
        loader_room=16_000,
    )
    unsupported: ClassVar = {
        "keep": "a task cannot be reached again. Leave it out",
        **dict.fromkeys(
            ("disk", "ram", "cores"), "choose an `instance-type` that has enough, and leave it out"
        ),
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.traits = replace(self.traits, priced=settings.rate is not None)
        self.api = TasksApi(settings.account, lambda line: self.debug(line))
        self._registry = Registry(settings.account, lambda line: self.debug(line))
        self._creating = threading.Lock()
        # By id: each task that we have created or listed, as last seen.
        self._tasks: dict[str, Row] = {}
        self._launched: set[str] = set()
        self._destroyed: set[str] = set()
        self._endings: dict[str, tuple[Status, str]] = {}
        # The labels of creates that certainly made no task.
        self._refused: set[str] = set()
        # By id: when a task with progress was first seen to have no result.
        self._silent_since: dict[str, float] = {}
        self._has_seen_a_result = False
        # Set once it is known that no task's results could be read.
        self._no_channel: ProviderError | None = None

    @property
    def secrets(self) -> tuple[str, ...]:
        return real_keys(self.api.key, self._registry.key)

    def check_access(self) -> None:
        self.api.check_scopes()
        if self._registry.key and self.api.accepts(self._registry.key):
            raise KeyRefused(
                f"The key in {RESULTS_KEY_VARIABLE} may manage tasks, and the machines could read "
                "it. Make one with only the Private Registry service"
            )

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        settings, registry = self.settings, self._registry
        types = machines.instance_types(settings)
        needs = {
            machines.NEEDS_INSTANCE_TYPE: types,
            _NEEDS_KEY: self.api.key,
            _NEEDS_RESULTS_KEY: registry.key and registry.key != self.api.key,
            _NEEDS_ORGANISATION: registry.organisation,
        }
        # A dry run makes no request, so it needs no keys.
        if not (settings.dry_run and types):
            refuse_missing(self.name, needs)
        registry.check_names()
        for name in ("budget", "max-price"):
            if name in settings.origins and not self.traits.priced:
                raise UsageError(
                    f"NVIDIA publishes no prices, so {settings.origins[name]} cannot be kept. "
                    "Set `rate` to your dollars per machine-hour."
                )
        machines.placement(settings)
        machines.flavors(settings)

    def offers(self) -> list[Offer]:
        # Every GPU here has the default amount of memory, even one that our table lacks.
        vram = self.settings.vram if self.settings.vram > DEFAULT_VRAM_GB else 0
        settings = replace(self.settings, vram=vram)
        return offers_from(machines.flavors(settings), settings, self.platform.needs)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        try:
            task = self._create(offer, launch)
        except (OfferTaken, RentingRefused, KeyRefused):
            self._refused.add(launch.label)
            raise
        return Instance(task["id"], launch.label, Status.QUEUED)

    def _create(self, offer: Offer, launch: Launch) -> Row:
        """At the account's cap on live tasks, it waits for one of the run's own to end."""
        tries = _TRIES_AT_THE_CAP
        while True:
            with self._creating:
                if self._no_channel:
                    raise self._no_channel
                others = self._launched - self._destroyed
                try:
                    task = self.api.create(self._request(offer, launch), self.renting_stopped)
                except TooManyTasks:
                    tries = _TRIES_AT_THE_CAP if others else tries - 1
                    if not tries:
                        raise
                else:
                    self._tasks[task["id"]] = task
                    self._launched.add(task["id"])
                    return task
            self.renting_stopped.wait(self.settings.poll)

    def _request(self, offer: Offer, launch: Launch) -> Row:
        settings = self.settings
        seconds = math.floor(launch.paid_until - self.now())
        if seconds < 1:
            raise OfferTaken("its time ran out while it waited for another task to end")
        placement = machines.placement(settings)
        if placement.get("backend") == "GFN":
            seconds = min(seconds, _LONGEST_ON_GFN_S)
        kind = {"gpu": offer.gpu, "instanceType": offer.flavor}
        command = self.boot_command(launch, Relay, clock=self.api.http.base, poll=settings.poll)
        command[-1] = _APT_WITHOUT_CAPABILITIES + command[-1]
        task_name = launch.label.partition(" ")[0]
        return {
            "name": task_name,
            "tags": [f"{name}={text}" for name, text in tags_of(launch.label).items()],
            "gpuSpecification": {**kind, **placement},
            "containerImage": _with_registry(self.image),
            "containerArgs": shlex.join(command),
            "containerEnvironment": [{"key": k, "value": v} for k, v in launch.variables.items()],
            "maxRuntimeDuration": f"PT{seconds}S",
            "maxQueuedDuration": f"PT{min(seconds, math.ceil(settings.boot_timeout))}S",
            # The default is an hour, and it may not exceed `maxRuntimeDuration`.
            "terminationGracePeriodDuration": "PT1S",
            **self._registry.upload_fields(task_name),
        }

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        """An ended task is listed, with the reason, if `labels` names it and until `destroy`."""
        known = {
            i: task for i, task in self._tasks.copy().items() if _label(task) in (labels or ())
        }
        # A listing reads the account's whole history, so it serves only to find unknown tasks.
        unknown = set(labels or ()) - set(map(_label, known.values())) - self._refused
        tasks = {t["id"]: t for t in self.api.live_tasks()} if unknown or not labels else {}
        for task_id, last in known.items():
            if task_id not in tasks and (
                task := last if has_ended(last) else self.api.task(task_id)
            ):
                tasks[task_id] = task
        self._tasks.update({i: task for i, task in tasks.items() if _label(task)})
        return [
            Instance(
                task["id"],
                _label(task),
                *self._status(task),
                gpu=_field(task, "gpuSpecification", "gpu"),
                price_per_hour=self.settings.rate or 0.0,
                created_at=seconds_of(task.get("createdAt")),
            )
            for task in tasks.values()
            if not (has_ended(task) and task["id"] in self._destroyed)
        ]

    def _status(self, task: Row) -> tuple[Status, str]:
        status, kind = task.get("status"), _field(task, "gpuSpecification", "instanceType")
        if status == "QUEUED":
            return Status.QUEUED, f"waiting for capacity for {kind}"
        if status == "EXCEEDED_MAX_QUEUED_DURATION":
            return Status.FAILED, f"NVIDIA had no capacity for {kind} within the `boot-timeout`"
        if status == "RUNNING" and self._drops_results(task):
            return Status.FAILED, _NO_RESULTS
        if not has_ended(task):
            return (Status.RUNNING, "") if status == "RUNNING" else (Status.STARTING, str(status))
        if task["id"] not in self._endings:
            self._endings[task["id"]] = self._ending(task)
        return self._endings[task["id"]]

    def _drops_results(self, task: Row) -> bool:
        """Whether the server accepts progress but stores no results. If so, renting stops."""
        if self._has_seen_a_result or not task.get("percentComplete"):
            return False
        now = time.monotonic()
        waited = now - self._silent_since.setdefault(task["id"], now)
        if waited < _POLLS_FOR_A_RESULT * self.settings.poll:
            return False
        with contextlib.suppress(ProviderError):
            if not self._results(task["id"]):
                self._no_channel = RentingRefused(_NO_RESULTS)
                return True
        return False

    def _ending(self, task: Row) -> tuple[Status, str]:
        words = [f"its task is {task['status']}", _field(task, "healthInfo", "error")]
        with contextlib.suppress(ProviderError):
            words += self.api.events(task["id"])[-1:]
        # Decided before the machine's output is added, since BAD_IMAGE ends the whole run.
        status = Status.BAD_IMAGE if BAD_IMAGE.search(" ".join(words)) else Status.FAILED
        if task["status"] in _REVOKED:
            status = Status.REVOKED
        with contextlib.suppress(ProviderError):
            lines = self.read_log(task["id"]).splitlines()
            words += [line for line in lines if FRAME_TAG not in line][-1:]
        return status, "; ".join(one_line(each, 120) for each in words if each)

    def destroy(self, ids: Sequence[str]) -> None:
        ended: list[Row | None] = []

        def cancel(task_id: str) -> None:
            ended.append(self.api.cancel(task_id))
            self._destroyed.add(task_id)

        try:
            destroy_each(ids, cancel)
        finally:
            for task in filter(None, ended):
                self._registry.delete_model(task)

    def _results(self, task_id: str) -> list[Row]:
        try:
            rows = self.api.results(task_id)
        except KeyRefused as refusal:
            self._no_channel = refusal
            raise
        self._has_seen_a_result |= bool(rows)
        return rows

    def read_log(self, instance_id: str) -> str:
        # The sidecar appends a UUID to the name in the progress file.
        chunks = {
            int(found[1]): _field(row, "metadata", "lines")
            for row in self._results(instance_id)
            if (found := re.match(r"j([0-9]{6})(_|$)", str(row.get("name"))))
        }
        lines = [line for number in sorted(chunks) for line in chunks[number].splitlines()]
        if gaps := [str(n) for n in range(max(chunks, default=0)) if n and n not in chunks]:
            lines.append(f"NVIDIA has no record of chunk {abbreviate(gaps)} of its output")
        return "\n".join(dict.fromkeys(lines))
