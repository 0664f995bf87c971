"""The provider contract."""

from __future__ import annotations

import abc
import copy
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

import tenacity

from ..core.model import Instance, Offer, Status
from ..errors import ProviderError, UsageError
from ..options import Setting
from ..registry import check_declarations, withheld_variables
from ..settings import Settings
from . import compat
from .cuda import TorchBuild
from .traits import MachineTraits, Tenancy

# The agent's folder on a rented machine.
MACHINE_HOME = "~/remotegpu"

# Takes the body of a request to a machine's gateway, and returns that of the reply. One thread
# and `Tunnel.writers` more call it at once. After a `ProviderError` the request is repeated,
# unless it is `MachineGone`.
Transport = Callable[[bytes], bytes]


def real_keys(*keys: str | None) -> tuple[str, ...]:
    """Leaves out very short values, which are no real keys and would be masked in any text."""
    return tuple(dict.fromkeys(key for key in keys if key and len(key) >= 8))


def retrying(pause: float) -> tenacity.Retrying:
    """Repeats a call after a plain `ProviderError`. Its subclasses are definite answers."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: type(error) is ProviderError),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_fixed(pause),
        reraise=True,
    )


# Its name in the first release.
patiently = retrying

if not TYPE_CHECKING:

    def __getattr__(name: str) -> tuple[str, ...]:
        """The first release's constant, which now depends on the providers that are installed."""
        if name != "KEY_VARIABLES":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return tuple(sorted(withheld_variables()))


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
    # For the SSH link: the public key that the machine must accept.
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
    # Tells it from the machine's other routes, such as `direct` or `proxy`.
    name: str = ""


@dataclass(frozen=True)
class Tunnel:
    """The way to a machine's gateway, for the HTTP link."""

    transport: Transport
    token: str = field(repr=False)
    home: str = MACHINE_HOME
    # How many requests with input may be under way at once. More make an upload faster.
    writers: int = 1


@dataclass(frozen=True)
class Finding:
    """One line of `remotegpu doctor`. A `problem` would stop a run."""

    check: str
    result: Literal["ok", "warning", "problem"]
    detail: str


class Provider(abc.ABC):
    """Methods are called from several threads at once, and raise `ProviderError` or a subclass."""

    name: ClassVar[str]
    # `__init__` and `prepare` may replace this, where it depends on the settings or the account.
    traits: MachineTraits = MachineTraits()
    own_settings: ClassVar[Sequence[Setting[object]]] = ()
    # The variables that may hold its keys. The GitHub action puts `api-key` in the first.
    key_variables: ClassVar[Sequence[str]] = ()
    # By name: the settings that it cannot honour, and what to do instead.
    unsupported: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        check_declarations(cls)
        compat.adapt_class(cls)

    def __init__(self, settings: Settings) -> None:
        """Makes no request and needs no key, since every command loads the provider."""
        self.settings = settings
        self.debug: Callable[[str], None] = lambda line: None
        # Once set, `launch` must send no request that it has not sent yet.
        self.renting_stopped = threading.Event()
        compat.adapt_provider(self)

    @abc.abstractmethod
    def offers(self) -> list[Offer]:
        """What fits the settings, best first. Raises `NoOffers`, with the reason, if none does."""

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

    def connect(
        self, instance: Instance, source: str, key: Path | None
    ) -> Sequence[Route | Tunnel]:
        """The ways to reach a running machine, best first. The logs link does not use this.

        A `Route` must run the Python `source` there. `key` is the run's private SSH key, if it has
        one. Raises `ProviderError` while the machine has no address.
        """
        raise ProviderError(f"{self.name} has no live link")

    # The rest is optional. First, the account.

    @property
    def account(self) -> str:
        """Tells apart the places whose machines must not be confused. It is no secret."""
        return self.name

    @property
    def secrets(self) -> tuple[str, ...]:
        """The keys to keep out of all output and uploads."""
        return real_keys(*(os.environ.get(name, "").strip() for name in self.key_variables))

    @property
    def masked(self) -> tuple[str, ...]:
        """All that output must not show: `secrets`, and those that a machine may be given."""
        return self.secrets

    def now(self) -> float:
        """The time by the provider's clock."""
        return time.time()

    # Before renting.

    def refuse_unsupported(self) -> None:
        """Raises `UsageError` for settings that cannot work. `reap` does not call it."""
        no_login = "it passes no login to a registry. Leave it out"
        refused = {} if self.traits.takes_image_login else {"image-login": no_login}
        if not self.traits.keeps:
            refused["keep"] = "it has no machine to keep from being destroyed. Leave it out"
        for name, advice in {**refused, **self.unsupported}.items():
            if given := self.settings.origins.get(name):
                raise UsageError(f"Provider {self.name} cannot honour {given}: {advice}.")

    def check_access(self) -> float | None:
        """Raises if machines cannot be had. Returns the account's credit, if it has any."""
        return None

    @property
    def cautions(self) -> tuple[str, ...]:
        """Risks in the user's set-up, for `doctor` and for a run to name before renting."""
        return ()

    def diagnose(self) -> Iterable[Finding]:
        """Further checks for `doctor`, which are too slow to make before every run."""
        return ()

    def prepare(self, workload: Workload) -> None:  # noqa: B027 (most have no image to choose)
        """Called before `offers`, to choose the image and the hosts that suit the project."""

    @property
    def image(self) -> str | None:
        return None

    def offers_for(self, settings: Settings, workload: Workload) -> list[Offer]:
        """`offers` under other settings, for one model of a matrix or for a test's marker.

        So `launch` must take the kind and number of GPUs from its offer, not from the settings.
        """
        return self.copy_with(settings, workload).offers()

    def copy_with(self, settings: Settings, workload: Workload) -> Provider:
        """A shallow copy, prepared for other settings. It shares this one's clients and tables.

        Each profile of a matrix searches and launches through one, while this provider lists,
        reaches and destroys the machines of all.
        """
        other = copy.copy(self)
        other.settings = settings
        other.prepare(workload)
        return other

    # After renting.

    def read_log(self, instance_id: str) -> str:
        """The tail of the machine's log. The logs link needs it."""
        raise ProviderError(f"{self.name} keeps no logs")

    def access_to(self, instance: Instance) -> str:
        """What a later run needs to reach a kept machine, such as a token. It is stored here."""
        return ""

    def take_kept(self, instance: Instance, access: str) -> None:  # noqa: B027
        """Called in place of `launch` for a machine that an earlier run has kept."""

    def transfer_costs(self, since: float) -> dict[str, float]:
        """Dollars billed for traffic, by machine, as far as the provider knows them yet."""
        return {}

    def charges(self, since: float) -> dict[str, float] | None:
        """All dollars billed, by machine, for `selftest`. None if the provider does not tell."""
        return None


compat.add_old_members(Provider)


class OwnedProvider(Provider):
    """Machines that exist anyway: to launch one is only to note that it is in use."""

    traits = MachineTraits(tenancy=Tenancy.OWNED)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._in_use: dict[str, Instance] = {}

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        instance = Instance(launch.label.split()[0], launch.label, Status.RUNNING, offer.host)
        self._in_use[instance.id] = instance
        return instance

    def take_kept(self, instance: Instance, access: str) -> None:
        self._in_use[instance.id] = instance

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        return list(self._in_use.values())

    def destroy(self, ids: Sequence[str]) -> None:
        for each in ids:
            self._in_use.pop(each, None)
