"""A run's dealings with kept machines: which it may take, what they lack, and leaving them."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ..core.fleet.budget import seconds_for
from ..core.fleet.labels import parse_label
from ..core.fleet.machine import Machine
from ..core.model import Instance, MachineSpec, Notice, WarmMachine
from ..links.bundle import agent_digest
from ..options import SETTINGS
from ..project.worktree import WorkTree
from ..state.warm_pool import KeptMachine, kept_machines
from ..text import format_duration
from ..values import gpu_matches
from .spec import RunSpec

# With less time left, a machine might end itself before our first lease arrives.
_LEAST_LEFT_S = 5.0
_SAME_SETTINGS = ("label", "cuda", "disk", "ram", "cores", "filter")
_PLACE = ("hosts", "account")
_CHOOSE_THE_GPU = ("type", "vram", "capability", "count", "max_price")
_WORDS_FOR_TERMS = {
    "agent": "the plugin's version",
    "image": "the image",
    "place": "`hosts`, `account` or a setting of the provider",
}
# By name: how each file looks here. An empty stamp stands for a file that may not have arrived.
Stamps = dict[str, list[int]]


def stamps_of(tree: WorkTree) -> Stamps:
    """Taken before any file is read, so that an edit in between is seen next time."""
    statuses = {name: os.lstat(tree.root / name) for name in tree.files}
    return {
        name: [status.st_size, status.st_mtime_ns, status.st_ctime_ns, tree.mode_of(name, status)]
        for name, status in statuses.items()
    }


@dataclasses.dataclass(frozen=True)
class Changes:
    to_send: list[str]
    # These are deleted unless they arrive, since packing may withhold a file.
    to_delete: list[str]
    # Whether the machine must still have the other files.
    is_partial: bool


def changes_since(sent: Stamps, now: Stamps) -> Changes:
    to_send = [name for name, stamp in now.items() if sent.get(name) != stamp]
    to_delete = [name for name, stamp in sent.items() if now.get(name) != stamp]
    return Changes(to_send, to_delete, len(to_send) < len(now))


class WarmPool:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._settings = spec.provider.settings
        self._claimed: dict[str, KeptMachine] = {}
        self._taken: set[str] = set()
        # The project's machines that do not fit this run, each with the reason.
        self._passed_over: list[tuple[KeptMachine, str]] = []
        self.machines: list[WarmMachine] = []
        if spec.tree and spec.provider.traits.keeps:
            self._claim()
        needed = self.machines or self._settings.keep
        self._files = stamps_of(spec.tree) if spec.tree and needed else {}

    def _terms(self, kind: MachineSpec) -> dict[str, Any]:
        provider = self._spec.profile_of(kind).provider
        terms = {name: str(getattr(provider.settings, name)) for name in _SAME_SETTINGS}
        # What one profile has installed must not pass for another's.
        terms["profile"] = kind.variant.profile
        place = [*(SETTINGS[name] for name in _PLACE), *provider.own_settings]
        terms["place"] = str([value for each in place if (value := provider.settings[each])])
        return {**terms, "image": provider.image, "agent": agent_digest()}

    def _request(self, kind: MachineSpec) -> str:
        settings = self._spec.profile_of(kind).provider.settings
        return str([kind.variant.model, *(getattr(settings, name) for name in _CHOOSE_THE_GPU)])

    def _claim(self) -> None:
        spec, counts = self._spec, Counter[MachineSpec]()
        for kept in kept_machines(spec.provider.account):
            if kept.root != str(spec.root):
                continue
            kinds = [MachineSpec(variant, kept.needs) for variant in spec.plans]
            misfits = {kind: self._misfit(kept, kind) for kind in kinds}
            if all(misfits.values()) and kept.until > spec.provider.now():
                self._passed_over.append((kept, next(iter(misfits.values()))))
            wanting = (k for k in kinds if counts[k] < spec.plans[k.variant].most_shards)
            kind = next((each for each in wanting if not misfits[each]), None)
            if not kind or not kept.claim():
                continue
            if kept.until < spec.provider.now() + _LEAST_LEFT_S:
                kept.release()
                continue
            counts[kind] += 1
            self._claimed[kept.instance.id] = kept
            offer = dataclasses.replace(kept.offer, transfer_usd=0.0, provider=spec.provider.name)
            instance = dataclasses.replace(kept.instance, ends_by=kept.terms.get("ends_by"))
            self.machines.append(WarmMachine(kind, offer, instance))

    def notices(self) -> list[Notice]:
        """Why the run starts afresh although the project has kept machines."""
        now, notices = self._spec.provider.now(), []
        for kept, why in () if self.machines else self._passed_over:
            left = format_duration(kept.until - now)
            text = f"Kept machine {kept.instance.id} is not used, since {why}. It ends in {left}."
            notices.append(Notice(text, warning=True))
        return notices

    def _misfit(self, kept: KeptMachine, kind: MachineSpec) -> str:
        """Why it cannot serve as a machine of this kind, or nothing."""
        offer, profile, now = kept.offer, self._spec.profile_of(kind), self._spec.provider.now()
        settings, needs = profile.provider.settings, profile.cuda_needs
        terms = {"profile": "", "place": "[]", **kept.terms}
        for name, value in self._terms(kind).items():
            if name not in terms or terms[name] != value:
                return f"{_WORDS_FOR_TERMS.get(name, f'`{name}`')} has changed"
        label = parse_label(kept.instance.label)
        # The provider's own limit must leave a fair part of the time that this run could pay for.
        least_left = min(settings.timeout, seconds_for([offer], settings.budget) / 2)
        if (
            label is None
            or label.expires <= now + settings.timeout + (settings.keep or 0) + 120
            or (terms.get("ends_by") or label.expires) <= now + least_left
        ):
            return "its time limit leaves too little for this run"
        runs = not offer.capability or needs.runs_on(offer.capability)
        if not runs or terms.get("driver", 0) < (needs.driver or 0):
            return "the project's CUDA packages may not run on it"
        # Not every provider's offers say what GPU they have.
        if terms.get("request") == self._request(kind):
            return ""
        wanted = (kind.variant.model,) if kind.variant.model else settings.type
        is_met = {
            "max-price": offer.price_per_hour <= (settings.max_price or offer.price_per_hour),
            "vram": offer.vram_gb * 1024 >= settings.vram * 1000,
            "capability": offer.capability >= (settings.capability or 0),
            "count": offer.count == max(settings.count, kept.needs.gpus),
            "type": not wanted or any(gpu_matches(t, offer.gpu, offer.vram_gb) for t in wanted),
        }
        if unmet := [name for name in is_met if not is_met[name]]:
            return f"it does not meet `{unmet[0]}`"
        # A GPU that was asked for by name may be too dear for a run that names none.
        return "it was rented by `type`" if terms["named"] and not wanted else ""

    def take(self, instance_id: str) -> None:
        """If we die now, the next sweep destroys it."""
        self._taken.add(instance_id)
        kept = self._claimed[instance_id]
        kept.until = 0.0
        kept.store()
        self._spec.provider.take_kept(kept.instance, kept.terms.get("access", ""))

    def key_of(self, machine: Machine) -> Path:
        return self._claimed[machine.id or ""].key

    def changes(self, machine: Machine) -> Changes:
        return changes_since(self._claimed[machine.id or ""].files, self._files)

    def leave(self, machine: Machine, instance: Instance, key: Path | None) -> None:
        spec, profile = self._spec, self._spec.profile_of(machine.kind)
        earlier = self._claimed.pop(instance.id, None)
        named = bool(profile.provider.settings.type or machine.kind.variant.model)
        # The least CUDA version of its driver, as the search for its offer demanded.
        driver = earlier.terms.get("driver", 0) if earlier else profile.cuda_needs.driver or 0
        terms = {**self._terms(machine.kind), "named": named, "driver": driver}
        terms["ends_by"] = machine.ends_by
        terms.update(request=self._request(machine.kind), access=spec.provider.access_to(instance))
        KeptMachine(
            spec.provider.account,
            str(spec.root),
            instance,
            machine.offer,
            machine.kind.needs,
            terms,
            machine.paid_until,
            self._files,
        ).store(None if earlier else key)
        if earlier:
            earlier.release()

    def close(self, all_gone: bool) -> None:
        for instance_id, kept in self._claimed.items():
            (kept.forget if all_gone and instance_id in self._taken else kept.release)()
