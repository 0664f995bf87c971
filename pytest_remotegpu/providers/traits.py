"""What a provider's machines are like, and what follows from that for a run.

The main difference is the `Tenancy`. The rest of the program does not test it, but asks the
properties of `MachineTraits`, so the consequences of each tenancy are all in this table:

                           RENTED  REUSED  SCHEDULED  OWNED  LOCAL
    billed                   x       x
    fresh                    x
    outlives_controller      x       x        x
    own_environment                  x        x         x
    in_place                                                   x
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .images import Images

# The most machines for `shards=auto` where no budget bounds the bill.
_MOST_UNPRICED = 8


class Tenancy(enum.Enum):
    """Whose a machine is, and what becomes of it after the run."""

    RENTED = "rented"  # Rented for this run, and then destroyed.
    REUSED = "reused"  # Rented for this run, and then given to other runs.
    SCHEDULED = "scheduled"  # The user's own, held by a job in a cluster's queue.
    OWNED = "owned"  # The user's own, and always there.
    LOCAL = "local"  # This computer.


@dataclass(frozen=True, kw_only=True)
class MachineTraits:
    """The defaults describe a rented machine that is reached over SSH. Times are in seconds."""

    tenancy: Tenancy = Tenancy.RENTED
    # Whether offers have real prices. If not, only `timeout` bounds the bill.
    priced: bool = True
    # From renting to the first test.
    typical_boot: float = 180.0
    # For `shards=auto`: a limit, and the number to use where there is no cost to weigh.
    most_machines: int = 64
    usual_machines: int | None = None
    # Every GPU of a machine gets workers, even if `count` asks for only one.
    worker_per_gpu: bool = False
    # A machine can be left up for a later run, which reaches it with the same SSH key, or with
    # what `Provider.access_to` has returned.
    keeps: bool = False
    # For how long later runs may go on taking it. It adds to a time limit that is set at launch.
    reuse_window: float = 8 * 3600.0
    # How a run's last line says that its machines are gone.
    when_released: str = "all destroyed"
    # What a test could steal or damage there, beyond its own machine.
    exposes: str = ""

    # The default images. Without a table, `image_torch` may name the torch of the usual image.
    images: Images | None = None
    image_torch: str | None = None
    takes_image_login: bool = False

    # Of `ssh`, `http` and `logs`, the preferred one first. `ssh` stands for any `Route`.
    links: tuple[str, ...] = ("ssh",)
    # The agent outlives its connection, which can then be made again.
    reconnects: bool = True
    # How long to try to reach a running machine for the first time. By default, `lease`.
    login_patience: float | None = None
    # On the HTTP link, the log holds a copy of the journal, which is read if the machine dies.
    mirrors_journal: bool = False
    # For the logs link: the characters that fit in `Launch.variables` and `Launch.loader`.
    variables_room: int = 0
    loader_room: int = 0
    # The least time between two requests for a log, and the polls that a log takes to arrive.
    log_request_gap: float = 0.0
    log_lag_polls: int = 0

    @property
    def billed(self) -> bool:
        """A machine costs money, is a container of our choice, and ends itself at its lease."""
        return self.tenancy in (Tenancy.RENTED, Tenancy.REUSED)

    @property
    def fresh(self) -> bool:
        """No other run has used the machine, and none will."""
        return self.tenancy is Tenancy.RENTED

    @property
    def outlives_controller(self) -> bool:
        """So machines are recorded in the ledger, and `ps` and `reap` look for them."""
        return self.billed or self.tenancy is Tenancy.SCHEDULED

    @property
    def own_environment(self) -> bool:
        """The project is installed in a virtual environment, as the machine's Python is shared."""
        return not (self.fresh or self.in_place)

    @property
    def in_place(self) -> bool:
        """Tests run in the project's own folder, with this Python and these variables."""
        return self.tenancy is Tenancy.LOCAL

    @property
    def live_link(self) -> str | None:
        return next((link for link in self.links if link != "logs"), None)

    @property
    def needs_ssh_key(self) -> bool:
        """The run makes a key pair. The user's own hosts are reached with the user's own keys."""
        return self.billed and "ssh" in self.links

    @property
    def has_shell(self) -> bool:
        """Its `Route` is a plain `ssh` command, which can be given a terminal."""
        return "ssh" in self.links and self.tenancy is not Tenancy.SCHEDULED

    @property
    def default_check(self) -> str:
        """The `check` setting if it is not given: `auto` for our GPU probe, or empty for none."""
        return "" if self.in_place else "auto"

    @property
    def may_hedge(self) -> bool:
        """A slow boot may be raced by a second machine, whose price the budget must bound."""
        return self.fresh and self.priced

    @property
    def most_auto_shards(self) -> int:
        return self.most_machines if self.priced else min(self.most_machines, _MOST_UNPRICED)

    @property
    def danger_from_tests(self) -> str:
        """Why code that is not trusted must not run there; empty if it may."""
        if not self.billed:
            return "it would run on your own computers"
        return self.exposes if self.fresh else "its machines serve other runs afterwards"

    def known_price(self, dollars: float) -> float | None:
        """None in place of a price that is only a placeholder."""
        return dollars if self.priced else None

    def log_interval(self, machines: int, poll: float) -> float:
        """How often the log of each of so many machines can be read."""
        return max(poll, self.log_request_gap * machines) + self.log_lag_polls * poll
