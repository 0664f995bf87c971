"""A run's dealings with kept machines: which it may take, what they lack, and leaving them."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ..core.fleet.labels import parse_label
from ..core.fleet.machine import Machine
from ..core.model import Instance, MachineSpec, WarmMachine
from ..job.job import Job
from ..links.bundle import agent_digest
from ..project.worktree import WorkTree
from ..state.warm_pool import KeptMachine, kept_machines
from ..values import gpu_matches

# With less time left, a machine might end itself before our first lease arrives.
_LEAST_LEFT_S = 5.0
_SAME_SETTINGS = ("label", "cuda", "disk", "ram", "cores", "filter")


def _stamps(tree: WorkTree) -> dict[str, list[int]]:
    """Taken before any file is read, so that an edit in between is seen next time."""
    statuses = {name: os.lstat(tree.root / name) for name in tree.files}
    return {n: [s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_mode] for n, s in statuses.items()}


class Keeping:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._claimed: dict[str, KeptMachine] = {}
        self._taken: set[str] = set()
        self.warm: list[WarmMachine] = []
        if job.source.tree and job.provider.keeps:
            self._claim()
        needed = self.warm or job.settings.keep
        self._files = _stamps(job.source.tree) if job.source.tree and needed else {}

    def _terms(self) -> dict[str, Any]:
        settings = self._job.settings
        terms = {name: str(getattr(settings, name)) for name in _SAME_SETTINGS}
        return {**terms, "image": self._job.provider.image, "agent": agent_digest()}

    def _claim(self) -> None:
        job, counts = self._job, Counter[MachineSpec]()
        for kept in kept_machines(job.provider.account):
            kind = self._kind_of(kept)
            if not kind or counts[kind] >= job.plans[kind.model].most_shards or not kept.claim():
                continue
            if kept.until < job.provider.now() + _LEAST_LEFT_S:
                kept.release()
                continue
            counts[kind] += 1
            self._claimed[kept.instance.id] = kept
            offer = dataclasses.replace(kept.offer, transfer_usd=0.0)
            self.warm.append(WarmMachine(kind, offer, kept.instance))

    def _kind_of(self, kept: KeptMachine) -> MachineSpec | None:
        """None unless it still fits."""
        job, offer, settings = self._job, kept.offer, self._job.settings
        label = parse_label(kept.instance.label)
        needed_until = job.provider.now() + settings.timeout + (settings.keep or 0)
        fits = (
            kept.root == str(job.layout.root)
            and self._terms().items() <= kept.terms.items()
            and label is not None
            and label.expires > needed_until + 120
            and offer.price_per_hour <= (settings.max_price or offer.price_per_hour)
            and offer.vram_gb * 1024 >= settings.vram * 1000
            and offer.capability >= (settings.capability or 0)
            and offer.count == max(settings.count, kept.needs.gpus)
        )
        for model in job.plans if fits else ():
            wanted = (model,) if model else settings.type
            # A card that was asked for by name may be too dear for a run that names none.
            if any(gpu_matches(w, offer.gpu, offer.vram_gb) for w in wanted) or not (
                wanted or kept.terms["named"]
            ):
                return MachineSpec(model, kept.needs)
        return None

    def take(self, instance_id: str) -> None:
        """If we die now, the next sweep destroys it."""
        self._taken.add(instance_id)
        kept = self._claimed[instance_id]
        kept.until = 0.0
        kept.store()

    def key_of(self, machine: Machine) -> Path:
        return self._claimed[machine.id or ""].key

    def changes(self, machine: Machine) -> tuple[WorkTree, list[str]]:
        """What to send, and what to delete unless it arrives: packing may withhold a file."""
        tree, had = self._job.source.tree, self._claimed[machine.id or ""].files
        assert tree
        changed = [name for name, stamp in self._files.items() if had.get(name) != stamp]
        return dataclasses.replace(tree, files=changed), [
            n for n in had if had[n] != self._files.get(n)
        ]

    def leave(self, machine: Machine, instance: Instance, key: Path | None) -> None:
        job = self._job
        earlier = self._claimed.pop(instance.id, None)
        named = bool(job.settings.type or job.settings.matrix)
        KeptMachine(
            job.provider.account,
            str(job.layout.root),
            instance,
            machine.offer,
            machine.kind.needs,
            {**self._terms(), "named": named},
            machine.paid_until,
            self._files,
        ).store(None if earlier else key)
        if earlier:
            earlier.release()

    def close(self, all_gone: bool) -> None:
        for instance_id, kept in self._claimed.items():
            (kept.forget if all_gone and instance_id in self._taken else kept.release)()
