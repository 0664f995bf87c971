"""The provider contract."""

from __future__ import annotations

import abc
import copy
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import tenacity

from ..core.model import Instance, Offer, Status
from ..errors import ProviderError, UsageError
from ..options import Setting
from ..registry import check_declarations
from ..settings import Settings
from .cuda import TorchBuild

if TYPE_CHECKING:
    from .images import Images

# The agent's folder on a rented machine.
MACHINE_HOME = "~/remotegpu"

# Takes the body of a request to a machine's gateway, and returns that of the reply. One thread
# and `Tunnel.writers` more call it at once. After a `ProviderError` the request is repeated,
# unless it is `MachineGone`.
Transport = Callable[[bytes], bytes]


def retrying(pause: float) -> tenacity.Retrying:
    """Repeats a call after a plain `ProviderError`. Its subclasses are answers."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: type(error) is ProviderError),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_fixed(pause),
        reraise=True,
    )


# Its name in the first release.
patiently = retrying


@dataclass(frozen=True)
class Workload:
    """What the project needs of an image and a driver, as far as its files tell."""

    wants_torch: bool = True
    # The CUDA version that its packages are built for, if they say.
    cuda: float | None = None
    reason: str = "the default"
    # The image that suits it, out of the provider's `images`.
    image: str | None = None
    # The torch that it installs, if it does not use the image's.
    torch: TorchBuild | None = None


@dataclass(frozen=True)
class Launch:
    label: str
    # On the provider's clock: when the machine must destroy itself unless its lease is extended,
    # and the end of the run, past which no lease counts.
    paid_until: float
    latest: float
    # For a live link: the key to let in.
    public_key: str | None = None
    # For the logs link: Python source to run at boot, and the variables that it reads.
    loader: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """A command that runs some Python source on a machine, with stdin and stdout passed through."""

    command: Sequence[str]
    # The agent's folder there.
    home: str
    environment: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Tunnel:
    """The way to a machine's gateway, for the HTTP link."""

    transport: Transport
    token: str = field(repr=False)
    home: str = MACHINE_HOME
    # How many requests with input may be under way at once. More make an upload faster.
    writers: int = 1


