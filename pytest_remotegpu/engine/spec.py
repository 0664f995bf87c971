"""What an engine needs to know to perform one run. `job/` fills it in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..core.model import Instance, Limits, MachineSpec, Offer, Variant
from ..core.shards.base import Policy
from ..core.shards.plan import Plan
from ..project.worktree import WorkTree
from ..protocol.spec import JobSpec, Shard
from ..providers.base import Launch, Provider
from ..providers.cuda import CudaNeeds


class JobSpecs(Protocol):
    """Makes each machine's `JobSpec`."""

    def for_machine(self, place: tuple[int, int], gpus: int, live: bool) -> JobSpec:
        """`place` is its shard's number, and the number of shards."""

    def for_logs_link(self, shard: Shard, gpus: int) -> tuple[str, dict[str, str]]:
        """The loader and its variables."""

    def prepare_fallback(self) -> bool:
        """Whether the logs link could stand in for SSH, with nothing left out."""


@dataclass(frozen=True)
class ProfileSpec:
    """What differs between the profiles of a matrix."""

    # The run's provider, with this profile's settings and image.
    provider: Provider
    job_specs: JobSpecs
    offers: Callable[[MachineSpec], list[Offer]]
    launch: Callable[[Offer, Launch], Instance]
    # Offers meet these already. A kept machine was rented for an earlier run's.
    cuda_needs: CudaNeeds


@dataclass(frozen=True)
class RunSpec:
    provider: Provider
    limits: Limits
    # One for each entry of a matrix; otherwise its one key is `NO_MATRIX`.
    plans: Mapping[Variant, Plan]
    policy: Policy
    # By name. Without `matrix-profiles` there is one, whose name is empty.
    profiles: Mapping[str, ProfileSpec]
    # Hides secrets in what the machines send.
    mask: Callable[[str], str]
    # The folder that the machines have a copy of, and the one in which the run was started.
    root: Path
    here: Path
    # What to upload. None on the logs link, and where the tests run in place.
    tree: WorkTree | None
    # Whether a file is what runs leave behind, rather than the user's work.
    is_output: Callable[[str], bool]
    live: bool
    # The GPU model on which the plans' durations were measured.
    last_gpu: str | None
    # The project's part of the store, with the `cache` setting.
    cache_folder: Path | None = None

    def profile_of(self, kind: MachineSpec) -> ProfileSpec:
        return self.profiles[kind.variant.profile]
