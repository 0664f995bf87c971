"""A machine's life: its state at the provider, its phase of work, and the reason for its end.

A `Machine` is one attempt to rent. It exists from before the request is sent, so that a request
whose answer is lost is still accounted for. Three separate things describe it.

State: does it exist, and is it billing?
----------------------------------------

    CREATING    The create request is out, and has no answer yet.
    UNCLEAR     The request failed without a clear refusal (a timeout, HTTP 502). The machine may
                exist. The request is never repeated; listings are searched for its unique label.
    UP          It exists, and has an id. It may still be queued or booting.
    DESTROYING  Destroy requests are repeated until a listing confirms that it is gone.
    GONE        It was destroyed, or never existed.
    KEPT        It is left up for a later run, and ends itself at its paid-until time.

The state changes only through `Machine.fire`, which looks the trigger up in `TRANSITIONS`. The
usual path runs down the left side:

    CREATING ---+-- no clear answer --> UNCLEAR -- absent --+
       |        |                          |                |
       | found  +-- refused ---------------|--------------> GONE
       v                                   |
       UP <------------- found ------------+
       |
       +-------- kept --------> KEPT
       | destroy                 | destroy (if its record cannot be stored)
       v                         |
    DESTROYING <-----------------+
       | absent
       v
      GONE

GONE is not final, because listings lag and can be wrong. A machine that was given up for never
created may appear after all (GONE -> UP), and a destroyed one may be listed again
(GONE -> DESTROYING).

End: is it still wanted?
------------------------

`Machine.end` is None while the run wants the machine. Releasing the machine sets it to an `End`,
whose `EndReason` says why. A machine can be released in any state, since a run can stop while a
request is out. So state and end are coupled by one rule, which `Inventory` applies whenever either
changes:

    A machine that is UP and released is destroyed, unless it was released to be kept.

A machine that is released to be kept stays UP until it confirms its new deadline, and that its
watchdog can reach the provider. If it does not, it is released again, for another reason, and the
rule destroys it.

Phase: what is it doing?
------------------------

Phases are what the user sees in the table of machines and in the run report. A machine goes through
some of them, in about the order of `Phase`. The provider's answer decides the first ones, the agent
reports the set-up phases, and the controller notes the last two.

The values of `Phase` and `EndReason` are stored in run reports, so they must not change.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ..model import MachineSpec, Offer, Status
from ..records import Gpu


class State(enum.Enum):
    CREATING = enum.auto()
    UNCLEAR = enum.auto()
    UP = enum.auto()
    DESTROYING = enum.auto()
    GONE = enum.auto()
    KEPT = enum.auto()


class Trigger(enum.Enum):
    FOUND = enum.auto()  # The create request, or a listing with its label, gave us its id.
    REFUSED = enum.auto()  # The provider said that it created nothing.
    NO_CLEAR_ANSWER = enum.auto()  # The create request failed in any other way.
    ABSENT = enum.auto()  # A listing lacks it, and is recent enough to be believed.
    DESTROY = enum.auto()  # We begin to destroy it.
    KEPT = enum.auto()  # It has shown that it can end itself, and knows when to.


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.CREATING: {
        Trigger.FOUND: State.UP,
        Trigger.REFUSED: State.GONE,
        Trigger.NO_CLEAR_ANSWER: State.UNCLEAR,
    },
    State.UNCLEAR: {Trigger.FOUND: State.UP, Trigger.ABSENT: State.GONE},
    State.UP: {Trigger.DESTROY: State.DESTROYING, Trigger.KEPT: State.KEPT},
    State.DESTROYING: {Trigger.ABSENT: State.GONE},
    State.GONE: {Trigger.FOUND: State.UP, Trigger.DESTROY: State.DESTROYING},
    State.KEPT: {Trigger.DESTROY: State.DESTROYING},
}


class Phase(enum.Enum):
    RENTING = "renting"
    QUEUED = "queued"
    PULLING = "pulling"
    CONNECTING = "connecting"
    STARTING = "starting"
    UPLOADING = "uploading"
    CLONING = "cloning"
    INSTALLING = "installing"
    BUILDING = "building"
    CHECKING = "checking"
    COLLECTING = "collecting"
    TESTING = "testing"
    ENDING = "ending"


# Until the agent has the job.
BOOT_PHASES = (Phase.RENTING, Phase.QUEUED, Phase.PULLING, Phase.CONNECTING, Phase.STARTING)
# While the agent prepares the project.
SETUP_PHASES = (Phase.UPLOADING, Phase.CLONING, Phase.INSTALLING, Phase.BUILDING, Phase.CHECKING)


class EndReason(enum.Enum):
    FINISHED = "finished"  # It did its work.
    KEPT = "kept"  # It did its work, and stays up for a later run.
    STOPPED = "stopped"  # The run ended early.
    NOT_NEEDED = "not needed"  # The others finished before it had any work.
    LOST_RACE = "outpaced"  # It and a hedge booted together, and the other was first.
    REPLACED = "replaced"  # The run changed to another link.
    DUPLICATE = "duplicate"  # The provider made two machines from one request.
    OUT_OF_BUDGET = "out of budget"
    LOST = "lost"  # It failed, or its host did.
    NOT_RENTED = "not rented"  # The provider refused the request.

    @property
    def is_failure(self) -> bool:
        return self in (EndReason.LOST, EndReason.NOT_RENTED)

    @classmethod
    def from_report(cls, fate: str | None) -> EndReason | None:
        """The reason in a run report's `fate`; None if it is empty, or from a later version."""
        word = (fate or "").partition(":")[0]
        return next((reason for reason in cls if reason.value == word), None)


