"""Tasks as machines on the logs link. A task's results stand in for its log."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import shlex
import threading
from collections.abc import Collection, Sequence
from typing import ClassVar

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, OfferTaken, ProviderError, UsageError
from ...options import DEFAULT_VRAM_GB
from ...protocol.frames import FRAME_TAG
from ...settings import Settings
from ...text import abbreviate, one_line
from ..api import ApiProvider, Row, destroy_each, seconds_of
from ..base import Launch
from ..container import ContainerProvider
from ..gpus import offers_from
from ..images import BAD_IMAGE
from ..tags import label_of, tags_of
from . import machines
from .api import TasksApi, TooManyTasks, has_ended
from .relay import Relay

# A task that has just been cancelled may count against the account's cap a little longer.
_TRIES_AT_THE_CAP = 3
_TAKEN_AWAY = ("CANCELED", "EXCEEDED_MAX_RUNTIME_DURATION")
_LONGEST_ON_GFN_S = 8 * 3600


def _label(task: Row) -> str:
    tags = task.get("tags") if isinstance(task.get("tags"), list) else None
    return label_of({name: text for name, _, text in (str(t).partition("=") for t in tags or ())})


def _field(task: Row, table: str, name: str) -> str:
    fields = task.get(table)
    return str(fields.get(name) or "") if isinstance(fields, dict) else ""


class NvidiaProvider(ApiProvider, ContainerProvider):
    api: TasksApi
    name = "nvidia"
    links = ("logs",)
    # NVIDIA states no limit; these are far below what Linux allows one variable or argument.
    variables_room = 48_000
    loader_room = 16_000
    unsupported: ClassVar = {
        "keep": "a task cannot be reached again. Leave it out",
        **dict.fromkeys(
            ("disk", "ram", "cores"), "choose an `instance-type` that has enough, and leave it out"
        ),
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.api = TasksApi(settings.account, lambda line: self.debug(line))
        self._creating = threading.Lock()
        # By id: the label of each task that we have launched or looked for.
        self._watched: dict[str, str] = {}
        self._destroyed: set[str] = set()
        self._endings: dict[str, tuple[Status, str]] = {}
        self._results_refused: KeyRefused | None = None

    @property
    def priced(self) -> bool:
        return self.settings.rate is not None

    def check_access(self) -> None:
        self.api.live_tasks()

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        settings = self.settings
        for name in ("budget", "max-price"):
            if name in settings.origins and not self.priced:
                raise UsageError(
                    f"NVIDIA publishes no prices, so {settings.origins[name]} cannot be kept. "
                    "Set `rate` to your dollars per machine-hour."
                )
        machines.placement(settings)
        machines.flavors(settings)

    def offers(self) -> list[Offer]:
        # Every GPU here has the default amount of memory, even one that our table lacks.
        vram = self.settings.vram if self.settings.vram > DEFAULT_VRAM_GB else 0
        settings = dataclasses.replace(self.settings, vram=vram)
        return offers_from(machines.flavors(settings), settings, self.cuda)

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        """At the account's cap on live tasks, it waits for one of the run's own to end."""
        tries = _TRIES_AT_THE_CAP
        while True:
            with self._creating:
                if self._results_refused:
                    raise self._results_refused
                others = self._watched.keys() - self._destroyed
                try:
                    task = self.api.create(self._request(offer, launch), self.renting_stopped)
                except TooManyTasks:
                    tries = _TRIES_AT_THE_CAP if others else tries - 1
                    if not tries:
                        raise
                else:
                    self._watched[task["id"]] = launch.label
                    return Instance(task["id"], launch.label, Status.QUEUED)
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
        return {
            "name": launch.label.partition(" ")[0],
            "tags": [f"{name}={text}" for name, text in tags_of(launch.label).items()],
            "gpuSpecification": {**kind, **placement},
            "containerImage": self.image,
            "containerArgs": shlex.join(command),
            "containerEnvironment": [{"key": k, "value": v} for k, v in launch.variables.items()],
            "maxRuntimeDuration": f"PT{seconds}S",
            "maxQueuedDuration": f"PT{min(seconds, math.ceil(settings.boot_timeout))}S",
            # The defaults are an hour, and an upload that needs the account key on the machine.
            "terminationGracePeriodDuration": "PT1S",
            "resultHandlingStrategy": "NONE",
        }

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        """A task that has ended is listed only by its label, to say why, until it is destroyed."""
        tasks = {task["id"]: task for task in self.api.live_tasks()}
        if labels:
            self._watched.update({i: _label(t) for i, t in tasks.items() if _label(t) in labels})
            for task_id, label in list(self._watched.items()):
                known = task_id in tasks or task_id in self._destroyed
                if label in labels and not known and (task := self.api.task(task_id)):
                    tasks[task_id] = task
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
        ]

    def _status(self, task: Row) -> tuple[Status, str]:
        status, kind = task.get("status"), _field(task, "gpuSpecification", "instanceType")
        if status == "QUEUED":
            return Status.QUEUED, f"waiting for capacity for {kind}"
        if status == "EXCEEDED_MAX_QUEUED_DURATION":
            return Status.FAILED, f"NVIDIA had no capacity for {kind} within the `boot-timeout`"
        if not has_ended(task):
            return (Status.RUNNING, "") if status == "RUNNING" else (Status.STARTING, str(status))
        if task["id"] not in self._endings:
            self._endings[task["id"]] = self._ending(task)
        return self._endings[task["id"]]

    def _ending(self, task: Row) -> tuple[Status, str]:
        words = [f"its task is {task['status']}", _field(task, "healthInfo", "error")]
        with contextlib.suppress(ProviderError):
            words += self.api.events(task["id"])[-1:]
        # The machine's own output has no say in whether the whole run ends.
        status = Status.BAD_IMAGE if BAD_IMAGE.search(" ".join(words)) else Status.FAILED
        if task["status"] in _TAKEN_AWAY:
            status = Status.REVOKED
        with contextlib.suppress(ProviderError):
            lines = self.read_log(task["id"]).splitlines()
            words += [line for line in lines if FRAME_TAG not in line][-1:]
        return status, "; ".join(one_line(each, 120) for each in words if each)

    def destroy(self, ids: Sequence[str]) -> None:
        destroy_each(ids, self._cancel)

    def _cancel(self, task_id: str) -> None:
        self.api.cancel(task_id)
        self._destroyed.add(task_id)

    def read_log(self, instance_id: str) -> str:
        try:
            rows = self.api.results(instance_id)
        except KeyRefused as refusal:
            self._results_refused = refusal
            raise
        chunks = {
            int(found[1]): _field(row, "metadata", "lines")
            for row in rows
            if (found := re.fullmatch(r"j([0-9]{6})", str(row.get("name"))))
        }
        lines = [line for number in sorted(chunks) for line in chunks[number].splitlines()]
        if gaps := [str(n) for n in range(max(chunks, default=0)) if n and n not in chunks]:
            lines.append(f"NVIDIA has no record of chunk {abbreviate(gaps)} of its output")
        return "\n".join(dict.fromkeys(lines))
