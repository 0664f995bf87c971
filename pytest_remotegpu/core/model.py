"""The values that cross the core's border: offers and instances, events in, and actions out.

Events and actions name a machine by its number. The mutable `Machine` is in `fleet/machine.py`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ..errors import RemoteGpuError
from ..protocol.commands import Command
from ..protocol.requirements import NO_REQUIREMENTS, Requirements
from ..protocol.spec import Shard
from .records import Record


@dataclass(frozen=True)
class Offer:
    """A machine that can be rented. Prices are in dollars."""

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
    # The rest is for ranking offers whose hosts differ.
    # Expected seconds to start a container from a cached image, and to pull the image first.
    start_s: float = 0.0
    pull_s: float = 0.0
    # The probabilities that the host has the image cached, and that the rental works.
    holds_image: float = 0.0
    reliability: float = 1.0
    # In any unit that is the same for all of a provider's offers; 0 if unknown.
    gpu_speed: float = 0.0
    cpu_speed: float = 0.0
    # The name of the provider that has made the offer. The engine fills it in.
    provider: str = ""
    # For traffic in either direction. The cache adds what it moves to `transfer_usd`.
    usd_per_gb: float = 0.0

    @property
    def flavor(self) -> str:
        """Where a provider sells kinds of machine, each is offered many times, as `flavor#n`."""
        return self.id.partition("#")[0]

    @property
    def boot_s(self) -> float:
        """Expected seconds until it runs; 0 where the provider does not say."""
        return self.start_s + self.pull_s * (1 - self.holds_image)


@dataclass(frozen=True)
class Variant:
    """Which entry of a matrix: a GPU model, a profile, or both. Outside a matrix it is false."""

    # Both as the user has named them.
    model: str = ""
    profile: str = ""

    def __bool__(self) -> bool:
        return bool(self.model or self.profile)

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.profile, self.model)))

    def name(self, nodeid: str) -> str:
        """In a matrix each test has several results, which their names must tell apart."""
        return f"{nodeid} [{self}]" if self else nodeid

    @property
    def where(self) -> str:
        """The end of a sentence, such as ` under torch24 on A100`; empty outside a matrix."""
        parts = ((" under ", self.profile), (" on ", self.model))
        return "".join(word + name for word, name in parts if name)


NO_MATRIX = Variant()


@dataclass(frozen=True)
class MachineSpec:
    """A kind of machine, for which offers are searched."""

    variant: Variant = NO_MATRIX
    needs: Requirements = NO_REQUIREMENTS


@dataclass(frozen=True)
class WarmMachine:
    """A machine of the warm pool: an earlier run left it up, and this run may take it."""

    kind: MachineSpec
    offer: Offer
    instance: Instance


class Status(enum.Enum):
    """What a provider's listing says of a machine."""

    QUEUED = "queued"  # It waits for its turn; the detail says why.
    STARTING = "starting"
    RUNNING = "running"
    REVOKED = "revoked"  # The provider took it away, so no test is to blame.
    UNREACHABLE = "unreachable"  # It may come back.
    FAILED = "failed"  # It will not come back; another host may do better.
    PULL_REFUSED = "pull refused"  # The registry refused this host; the image may be wrong.
    BAD_IMAGE = "bad image"  # The image cannot be pulled, on any host.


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
    # The host and port of each SSH route, the best first.
    addresses: tuple[tuple[str, int], ...] = ()
    # When the provider itself ends it, if `launch` has set an earlier limit than `Launch.latest`.
    ends_by: float | None = None


@dataclass(frozen=True)
class Limits:
    """The settings that the fleet works within, in dollars and seconds."""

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
    # Whether a slow boot may be hedged with a second machine.
    hedges: bool = False
    # How long a request to destroy may be held back on purpose, as `selftest` does.
    destroy_delay: float = 0.0
    # For how long later runs may go on taking a machine that was rented to be kept.
    reuse: float = 0.0


# Events: what the engine tells the core.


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
    # Whether the machine broke the protocol, in which case no test is to blame.
    misbehaved: bool = False


@dataclass(frozen=True)
class KeepFailed:
    """A machine could not be recorded in the warm pool, so no later run would find it."""

    machine: int
    reason: str


Event = Searched | Created | Listed | DestroyAnswered | Received | LinkLost | KeepFailed


# Actions: what the core asks the engine to do. They are immutable, so any thread may hold them.


@dataclass(frozen=True)
class Search:
    """Answered by `Searched`."""

    kind: MachineSpec = MachineSpec()


@dataclass(frozen=True)
class Create:
    """Answered by `Created`."""

    machine: int
    offer: Offer
    label: str
    paid_until: float
    # The work that the request must carry, on a one-way link; None on a live link.
    assignment: Shard | None


@dataclass(frozen=True)
class List:
    """Answered by `Listed`, which must have every instance with one of these labels."""

    labels: tuple[str, ...]


@dataclass(frozen=True)
class Destroy:
    """Answered by `DestroyAnswered`."""

    ids: tuple[str, ...]


@dataclass(frozen=True)
class Connect:
    """Open the link to a machine, or tell the open link the machine's latest addresses."""

    machine: int
    instance: Instance


@dataclass(frozen=True)
class Disconnect:
    machine: int


@dataclass(frozen=True)
class Send:
    machine: int
    message: Command


@dataclass(frozen=True)
class Lease:
    """Move the time at which the machine's watchdog destroys it."""

    machine: int
    until: float


@dataclass(frozen=True)
class TakeWarm:
    """Record that this run is now responsible for a machine of the warm pool."""

    instance_id: str


@dataclass(frozen=True)
class LeaveWarm:
    """Record a machine in the warm pool. If that fails, the answer is `KeepFailed`."""

    machine: int


@dataclass(frozen=True)
class ShowLog:
    """Show what a machine printed in one step of its set-up."""

    machine_name: str
    step: str
    text: str


@dataclass(frozen=True)
class ShowProgress:
    """Show the lines that a step of a machine's set-up has just printed, if the user wants all."""

    machine_name: str
    text: str


@dataclass(frozen=True)
class Debugging:
    """Show what a machine's debugger has sent: the fields of `protocol.events.Debugger`."""

    machine: int
    number: int
    state: str
    text: str


@dataclass(frozen=True)
class Notice:
    """Show a line to the user."""

    text: str
    warning: bool = False


_ForProvider = Search | Create | List | Destroy
_ForLink = Connect | Disconnect | Send | Lease
ForUser = Notice | ShowLog | ShowProgress | Debugging
Action = _ForProvider | _ForLink | TakeWarm | LeaveWarm | ForUser