@dataclass(frozen=True)
class End:
    """Why a machine was released. As text, it is the `fate` of the run report."""

    reason: EndReason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason.value}: {self.detail}" if self.detail else self.reason.value


@dataclass(eq=False)
class Machine:
    """One attempt to rent. Times are in seconds on the provider's clock; None is "not yet"."""

    # Its index in the fleet, by which events and actions name it.
    number: int
    slot: int
    offer: Offer
    label: str
    created_at: float
    # The latest deadline that it was ever given. The cost up to then is reserved from the budget.
    paid_until: float
    kind: MachineSpec = field(default_factory=MachineSpec)
    # Whether an earlier run rented it.
    was_warm: bool = False

    state: State = State.CREATING
    end: End | None = None
    # When each phase began.
    phases: dict[Phase, float] = field(default_factory=dict)

    # What the provider has said: its id for the machine, and its latest status.
    id: str | None = None
    status: Status | None = None
    detail: str = ""
    ends_by: float | None = None
    # When the create request was answered.
    answered_at: float | None = None
    # The latest listing that showed it: at all, as queued, and as not yet running.
    listed_at: float | None = None
    queued_at: float | None = None
    starting_at: float | None = None
    # When it began to run: estimated as midway between two listings.
    running_at: float | None = None
    # Since when it has been listed as failed or unreachable.
    trouble_at: float | None = None
    # When it probably stopped billing, and when a listing confirmed that.
    gone_at: float | None = None
    confirmed_at: float | None = None

    # What the agent has said. The GPU model is the offer's, if that names one.
    gpu: str = ""
    gpus: tuple[Gpu, ...] | None = None
    # The latest output of the set-up step that it is in.
    last_line: str = ""
    workers: int = 0
    tests_done: int = 0
    test_seconds: float = 0.0
    # Its latest message to us, and our latest lease to it.
    heard_at: float | None = None
    leased_at: float | None = None

    def fire(self, trigger: Trigger) -> None:
        allowed = TRANSITIONS[self.state]
        if trigger not in allowed:
            raise RuntimeError(f"{self.name} cannot take {trigger.name} while {self.state.name}")
        self.state = allowed[trigger]

    def enter(self, phase: Phase, now: float) -> None:
        """A phase that is entered again, as after a restart, keeps its first time."""
        self.phases.setdefault(phase, now)

    def mark_released(self, end: End, now: float) -> None:
        self.end = end
        self.phases[Phase.ENDING] = now

    @property
    def name(self) -> str:
        return f"m{self.number}"

    @property
    def provider(self) -> str:
        return self.offer.provider

    @property
    def phase(self) -> Phase:
        return next(reversed(self.phases))

    @property
    def end_reason(self) -> EndReason | None:
        return self.end.reason if self.end else None

    @property
    def is_wanted(self) -> bool:
        return self.end is None

    @property
    def is_present(self) -> bool:
        """Whether it may be billing, and this run is responsible for ending it."""
        return self.state not in (State.GONE, State.KEPT)
