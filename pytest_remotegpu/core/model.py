"""What the core knows about offers and machines, and the events and actions that concern them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from ..errors import RemoteGpuError
from .records import NO_REQUIREMENTS, Gpu, Record, Requirements


@dataclass(frozen=True)
class Offer:
    id: str
    host: str
    gpu: str
    price_per_hour: float = 0.0
    # The part of the price that is billed while the machine is still starting.
    boot_price_per_hour: float = 0.0
    # Estimated dollars for pulling the image and installing.
    transfer_usd: float = 0.0
    # Per GPU. These two are 0 where the provider does not say.
    vram_gb: float = 0.0
    capability: float = 0.0
    count: int = 1
    # The provider rounds each machine's time up to a multiple of this.
    billing_step_s: float = 0.0
    # Where hosts differ, offers are ranked by the following. Expected seconds until it runs: with
    # the image there already, and for pulling it.
    start_s: float = 0.0
    pull_s: float = 0.0
    # The chances that it has the image, and that it works.
    holds_image: float = 0.0
    reliability: float = 1.0
    # In any unit that is the same for all of a provider's offers; 0 if unknown.
    gpu_speed: float = 0.0
    cpu_speed: float = 0.0

    @property
    def flavor(self) -> str:
        """Where a provider sells kinds of machine, each is offered many times, as `flavor#n`."""
        return self.id.partition("#")[0]

    @property
    def boot_s(self) -> float:
        """0 where the provider does not say."""
        return self.start_s + self.pull_s * (1 - self.holds_image)


@dataclass(frozen=True)
class MachineSpec:
    """A kind of machine, for which offers are searched."""

    # One model of a matrix.
    model: str = ""
    needs: Requirements = NO_REQUIREMENTS


@dataclass(frozen=True)
class Warm:
    """A machine that an earlier run has kept."""

    kind: MachineSpec
    offer: Offer
    instance: Instance


class Status(enum.Enum):
    QUEUED = "queued"  # It waits for its turn; the detail says why.
    STARTING = "starting"
    RUNNING = "running"
    REVOKED = "revoked"  # The provider took it away, so no test is to blame.
    UNREACHABLE = "unreachable"  # It may come back.
    FAILED = "failed"  # It will not; another host may do better.
    BAD_IMAGE = "bad image"  # No host will.


@dataclass(frozen=True)
class Instance:
    """A machine as its provider lists it."""

    id: str
    label: str
    status: Status
    detail: str = ""
    gpu: str = ""
    price_per_hour: float = 0.0
    created_at: float | None = None
    # Host and port of each way in over SSH, the best first.
    addresses: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Limits:
    budget: float
    timeout: float
    boot_timeout: float
    lease: float
    poll: float
    retries: int
    # How long a machine usually takes until it can test.
    typical_boot: float = 0.0
    # How long a machine stays up for the next run.
    keep: float = 0.0
    # Whether a slow boot may get a rival.
    hedges: bool = False


class State(enum.Enum):
    CREATING = enum.auto()  # The request is out.
    UNCLEAR = enum.auto()  # It was answered, but not with a yes or a no.
    UP = enum.auto()
    DESTROYING = enum.auto()
    GONE = enum.auto()
    KEPT = enum.auto()  # It ends itself when its time is up, unless another run takes it.


@dataclass(eq=False)
class Machine:
    """One attempt to rent, from before the request until it is known to be gone."""

    number: int
    shard: int
    offer: Offer
    label: str
    created_at: float
    # The latest time that the machine was ever told it may live to, all of it reserved.
    paid_until: float
    state: State = State.CREATING
    id: str | None = None
    gpu: str = ""
    kind: MachineSpec = MachineSpec()
    # None until it has told them.
    cards: tuple[Gpu, ...] | None = None
    workers: int = 0
    was_warm: bool = False
    # Why it is no longer wanted; empty while it is.
    fate: str = ""
    answered_at: float | None = None
    listed_at: float | None = None
    # When it was last seen waiting for its turn, and whether it still does.
    queued_at: float | None = None
    is_queued: bool = False
    starting_at: float | None = None
    running_at: float | None = None
    heard_at: float | None = None
    leased_at: float | None = None
    trouble_at: float | None = None
    # When it probably stopped billing, and when it had for certain.
    gone_at: float | None = None
    confirmed_at: float | None = None
    detail: str = ""
    tests_done: int = 0
    test_seconds: float = 0.0
    # When each phase began.
    phases: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"m{self.number}"

    @property
    def is_present(self) -> bool:
        return self.state not in (State.GONE, State.KEPT)

    @property
    def phase(self) -> str:
        return next(reversed(self.phases))


# Events.


@dataclass(frozen=True)
class Searched:
    offers: list[Offer]
    error: RemoteGpuError | None = None
    kind: MachineSpec = MachineSpec()


@dataclass(frozen=True)
class Created:
    machine: int
    instance: Instance | None
    error: RemoteGpuError | None = None


@dataclass(frozen=True)
class Listed:
    instances: list[Instance]
    error: RemoteGpuError | None = None


@dataclass(frozen=True)
class DestroyAnswered:
    ids: tuple[str, ...]
    error: RemoteGpuError | None = None


@dataclass(frozen=True)
class Received:
    machine: int
    records: list[Record]


@dataclass(frozen=True)
class LinkLost:
    machine: int
    reason: str
    misbehaved: bool = False


Event = Searched | Created | Listed | DestroyAnswered | Received | LinkLost


# Actions.


@dataclass(frozen=True)
class Search:
    kind: MachineSpec = MachineSpec()


@dataclass(frozen=True)
class Create:
    machine: Machine
    paid_until: float
    # A one-way link's recorded orders; None on a live link.
    share: dict[str, Any] | None


@dataclass(frozen=True)
class List:
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Destroy:
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Connect:
    """Open the link to a machine, or tell the open link the machine's latest addresses."""

    machine: Machine
    instance: Instance


@dataclass(frozen=True)
class Disconnect:
    machine: Machine


@dataclass(frozen=True)
class Send:
    machine: Machine
    message: dict[str, Any]


@dataclass(frozen=True)
class Lease:
    machine: Machine
    until: float


@dataclass(frozen=True)
class TakeWarm:
    """From now on this run answers for a machine that an earlier one has kept."""

    machine: Machine


@dataclass(frozen=True)
class LeaveWarm:
    machine: Machine


@dataclass(frozen=True)
class ShowLog:
    """What a machine printed in one step of getting ready."""

    machine: Machine
    step: str
    text: str


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


_ForProvider = Search | Create | List | Destroy
_ForLink = Connect | Disconnect | Send | Lease
Action = _ForProvider | _ForLink | TakeWarm | LeaveWarm | ShowLog | Notice
