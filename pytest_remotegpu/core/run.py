"""One run, from the first search until every machine is gone."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from ..errors import INCOMPLETE, Misbehaviour
from . import budget
from .fleet import Fleet, News
from .model import (
    Action,
    Created,
    DestroyAnswered,
    Event,
    Limits,
    LinkLost,
    Listed,
    Machine,
    Notice,
    Received,
    Searched,
    State,
)
from .planning import Plan
from .queue import QueueScheduler
from .records import Aborted, Case, Extra, Facts, Failed, Hello, Note, Phase, Record
from .scheduler import Policy, Scheduler
from .shards import ShardScheduler
from .suite import Delivered, Output, Suite
from .text import count, dollars, span

# How long stopped machines get to tear down their fixtures, and to send their artifacts.
_WIND_DOWN_S = 20.0
_ARTIFACTS_S = 300.0
_TORCH_IS_PINNED = (
    "That constraint keeps the image's torch. To have another, name its version in `with`."
)
_REMEDIES = {
    "check": "If no host passes it, change `check`, or choose hosts with `cuda` or `type`.",
    "python": "Set `python`, or an `image` that has the right one.",
    "clone": "Check `repo` and `ref`, or use link=ssh, which needs no clone.",
    "install": "Add packages with `with` or `extras`, replace the command with `install`, or "
    "choose another `image` or `python`.",
    "build": "Mend `build`, or add what it needs with `with` or `image`.",
}


@dataclass(frozen=True)
class Stop:
    """Why a run ended early."""

    # One line on what did not run. Empty where plain pytest would have stopped too.
    cause: str = ""
    # Shown once, such as the output of a failed install.
    details: str = ""
    exit_code: int = INCOMPLETE
    aborted: Aborted | None = None


@dataclass(frozen=True)
class NotRun:
    # A test, or else the name of a file that was never collected.
    what: Case | str
    cause: str


class Run:
    def __init__(
        self,
        limits: Limits,
        plan: Plan,
        policy: Policy,
        identity: tuple[str, str],
        now: float,
        *,
        live: bool,
        last_gpu: str | None = None,
    ) -> None:
        self.actions: list[Action] = []
        # To be replayed once the suite is collected.
        self.outputs: deque[Output] = deque()
        self.limits, self.plan, self.policy = limits, plan, policy
        self.fleet = Fleet(limits, identity, now, self.actions, last_gpu)
        self.suite = Suite(self.outputs)
        self.scheduler = self._make_scheduler(live)
        self.stop_reason: Stop | None = None
        # Set once no more results can come.
        self.over = False
        self.shards = 0
        self.details = ""
        self._may_fall_back = False
        self._never_let_in = 0
        self._failed_steps: set[str] = set()
        self._give_up_at = self.fleet.deadline
        self.fleet.search()

    def _make_scheduler(self, live: bool) -> Scheduler:
        kind = QueueScheduler if live else ShardScheduler
        return kind(self.fleet, self.suite, self.plan, self.policy, self.actions)

    def handle(self, event: Event | None, now: float) -> None:
        """Take in an event, or just the time. Afterwards, empty `actions` and `outputs`."""
        fleet = self.fleet
        fleet.advance(now)
        match event:
            case Searched():
                fleet.searched(event, self.shards or self.plan.shards)
                if not self.shards and not self.over:
                    self._begin(event, now)
            case Created():
                fleet.created(event, now)
            case Listed():
                fleet.inventory.listed(event, now)
            case DestroyAnswered():
                fleet.inventory.destroy_answered(event, now)
            case Received():
                self._received(fleet.machines[event.machine], event.records, now)
            case LinkLost():
                fleet.lose(fleet.machines[event.machine], event.reason, now, not event.misbehaved)
        if self.shards and not self.over:
            self._decide(now)
        elif now >= fleet.deadline:
            self.abandon(Stop(f"the timeout of {span(self.limits.timeout)} is used up"), now)
        fleet.inventory.step(now)

    def abandon(self, stop: Stop, now: float) -> None:
        """End at once: destroy every machine, without waiting for anything from it."""
        if self.over:
            return
        self.stop_reason = self.stop_reason or stop
        self._end("stopped", now)
        self.fleet.inventory.step(now)

    def settled(self, now: float) -> bool:
        return self.over and self.fleet.inventory.settled(now)

    def _end(self, fate: str, now: float) -> None:
        self.over = True
        self.fleet.halt(fate, now)
        self.suite.is_collected = True

    def _begin(self, event: Searched, now: float) -> None:
        offers, limits = self.fleet.market.spares, self.limits
        if not offers:
            code = event.error.exit_code if event.error else INCOMPLETE
            self.abandon(Stop(str(event.error or "no offer was found"), exit_code=code), now)
            return
        affordable = budget.how_many(offers, limits.budget, 2 * limits.typical_boot)
        self.shards = self.scheduler.begin(affordable)
        if affordable < self.plan.shards:
            why = "no more were found" if affordable == len(offers) else "the budget buys no more"
            self.actions.append(Notice(f"Using {count(self.shards, 'machine')}: {why}."))
        seconds = budget.seconds_for(offers[: self.shards], limits.budget)
        if seconds < limits.timeout:
            text = (
                f"The budget of {dollars(limits.budget)} pays for about {span(seconds)} on "
                f"{count(self.shards, 'machine')}, less than the timeout of {span(limits.timeout)}."
            )
            self.actions.append(Notice(text, warning=True))

    def _received(self, machine: Machine, records: list[Record], now: float) -> None:
        try:
            for record in records:
                if machine.fate:
                    return
                self.fleet.heard(machine, now)
                self._record(machine, record, now)
                if not self.stop_reason and 0 < self.policy.maxfail <= self.suite.failures:
                    self._stop_when_collected(now)
        except Misbehaviour as error:
            self.fleet.lose(machine, f"it reported {error}", now, suspect_test=False)

    def _record(self, machine: Machine, record: Record, now: float) -> None:
        if isinstance(record, Hello):
            machine.phases.setdefault("starting", now)
        elif isinstance(record, Phase):
            machine.phases.setdefault(record.name, now)
        elif isinstance(record, Facts):
            machine.gpu = machine.gpu or next(iter(record.gpus), "")
        elif isinstance(record, Failed):
            self._setup_failed(machine, record, now)
        elif isinstance(record, Aborted):
            internal = record.reason == "internal"
            cause = f"pytest had an internal error on {machine.name}" if internal else ""
            self._wind_down(Stop(cause, record.text if internal else "", aborted=record), now)
        elif isinstance(record, Extra):
            self.outputs.append(Delivered(machine, record))
        else:
            self.scheduler.receive(machine, record, now)

    def _setup_failed(self, machine: Machine, record: Failed, now: float) -> None:
        # A network error in these steps may be the host's, but the second time it hardly is.
        repeated = (
            record.step in ("install", "clone", "python", "build")
            and record.step in self._failed_steps
        )
        self._failed_steps.add(record.step)
        self.details = f"{record.text}\n{_REMEDIES.get(record.step, '')}".strip()
        if "(constraint) torch" in record.text:
            self.details += f"\n{_TORCH_IS_PINNED}"
        if record.blames_host and not repeated:
            lines = record.text.splitlines()
            gist = lines[-2] if len(lines) > 2 and lines[0].startswith("$ ") else record.text[-200:]
            self.fleet.lose(machine, f"`{record.step}` failed: {gist}", now)
        else:
            self.abandon(Stop(f"`{record.step}` failed on {machine.name}", self.details), now)

    def _stop_when_collected(self, now: float) -> None:
        if self.suite.is_collected:
            self._wind_down(Stop(), now)

    def _wind_down(self, stop: Stop, now: float) -> None:
        if self.stop_reason is None:
            self.stop_reason = stop
            patience = _WIND_DOWN_S + (_ARTIFACTS_S if self.policy.artifacts else 0)
            self._give_up_at = min(self._give_up_at, now + patience)
            self.scheduler.stop(now)

    def _decide(self, now: float) -> None:
        fleet, suite, policy = self.fleet, self.suite, self.policy
        if now >= self._give_up_at:
            self.abandon(Stop(f"the timeout of {span(self.limits.timeout)} is used up"), now)
            return
        self._pass_on_news(now)
        if self.over:
            return
        if (
            not suite.is_collected
            and not self.stop_reason
            and self.scheduler.collection_is_complete()
        ):
            broken = suite.has_collection_errors() and not policy.despite_collection_errors
            suite.is_collected = True
            if broken or policy.collect_only:
                # On a one-way link other shards have run ahead, where plain pytest runs nothing.
                self.outputs.clear()
                self._wind_down(Stop(), now)
        if 0 < policy.maxfail <= suite.failures:
            self._stop_when_collected(now)
        self.scheduler.step(now)
        fleet.step(now)
        if fleet.news != News():
            self._decide(now)
        elif not fleet.open_shards():
            self._end("finished", now)

    def _warn(self, machine: Machine, text: str) -> None:
        self.outputs.append(Delivered(machine, Note(text)))

    def _pass_on_news(self, now: float) -> None:
        news, self.fleet.news = self.fleet.news, News()
        for machine, suspect_test in news.lost:
            self.scheduler.machine_lost(machine, suspect_test)
            if machine.tests_done and self.policy.coverage:
                self._warn(machine, "Coverage may be too low, since this machine was lost.")
            if machine.tests_done and self.policy.artifacts:
                self._warn(machine, "This machine was lost, and its artifacts with it.")
            self._never_let_in += machine.running_at is not None and machine.heard_at is None
        if news.fatal:
            self.abandon(Stop(str(news.fatal), exit_code=news.fatal.exit_code), now)
        elif self._may_fall_back and self.ssh_is_failing and self._never_let_in > 1:
            self._fall_back(now)
        else:
            for shard, cause in news.failed_shards:
                self.scheduler.shard_failed(shard, cause)

    @property
    def ssh_is_failing(self) -> bool:
        """Whether the fault seems to be this computer's, such as a firewall, and not a host's."""
        return self._never_let_in > 0 and not any(m.heard_at for m in self.fleet.machines)

    def allow_fallback(self) -> None:
        self._may_fall_back = self.fleet.share_for is None

    def _fall_back(self, now: float) -> None:
        text = "SSH got through to no machine, so the run goes on over the logs link."
        self.actions.append(Notice(text, warning=True))
        self._may_fall_back = False
        self.fleet.start_over(now)
        self.scheduler = self._make_scheduler(live=False)
        self.shards = self.scheduler.begin(self.shards)

    # The outcome, once the run is over.

    def not_run(self) -> list[NotRun]:
        """What has no result although it should: each of these must be reported as an error."""
        stop, suite = self.stop_reason, self.suite
        general = (stop.cause if stop else "") or self.scheduler.last_cause or "no machine ran it"
        # Where plain pytest stops too, the tests after that point are simply not run.
        as_in_plain_pytest = stop is not None and not stop.cause
        if stop and stop.aborted and as_in_plain_pytest:
            return []
        missing = [
            NotRun(name, suite.uncollected_causes.get(name, general))
            for name, file in suite.files.items()
            if file is None
        ]
        if not suite.discovered and not missing:
            missing = [NotRun(name, general) for name in self.plan.weights or ["."]]
        else:
            missing += [NotRun(name, general) for name in self.scheduler.unheard_of()]
        if not as_in_plain_pytest:
            for file, position in suite.without_result():
                missing.append(NotRun(file.cases[position], file.causes.get(position, general)))
        return missing

    def survivors(self) -> list[Machine]:
        return [machine for machine in self.fleet.machines if machine.state is not State.GONE]

    def cost_to_finish(self, now: float) -> float | None:
        """What a run of all the tests would cost at this run's pace, if it has shown one."""
        used = [machine for machine in self.fleet.machines if "testing" in machine.phases]
        total = sum(len(file.cases) for file in self.suite.collected_files())
        if not used or not self.suite.finished:
            return None
        testing = sum(
            m.offer.price_per_hour * (m.phases.get("ending", now) - m.phases["testing"]) / 3600
            for m in used
        )
        spent = sum(budget.likely_cost(machine, now) for machine in self.fleet.machines)
        return spent + testing * (total - self.suite.finished) / self.suite.finished
