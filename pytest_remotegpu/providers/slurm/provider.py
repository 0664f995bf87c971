"""Each machine is a batch job that holds its GPUs, and `srun` is the link into it."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, ProviderError, RentingRefused, UsageError
from ...settings import Settings
from ...text import suggestion
from ..base import Launch, Provider, Route, retrying
from ..traits import MachineTraits, Tenancy
from . import OWN_SETTINGS, gres
from .arguments import Arguments
from .commands import OWN_JOBS, Commands, Refused
from .jobs import SQUEUE, Job, job_name, parse_jobs
from .script import agent_home, batch_script, entering_step

_MOST_OFFERS = 256
# A site's epilog can keep a cancelled job COMPLETING for minutes, and nothing would shorten that.
_COMPLETING_S = 5.0
# Slurm asks programs not to loop on squeue. While all jobs run, one listing serves this many polls.
_POLLS_PER_LISTING = 6


class SlurmProvider(Provider):
    name = "slurm"
    own_settings = OWN_SETTINGS
    # Only a few machines by default, and a short reuse, since the cluster is shared.
    traits = MachineTraits(
        tenancy=Tenancy.SCHEDULED,
        typical_boot=60.0,
        most_machines=4,
        keeps=True,
        reuse_window=3600.0,
    )
    unsupported: ClassVar[Mapping[str, str]] = {
        "cuda": "Slurm does not know a node's driver. Use slurm-args='--constraint=...'",
        **dict.fromkeys(("image", "image-login"), "jobs run without a container. Set `python`"),
        "disk": "ask for it in `slurm-args`, as your site does, such as '--tmp=50G'",
        "filter": "use slurm-args='--constraint=...'",
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if len(set(settings.hosts)) > 1:
            raise UsageError("For provider slurm, `hosts` is one login node. Leave out the rest.")
        if any(entry.partition("=")[0] == "CUDA_VISIBLE_DEVICES" for entry in settings.env):
            raise UsageError("Slurm sets CUDA_VISIBLE_DEVICES for a job. Take it out of `env`.")
        self._login = settings.hosts[0] if settings.hosts else None
        self._slurm = Commands(self._login, lambda line: self.debug(line))
        self._arguments = Arguments(settings)
        self._slots = itertools.count()
        # All by job id. A job that we launched stays listed after its end, to show what ended it.
        self._names: dict[str, str] = {}
        self._launched: set[str] = set()
        self._cancelled_at: dict[str, float] = {}
        # The last listing with the time when it began, and when a job may last have changed.
        self._listing: tuple[float, list[Job]] = (-math.inf, [])
        self._changed_at = -math.inf

    @property
    def account(self) -> str:
        return f"slurm {self._login or 'here'}"

    def _nodes(self) -> list[gres.Node]:
        return gres.parse_nodes(retrying(self.settings.poll)(self._slurm.run, gres.SINFO))

    def check_access(self) -> None:
        """Asks whether a job would be accepted, without queueing one."""
        job = self._arguments.for_job("remotegpu-check", "gpu:1", self.settings.timeout)
        try:
            self._slurm.run(["sbatch", "--test-only", *job], stdin="#!/bin/sh\n")
        except Refused as refusal:
            self._explain(refusal)
        except KeyRefused:
            raise
        except ProviderError:
            return  # The listing that follows is retried, and says what is wrong.

    def _explain(self, refusal: Refused) -> None:
        # A lack of nodes is no error yet, since the real request may name another GPU type.
        if re.search("not available|busy|Requested nodes", str(refusal)):
            return
        places = ""
        with contextlib.suppress(ProviderError):
            nodes = self._nodes()
            known = {node.partition for node in nodes}
            if (partition := self._arguments.partition) and partition not in known:
                places = suggestion(partition, known)
            places += f" {gres.describe(nodes)}."
        raise UsageError(
            f"Slurm refuses the job: {refusal}. Check `partition`, `account`, `slurm-args` and "
            f"`timeout`.{places}"
        )

    def offers(self) -> list[Offer]:
        room = gres.room_for_jobs(self._nodes(), self.settings, self._arguments.partition)
        # Slurm picks the node, so a job that failed rules out no later offer.
        count = self.settings.count
        return [
            Offer(name, name, kind, vram_gb=memory, capability=capability, count=count)
            for kind, jobs in room.items()
            for memory, capability in [gres.facts(kind)]
            for name in (f"slot-{next(self._slots)}" for _ in range(min(jobs, _MOST_OFFERS)))
        ]

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        settings, name = self.settings, job_name(launch.label)
        resources = gres.gres_for(offer.gpu, offer.count)
        job = self._arguments.for_job(name, resources, launch.latest - self.now())
        # We learn that the job has started only at the next poll.
        script = batch_script(launch.label, settings.python, settings.lease + settings.poll)
        if self.renting_stopped.is_set():
            raise RentingRefused("the run is ending")
        try:
            answer = self._slurm.run(["sbatch", "--parsable", *job], stdin=script)
        except Refused as refusal:
            advice = "Check `partition`, `type`, `count` and `slurm-args`"
            raise RentingRefused(f"Slurm refuses {resources}: {refusal}. {advice}") from None
        finally:
            self._changed_at = time.monotonic()
        ids = [found[1] for line in answer if (found := re.fullmatch(r"([0-9]+)(;.*)?", line))]
        if not ids:
            raise ProviderError("sbatch gave no job id")
        self._names[ids[-1]] = name
        self._launched.add(ids[-1])
        return Instance(ids[-1], launch.label, Status.QUEUED)

    def take_kept(self, instance: Instance, access: str) -> None:
        self._launched.add(instance.id)

    def _is_listed(self, job: Job) -> bool:
        if job.id not in self._cancelled_at:
            return not job.ended or job.id in self._launched
        if job.state == "COMPLETING":
            return time.monotonic() < self._cancelled_at[job.id] + _COMPLETING_S
        return not job.ended

    def _all_run(self, jobs: list[Job], labels: Collection[str]) -> bool:
        """Whether some jobs have these labels, and each is running and is meant to go on."""
        names = set(map(job_name, labels))
        own = [job for job in jobs if job.name in names and self._is_listed(job)]
        return bool(own) and all(
            job.state == "RUNNING" and job.id not in self._cancelled_at for job in own
        )

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        now, (listed_at, jobs) = time.monotonic(), self._listing
        is_recent = max(self._changed_at, now - _POLLS_PER_LISTING * self.settings.poll) < listed_at
        if not (is_recent and self._all_run(jobs, labels or ())):
            jobs = list(parse_jobs(self._slurm.run(SQUEUE)))
            self._listing = now, jobs
            self._names.update({job.id: job.name for job in jobs})
        return [job.instance() for job in jobs if self._is_listed(job)]

    def destroy(self, ids: Sequence[str]) -> None:
        """Cancels by name and user, since Slurm may have given an old id to another job."""
        if any(each not in self._names for each in ids):
            self.instances()
        if names := dict.fromkeys(self._names[each] for each in ids if each in self._names):
            self._slurm.run(*(["scancel", OWN_JOBS, f"--name={name}"] for name in names))
        for each in ids:
            self._cancelled_at.setdefault(each, time.monotonic())

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        # A reconnect may mean that the job has ended, so the cached listing must not be used.
        self._changed_at = time.monotonic()
        srun = ["srun", f"--jobid={instance.id}", "--overlap", "--nodes=1", "--ntasks=1"]
        srun += ["--export=NONE", "--chdir=/tmp", "--job-name=remotegpu-link"]
        command = self._slurm.pipe([*srun, *entering_step(instance.label, source)])
        return [Route(command, agent_home(instance.label))]
