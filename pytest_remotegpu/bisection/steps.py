"""Tests commits one by one, within one budget and one timeout.

Each step is an ordinary run, in a process of its own since pytest's config may differ between
commits. It keeps its machine, where the provider can, and the next step takes that machine.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..cli.launcher import with_last_options
from ..cli.selection import moved_argument, without_missing_files
from ..core.fleet.budget import DESTROY_MARGIN_S
from ..core.fleet.machine import EndReason
from ..engine.reap import destroy_confirmed, end_machines, find_machines, reap_kept_command
from ..engine.signals import Signals
from ..errors import INCOMPLETE, USAGE, ProviderError, RemoteGpuError, UsageError
from ..job.source import choose_link
from ..options import NOT_FOR_BISECTING, RERUNS_FOR_BISECTING, SETTINGS, takes_value
from ..project.metadata import nearest_project
from ..providers.base import Provider, retrying
from ..registry import all_settings
from ..results.model import FAILING, Entry, Report, did_not_run, is_whole_file
from ..results.reading import read_results
from ..settings import as_config
from ..state.warm_pool import kept_machines
from ..text import dollars, format_duration, make_safe, one_line
from .checkout import Checkout, CheckoutFailed

# From the end of one step until the next has taken the machine.
_KEEP_S = 180.0
# A step with less has no chance.
_LEAST_DOLLARS, _LEAST_SECONDS = 0.001, 5.0
# `-c` puts the current folder on the path, and nothing of the project may be imported here.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from pytest_remotegpu.cli import main; sys.exit(main())"
)
# An error in pytest's arguments, between its usage line and paths of the temporary folder.
_USAGE_ERROR = re.compile(r"(?s)^usage: .*?: error: (.*?)(\n +(inifile|rootdir): [^\n]*)+")


class CannotGoOn(RemoteGpuError):
    """No further commit can be tested, for a reason that is not the commit's."""


@dataclass(frozen=True)
class Step:
    # By node id. What did not run is left out.
    tests: dict[str, Entry] = field(default_factory=dict)
    # Why tests that have no result may exist all the same, such as a failed install.
    trouble: str = ""
    # The output that explains it, and whether pytest refused its arguments or its config.
    details: str = ""
    was_refused: bool = False
    # Where the tests ran. Empty if none did.
    host: str = ""

    @property
    def failures(self) -> list[str]:
        return [nodeid for nodeid, entry in self.tests.items() if entry["outcome"] in FAILING]


class Spent(NamedTuple):
    """What is gone of the budget and the timeout before the first step."""

    dollars: float = 0.0
    seconds: float = 0.0


class Purse:
    """Adds up the steps' costs, and the time for which machines wait between them."""

    def __init__(self, budget: float) -> None:
        self._budget, self._spent = budget, 0.0
        # By instance: the price per second of each kept machine, and since when it has waited.
        self._waiting: dict[str, tuple[float, float]] = {}
        self.instances: set[str] = set()

    def add(self, report: Report, ended_at: float) -> None:
        self._spent += report["cost_usd"]
        for machine in report["machines"]:
            if not (instance := machine.get("instance")):
                continue
            self.instances.add(instance)
            taken_at = ended_at - report["duration_s"] + machine["started_s"]
            price, since = self._waiting.pop(instance, (0.0, taken_at))
            self._spent += price * max(0.0, taken_at - since)
            if EndReason.from_report(machine["fate"]) is EndReason.KEPT:
                # Its last phase runs on until the report is written, and is not in its cost.
                used = sum(list(machine["phases"].values())[:-1])
                self._waiting[instance] = machine["price_per_hour"] / 3600, taken_at + used

    def spent(self, now: float) -> float:
        longest = _KEEP_S + DESTROY_MARGIN_S
        waits = (price * min(now - since, longest) for price, since in self._waiting.values())
        return self._spent + sum(waits)

    @property
    def left(self) -> float:
        """The next step may not take a kept machine, which then bills until its time is up."""
        return self._budget - self.spent(float("inf"))


