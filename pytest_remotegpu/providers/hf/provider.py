"""Jobs as machines on the HTTP link. A job's log holds a copy of its journal."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

from ...core.fleet.labels import parse_label
from ...core.model import Instance, Offer, Status
from ...errors import MachineGone, NoOffers, ProviderError, RentingRefused, SoldOut
from ...protocol.frames import FRAME_TAG
from ...settings import Settings
from ...text import format_duration, one_line
from ..api import ApiProvider, Row, destroy_each, seconds_of
from ..base import Launch, Tunnel, real_keys
from ..container import PORT, WRITERS, ContainerProvider
from ..gpus import Flavor, offers_from
from ..http import PlainTransport, key_from
from ..images import BAD_IMAGE
from ..tags import label_of, tags_of
from . import KEY_VARIABLES, PROXY_TOKEN_VARIABLE
from .api import HARDWARE, JobsApi, has_ended, status_of
from .hardware import flavor_from
from .token import RENEW

_RUN_TAG = "remotegpu-run"
_NO_CAPACITY = re.compile("^$|schedul|capacity|available|time", re.IGNORECASE)
# Seconds for the link to notice that a job has ended, and to read its log.
_RECOVERY_S = 120.0
_SPACE = re.compile(r"(?:https://)?(?:huggingface|hf)\.co/spaces/(.+)")


def _label(job: Row) -> str:
    return label_of(job["labels"]) if isinstance(job.get("labels"), dict) else ""


def _run_of(label: str) -> str:
    parsed = parse_label(label)
    return parsed.run if parsed else "none"


class HuggingFaceProvider(ApiProvider, ContainerProvider):
    api: JobsApi
    name = "hf"
    key_variables = KEY_VARIABLES
    traits = replace(ContainerProvider.traits, mirrors_journal=True, keeps=True)
    unsupported: ClassVar = {
        "filter": "choose hardware with `type`, `vram`, `ram` or `cores`",
        "instance-type": "name the flavor in `type`",
        "rate": "it has prices of its own. Leave it out",
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.api = JobsApi(settings.account, lambda line: self.debug(line))
        # The proxy may pass a token on to the container, so it never gets the account's. Without
        # another, the port is public and the gateway's own token alone guards it.
        proxy_token = key_from(PROXY_TOKEN_VARIABLE)
        self._proxy_token = None if proxy_token == self.api.token.value else proxy_token
        self._flavors: dict[str, Flavor] = {}
        self._sold_out: set[str] = set()
        # By id: each job as last listed, and when it was first listed as ended.
        self._jobs: dict[str, Row] = {}
        self._ended_at: dict[str, float] = {}
        self._last_logs: dict[str, str] = {}
        self._linked: set[str] = set()
        self._destroyed: set[str] = set()

    @property
    def account(self) -> str:
        return super().account + self.api.jobs_path

    @property
    def secrets(self) -> tuple[str, ...]:
        return real_keys(*self.api.token.seen, self._proxy_token)

    @property
    def cautions(self) -> tuple[str, ...]:
        left = (self.api.token.expires_at() or math.inf) - self.now()
        if not 0 < left < self.settings.timeout:
            return ()
        when = f"in {format_duration(left)}, within `timeout`"
        return (f"The Hugging Face token expires {when}. {RENEW}.",)

    def check_access(self) -> None:
        self.api.jobs(("label", f"{_RUN_TAG}=none"))

    def _hardware(self) -> list[Row]:
        rows = [row for row in self.api.hardware() if flavor_from(row)]
        self._flavors.update({each.id: each for each in filter(None, map(flavor_from, rows))})
        return rows

    def offers(self) -> list[Offer]:
        def among(rows: list[Row]) -> list[Offer]:
            flavors = [self._flavors[row["name"]] for row in rows]
            offers = offers_from(flavors, self.settings, self.platform.needs)
            return [replace(offer, billing_step_s=60) for offer in offers]

        rows = [row for row in self._hardware() if row["name"] not in self._sold_out]
        try:
            return among([row for row in rows if row.get("availability") != "not_available"])
        except NoOffers:
            return among(rows)  # Only unavailable hardware fits, so wait for it.

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        settings, flavor = self.settings, offer.flavor
        if flavor in self._sold_out:
            raise SoldOut(f"Hugging Face has no capacity for {flavor}")
        # The server's time limit cannot be extended, so it covers the longest possible lease.
        affordable = settings.budget / offer.price_per_hour * 3600 - offer.billing_step_s
        seconds = math.floor(min(launch.latest - self.now(), affordable))
        if seconds < 1:
            raise RentingRefused("the run has no time left")
        # Scheduling times out a few polls before `boot-timeout`, so that we see its reason.
        waiting = min(settings.boot_timeout - 3 * settings.poll, launch.paid_until - self.now())
        name = launch.label.partition(" ")[0]
        space = _SPACE.fullmatch(self.image)
        request = {
            **({"spaceId": space[1]} if space else {"dockerImage": self.image}),
            "command": self.boot_command(launch, clock=self.api.http.base + HARDWARE),
            "arguments": [],
            "environment": {},
            "flavor": flavor,
            "timeoutSeconds": seconds,
            "schedulingTimeoutSeconds": min(max(5, math.floor(waiting)), 86_400),
            "attempts": 1,
            "labels": {"name": name, _RUN_TAG: _run_of(launch.label), **tags_of(launch.label)},
            "expose": {"ports": [PORT], "portsPublic": [] if self._proxy_token else [PORT]},
        }
        ends_by = self.now() + seconds
        job = self.api.create(request, self.renting_stopped)
        return Instance(job["id"], launch.label, Status.STARTING, ends_by=ends_by)

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        """An ended job is listed, with the reason, if `labels` names it and until `destroy`."""
        if labels:
            runs = sorted(set(map(_run_of, labels)))
            jobs = [job for run in runs for job in self.api.jobs(("label", f"{_RUN_TAG}={run}"))]
        else:
            jobs = self.api.jobs(("stage", "SCHEDULING"), ("stage", "RUNNING"))
            if jobs and not self._flavors:
                with contextlib.suppress(ProviderError):
                    self._hardware()
        self._jobs.update({job["id"]: job for job in jobs})
        return [
            self._instance(job)
            for job in jobs
            if not has_ended(job)
            or (_label(job) in (labels or ()) and job["id"] not in self._destroyed)
        ]

    def _instance(self, job: Row) -> Instance:
        flavor = self._flavors.get(str(job.get("flavor"))) or Flavor("", "", 0.0)
        return Instance(
            job["id"],
            _label(job),
            *self._status(job),
            gpu=flavor.gpu,
            price_per_hour=flavor.price_per_hour,
            created_at=seconds_of(job.get("createdAt")),
        )

    def _status(self, job: Row) -> tuple[Status, str]:
        stage, flavor = status_of(job).get("stage"), str(job.get("flavor"))
        message = one_line(str(status_of(job).get("message") or ""))
        if stage == "RUNNING":
            return Status.RUNNING, ""
        if not has_ended(job):
            return Status.STARTING, message or f"{stage}, on {flavor}"
        if job["id"] in self._linked:
            # The link reports the loss itself, once it has read the last results from the log.
            since = self._ended_at.setdefault(job["id"], time.monotonic())
            if time.monotonic() < since + _RECOVERY_S:
                return Status.RUNNING, ""
        elif BAD_IMAGE.search(message):
            return Status.BAD_IMAGE, message
        elif stage == "ERROR" and not job.get("startedAt") and _NO_CAPACITY.search(message):
            self._sold_out.add(flavor)
            return Status.FAILED, f"Hugging Face had no capacity for {flavor} ({message or stage})"
        return Status.FAILED, self._ending(job)

    def _ending(self, job: Row) -> str:
        words = [f"its job is {status_of(job)['stage']}", status_of(job).get("message")]
        if job.get("startedAt"):
            with contextlib.suppress(ProviderError):
                lines = self.read_log(job["id"]).splitlines()
                words += [x for x in lines if FRAME_TAG not in x and "paid until" not in x][-1:]
        return "; ".join(one_line(str(each), 120) for each in words if each)

    def destroy(self, ids: Sequence[str]) -> None:
        destroy_each(ids, self._cancel)

    def _cancel(self, job_id: str) -> None:
        self.api.cancel(job_id)
        self._destroyed.add(job_id)

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Tunnel]:
        job = self._jobs.get(instance.id, {})
        if has_ended(job):
            raise MachineGone(self._ending(job))
        self._linked.add(instance.id)
        urls = status_of(job).get("exposeUrls")
        if not urls or not isinstance(urls, list):
            raise ProviderError("Hugging Face has not given it an address")
        url = str(urls[0])
        own = url.startswith(self.api.http.base + "/")
        if not own and not re.fullmatch(r"https://[\w-]+\.hf\.jobs/?", url, re.ASCII):
            raise MachineGone(f"the token is not sent to its address, on {urlsplit(url).hostname}")
        transport = PlainTransport(url, self._proxy_token)
        return [Tunnel(transport, self.token(instance.label), writers=WRITERS)]

    def read_log(self, instance_id: str) -> str:
        if instance_id in self._last_logs:
            return self._last_logs[instance_id]
        ended = has_ended(self._jobs.get(instance_id, {}))
        log = self.api.log(instance_id, ended)
        if ended:
            self._last_logs[instance_id] = log
        return log