class Provider(abc.ABC):
    """Methods are called from several threads at once, and raise `ProviderError` or a subclass."""

    name: ClassVar[str]
    own_settings: ClassVar[Sequence[Setting[object]]] = ()
    # The variables that may hold its keys. The GitHub action puts `api-key` in the first.
    key_variables: ClassVar[Sequence[str]] = ()
    # The links that it has, the preferred one first.
    links: ClassVar[tuple[str, ...]] = ("ssh",)
    # Rented machines cost money, are thrown away afterwards, and destroy themselves.
    rents: ClassVar[bool] = True
    # The agent runs on this computer, in the project's own folder.
    in_place: ClassVar[bool] = False
    # The agent outlives its connection, which can then be made again.
    reconnects: ClassVar[bool] = True
    # A machine serves other runs afterwards, so the project gets an environment of its own.
    reuses_machines: ClassVar[bool] = False
    worker_per_gpu: ClassVar[bool] = False
    # By name: the settings that it cannot honour, and what to do instead.
    unsupported: ClassVar[Mapping[str, str]] = {}
    # A machine can be left up for a later run, which reaches it over SSH with the same key.
    keeps: ClassVar[bool] = False
    takes_image_login: ClassVar[bool] = False
    # For the HTTP link: the log holds a copy of the journal, to be read if the machine dies.
    mirrors_journal: ClassVar[bool] = False
    # Seconds from renting to the first test.
    typical_boot: ClassVar[float] = 180.0
    # Its default images. One that has no such table may name the version of its image's torch.
    images: ClassVar[Images | None] = None
    image_torch: ClassVar[str | None] = None
    # For the logs link: the characters that fit in `Launch.variables` and `Launch.loader`.
    variables_room: ClassVar[int] = 0
    loader_room: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        check_declarations(cls)

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.debug: Callable[[str], None] = lambda line: None
        # Once set, `launch` must send no request that it has not sent yet.
        self.renting_stopped = threading.Event()

    @property
    def account(self) -> str:
        """Tells apart the places whose machines must not be confused. It is no secret."""
        return self.name

    @property
    def needs_sweeping(self) -> bool:
        """Whether its machines can outlive this process, and so are recorded, listed and reaped."""
        return self.rents

    @property
    def priced(self) -> bool:
        """Whether its offers have real prices. If not, only `timeout` bounds the bill."""
        return True

    @property
    def secrets(self) -> tuple[str, ...]:
        """Keys to keep out of all output and uploads."""
        return ()

    @property
    def masked(self) -> tuple[str, ...]:
        """All that output must not show: `secrets`, and those that a machine may be given."""
        return self.secrets

    @property
    def cautions(self) -> tuple[str, ...]:
        """Risks in the user's set-up, for `doctor` and for a run to name before renting."""
        return ()

    @property
    def image(self) -> str | None:
        return None

    @property
    def most_machines(self) -> int:
        """A limit for `shards=auto`."""
        return 64

    @property
    def usual_machines(self) -> int | None:
        """What `shards=auto` means, where there is nothing to weigh."""
        return None

    @property
    def when_released(self) -> str:
        """The last words of a run whose machines are all gone."""
        return "all destroyed"

    @property
    def login_patience(self) -> float:
        """How long to try to reach a running machine for the first time."""
        return self.settings.lease

    def refuse_unsupported(self) -> None:
        """Not part of loading, since no setting may stand in the way of `reap`."""
        no_login = "it passes no login to a registry. Leave it out"
        refused = {} if self.takes_image_login else {"image-login": no_login}
        if not self.keeps:
            refused["keep"] = "it has no machine to keep from being destroyed. Leave it out"
        for name, advice in {**refused, **self.unsupported}.items():
            if given := self.settings.origins.get(name):
                raise UsageError(f"Provider {self.name} cannot honour {given}: {advice}.")

    def prepare(self, workload: Workload) -> None:  # noqa: B027 (most have no image to choose)
        """Called before `offers`, to choose the image and the hosts that suit the project."""

    def log_interval(self, machines: int) -> float:
        """How often the log of each of so many machines can be read."""
        return self.settings.poll

    def now(self) -> float:
        """The time by the provider's clock."""
        return time.time()

    def check_access(self) -> float | None:
        """Raise if machines cannot be had. Return the account's credit, if it has any."""
        return None

    @abc.abstractmethod
    def offers(self) -> list[Offer]:
        """What fits the settings, best first. Raises `NoOffers`, with the reason, if none does."""

    def offers_for(self, settings: Settings, workload: Workload) -> list[Offer]:
        """`offers` under other settings, for one model of a matrix or for a test's marker.

        So `launch` must take the kind and number of GPUs from its offer, not from the settings.
        """
        other = copy.copy(self)
        other.settings = settings
        other.prepare(workload)
        return other.offers()

    @abc.abstractmethod
    def launch(self, offer: Offer, launch: Launch) -> Instance:
        """Never repeats a request that may have rented.

        `OfferTaken`, `RentingRefused` and `KeyRefused` promise that nothing was rented. After any
        other error, the machine is looked for by its label.
        """

    @abc.abstractmethod
    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        """All machines, or at least those with these labels. A failure is never an empty list."""

    @abc.abstractmethod
    def destroy(self, ids: Sequence[str]) -> None:
        """Safe to repeat: a machine that is gone already is no error."""

    def routes(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        """The ways to run `source` on a running machine, best first. `key` is the run's own."""
        raise ProviderError(f"{self.name} has no live link")

    def tunnel(self, instance: Instance) -> Tunnel:
        """For the HTTP link. Raises `ProviderError` while the machine has no address."""
        raise ProviderError(f"{self.name} has no HTTP link")

    def read_log(self, instance_id: str) -> str:
        """The tail of the machine's log."""
        raise ProviderError(f"{self.name} keeps no logs")

    def transfer_costs(self, since: float) -> dict[str, float]:
        """Dollars billed for traffic, by machine, as far as the provider knows them yet."""
        return {}


class OwnedProvider(Provider):
    """Machines that exist anyway: to launch one is only to note that it is in use."""

    rents = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._in_use: dict[str, Instance] = {}

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        instance = Instance(launch.label.split()[0], launch.label, Status.RUNNING, offer.host)
        self._in_use[instance.id] = instance
        return instance

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        return list(self._in_use.values())

    def destroy(self, ids: Sequence[str]) -> None:
        for each in ids:
            self._in_use.pop(each, None)