class Steps:
    """It handles signals from its creation. The caller must `close` it."""

    def __init__(
        self, checkout: Checkout, provider: Provider, args: list[str], spent: Spent
    ) -> None:
        self._checkout, self._provider = checkout, provider
        self._settings = settings = provider.settings
        if settings.repo or settings.ref:
            raise UsageError("Bisecting tests this checkout's commits. Leave out `repo` and `ref`.")
        self._here = checkout.moved(Path.cwd())
        self._args = [moved_argument(arg, str(checkout.source), checkout.path) for arg in args]
        root = Path(settings.root or checkout.source).expanduser().resolve()
        if not root.is_relative_to(checkout.source):
            raise UsageError(f"`root` is {root}, outside the repository that is to be bisected.")
        checkout.include(root, settings.include)
        lacks_ssh = provider.traits.needs_ssh_key and not shutil.which("ssh")
        self.keeps = provider.traits.keeps and choose_link(provider) != "logs" and not lacks_ssh
        self._root, self._table = checkout.moved(root), self._settings_for_steps(root)
        self._deadline = time.monotonic() + settings.timeout - spent.seconds
        self.purse = Purse(settings.budget - spent.dollars)
        self.count = 0
        # What happened to machines in the latest step, and why some may still be billing.
        self.notes: list[str] = []
        self._has_lost_track = False
        self._process: subprocess.Popen[bytes] | None = None
        self.signals = Signals()
        self.signals.on_signal = self._pass_on
        self.signals.install()

    def _settings_for_steps(self, root: Path) -> dict[str, Any]:
        """Today's settings hold for every commit, since an old one may have others, or none."""
        settings, known = self._settings, all_settings(self._settings.provider)
        table: dict[str, Any] = {"reruns": RERUNS_FOR_BISECTING}
        for name, value in settings.given().items():
            stays_in_variable = (
                known[name].secret and settings.origins[name] == known[name].variable
            )
            if name not in (*NOT_FOR_BISECTING, "config", "profile") and not stays_in_variable:
                is_path = known[name].path and value
                table[name] = os.path.abspath(os.path.expanduser(str(value))) if is_path else value
        if models := settings.type or settings.matrix:
            table["type"] = models
        if self._provider.traits.in_place:
            # Or an editable install would have the tests import the user's checkout.
            project = self._checkout.moved(nearest_project(Path.cwd(), root).folder)
            earlier = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            path = os.pathsep.join([str(project / "src"), str(project), *earlier])
            table["env"] = [f"PYTHONPATH={path}", *settings.env]
        kept = {"keep": _KEEP_S} if self.keeps else {}
        return {**table, **kept, "shards": 1, "root": str(self._checkout.moved(root))}

    def _pass_on(self, name: str) -> None:
        if self._process:
            self._process.send_signal(signal.SIGTERM)

    def _check_limits(self) -> None:
        settings = self._settings
        if self.signals.received:
            raise CannotGoOn(f"it was interrupted by {self.signals.received}")
        if self._deadline - time.monotonic() < _LEAST_SECONDS:
            raise CannotGoOn(f"the timeout of {format_duration(settings.timeout)} is used up")
        if self.purse.left < _LEAST_DOLLARS:
            raise CannotGoOn(f"the budget of {dollars(settings.budget)} is used up")

    def test(self, commit: str) -> Step:
        self._check_limits()
        self.notes = []
        try:
            self._checkout.switch_to(commit)
        except CheckoutFailed as error:
            return Step(trouble=str(error))
        args = without_missing_files(self._args, self._here) if self._here.is_dir() else None
        if args is None:
            return Step()
        self.count += 1
        report, output = self._run(args)
        ran = [each for each in report["tests"] if not did_not_run(each)]
        # Of two results under one name, a failure counts.
        ran.sort(key=lambda each: each["outcome"] in FAILING)
        tests = {each["nodeid"]: each for each in ran}
        trouble = self._trouble(report, output, tests)
        machines = {each["id"]: each for each in report["machines"]}
        last = next((machines[name] for each in ran[::-1] if (name := each.get("machine"))), None)
        if last and last.get("gpu") and self._provider.traits.billed:
            # A replacement must be able to show a failure that only this model has.
            self._table["type"] = [last["gpu"]]
        details = "\n".join(report["problems"][1:]) or output
        host = (last and last.get("host")) or ""
        return Step(tests, trouble, details, report["exit_code"] == USAGE, host)

    def _trouble(self, report: Report, output: str, tests: dict[str, Entry]) -> str:
        """What is wrong with the commit itself. Raises if something else has cut the run short."""
        problems = [_USAGE_ERROR.sub(r"\1.", each) for each in report["problems"] if each.strip()]
        cause = one_line(problems[0] if problems else output.strip().rpartition("\n")[2])
        # A count of what did not run says nothing here.
        cause = cause.partition(" did not run: ")[2] or cause
        if report["exit_code"] == USAGE:
            self._provider.check_access()  # A key that is refused gives the same exit code.
            return cause
        if report.get("failed_step"):
            return cause
        if any(is_whole_file(each) and each["outcome"] in FAILING for each in tests.values()):
            return "it cannot be collected"
        if report["exit_code"] == INCOMPLETE or any(map(did_not_run, report["tests"])):
            self._check_limits()
            if "the budget of" in cause:  # The step's share, which the user has never heard of.
                cause = f"the budget of {dollars(self._settings.budget)} is used up"
            raise CannotGoOn(cause)
        return "pytest stopped before its last test" if report.get("stopped_early") else ""

    def _run(self, args: list[str]) -> tuple[Report, str]:
        """Returns the run's report and the end of its output."""
        folder = self._checkout.path.parents[1]
        config, saved, log = folder / "step.toml", folder / "step.json", folder / "step.log"
        limits = {
            "budget": int(self.purse.left * 1e6) / 1e6,
            "timeout": int(self._deadline - time.monotonic()),
            "report": str(saved),
        }
        config.write_text(as_config({**self._table, **limits}, {}), encoding="utf-8")
        saved.unlink(missing_ok=True)
        # An empty option undoes one in the commit's `addopts`, which would outrank the config.
        options = [
            f"{each.option}={config if name == 'config' else ''}"
            for name, each in SETTINGS.items()
            if takes_value(each.option) and not (each.repeatable or each.may_be_empty)
        ]
        python = [sys.executable, *["-I"] * sys.flags.isolated, "-c", _RUN]
        command = [*python, "run", *with_last_options(args, [*options, "--maxfail=0"])]
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                command,
                cwd=self._here,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr if self._settings.debug else file,
                stderr=subprocess.STDOUT,
            )
            if self.signals.received:
                self._pass_on(self.signals.received)
            code = self._process.wait()
        output = make_safe(log.read_text(encoding="utf-8", errors="replace")[-3000:])
        if saved.exists():
            report = read_results(saved)
            self._note_machines(report)
        elif code == USAGE:  # pytest could not read its config, so the run never began.
            report = Report(exit_code=code, problems=[], tests=[], machines=[])
        if self.signals.received:
            self._check_limits()
        if code != USAGE and (code < 0 or not saved.exists()):
            raise CannotGoOn(f"a step ended with exit code {code}: {one_line(output[-300:])}")
        if self._has_lost_track:
            raise CannotGoOn("a machine is not confirmed destroyed, so the cost is not known")
        return report, output

    def _environment(self) -> dict[str, str]:
        known = all_settings(self._settings.provider)
        hidden = {s.variable for name, s in known.items() if name in self._table or not s.secret}
        # A step has no job summary or annotations of its own.
        hidden.add("GITHUB_ACTIONS")
        return {name: value for name, value in os.environ.items() if name not in hidden}

    def _note_machines(self, report: Report) -> None:
        earlier = {None, *self.purse.instances}
        self.purse.add(report, time.monotonic())
        for machine in report["machines"]:
            if machine.get("instance") not in earlier and machine["price_per_hour"]:
                gpu, price = machine.get("gpu"), dollars(machine["price_per_hour"])
                self.notes.append(f"Rented a machine ({gpu}, {price}/h)")
            reason = EndReason.from_report(machine["fate"])
            if reason is EndReason.LOST:
                self.notes.append(f"The machine was {one_line(machine['fate'])}")
            self._has_lost_track |= not machine["gone"] and reason is not EndReason.KEPT

    def close(self) -> str:
        """Destroy what the steps have left. Returns a warning if something may still be billing."""
        provider = self._provider
        try:
            if not (self.count and (provider.traits.outlives_controller or self.keeps)):
                return ""
            kept = [m for m in kept_machines(provider.account) if m.root == str(self._root)]
            ours = {*self.purse.instances, *(each.instance.id for each in kept)}
            try:
                found = retrying(self._settings.poll)(find_machines, provider)
            except ProviderError:
                survivors = destroy_confirmed(provider, [each.instance for each in kept])
            else:
                doomed = [each for each in found if each.instance.id in ours or each.abandoned]
                survivors = end_machines(provider, doomed)
            left = [each.id for each in survivors]
            for each in kept:
                if each.instance.id not in left and each.claim():
                    each.forget()
            return ", ".join(left) and (
                f"NOT CONFIRMED DESTROYED, and maybe still billing: {', '.join(left)}. "
                f"Run: {reap_kept_command(provider, self._root)}"
            )
        finally:
            self.signals.restore()
