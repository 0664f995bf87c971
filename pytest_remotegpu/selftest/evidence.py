"""Judges a trial: for each assumption, what the engine, the probes and the inspection have seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..core.fleet.inventory import LISTING_LAG_S
from ..core.fleet.machine import EndReason, Machine, Phase
from ..core.outputs import TestDone
from ..errors import INCOMPLETE
from ..text import format_duration
from . import probes
from .checks import Check, Result
from .job import UPLOAD_BYTES
from .trial import Trial

# A machine's steps up to its first test, each with how to tell that it has got past it.
_STEPS: dict[str, Callable[[Machine], object]] = {
    "create": lambda machine: machine.id,
    "image": lambda machine: machine.running_at,
    "link": lambda machine: machine.gpus is not None,
    "driver": lambda machine: machine.phases.keys() & {Phase.INSTALLING, Phase.COLLECTING},
    "install": lambda machine: machine.phases.keys() & {Phase.CHECKING, Phase.COLLECTING},
    "gpu": lambda machine: Phase.COLLECTING in machine.phases,
}
# These are checked on each link. Of the others, one result counts for the whole selftest.
_PER_LINK = ("create", "link", "watchdog")
# A GPU's usable memory is a little less than it is sold as.
_LEAST_MEMORY_SHARE = 0.85


def _steps_passed(machine: Machine) -> int:
    return next((n for n, passed in enumerate(_STEPS.values()) if not passed(machine)), len(_STEPS))


def _seconds_in(machine: Machine, phase: Phase) -> float:
    began = machine.phases.get(phase)
    later = [at for at in machine.phases.values() if began is not None and at > began]
    return min(later) - began if later and began is not None else 0.0


def _properties(done: TestDone | None) -> dict[str, str]:
    reports = done.result.reports if done else ()
    return {name: str(value) for report in reports for name, value in report.properties}


def _failure(done: TestDone) -> str:
    for report in done.result.reports:
        if report.outcome == "failed":
            text = report.crash[2] if report.crash else report.message or report.traceback
            return (text or "it failed").removeprefix("Failed: ")
    return ""


class Evidence:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._provider = trial, trial.job.provider
        # The one that got furthest; of several, the last.
        self._machine = max(reversed(trial.machines), key=_steps_passed, default=None)
        self._passed = _steps_passed(self._machine) if self._machine else 0
        self._cause = self._find_cause()
        stop, end = trial.ended.stop, self._machine and self._machine.end_reason
        # Then the step at which it stopped has not failed.
        self._was_cut_short = bool(
            (stop and stop.exit_code != INCOMPLETE) or end is EndReason.OUT_OF_BUDGET or not end
        )

    def _find_cause(self) -> str:
        ended, machine = self._trial.ended, self._machine
        if machine and machine.end and machine.end.detail:
            return machine.end.detail
        causes = [ended.stop.cause] if ended.stop else [each.cause for each in ended.not_run]
        details = ended.details.strip().splitlines()
        last_output = f" ({' '.join(details[-4:-1])})" if len(details) > 1 else ""
        return next(filter(None, causes), "the run ended early") + last_output

    def checks(self) -> Iterator[Check]:
        for check in self._all():
            name = f"{check.name}:{self._trial.link}" if check.name in _PER_LINK else check.name
            if (
                self._trial.is_thorough
                or name != check.name
                or check.result is not Result.NOT_APPLICABLE
            ):
                yield Check(name, check.result, check.evidence)

    def _all(self) -> Iterator[Check]:
        yield self._create()
        yield self._listing()
        yield self._image()
        yield self._link()
        yield self._install()
        yield self._gpu()
        yield from map(self._probe, ("contents", "kernel", "watchdog"))
        yield self._crash()
        yield self._account_key()
        yield from self._inspection()
        destroy = self.destroy()
        if destroy.result is Result.FAIL or not self._trial.ended_itself:
            yield destroy

    def _unless_past(self, name: str, *steps: str) -> Check | None:
        """The result of a check, if the machine has not got past the last of its steps."""
        order = list(_STEPS)
        if self._passed > order.index(steps[-1]):
            return None
        has_failed = order[self._passed] in steps and not self._was_cut_short
        return Check.judged(name, False, self._cause) if has_failed else self._not_checked(name)

    def _not_checked(self, name: str) -> Check:
        return Check(name, Result.NOT_CHECKED, f"the machine did not get that far: {self._cause}")

    @property
    def _the_machine(self) -> Machine:
        assert self._machine
        return self._machine

    def _create(self) -> Check:
        if not self._provider.traits.outlives_controller:
            return Check("create", Result.NOT_APPLICABLE, "its machines exist anyway")
        if early := self._unless_past("create", "create"):
            return early
        machine = self._the_machine
        price = machine.offer.price_per_hour
        facts = [f"machine {machine.id}", machine.gpu, price and f"${price:.3f}/h"]
        return Check.judged("create", True, ", ".join(str(fact) for fact in facts if fact))

    def size(self) -> Check:
        """For a trial whose request was of the largest size."""
        machine = self._machine
        launch = machine and self._trial.witness.launches.get(machine.label)
        if not (machine and launch):
            return self._not_checked("size")
        variables = sum(map(len, launch.variables.values()))
        sizes = f"{variables} characters of variables and {len(launch.loader or '')} of loader"
        if machine.end_reason is EndReason.NOT_RENTED and not self._was_cut_short:
            return Check.judged("size", False, f"{sizes}: {self._cause}")
        if machine.heard_at is None:
            return Check("size", Result.NOT_CHECKED, f"{sizes} were sent, and no agent answered")
        evidence = f"{sizes} passed their checksum"
        if longest := _properties(self._trial.results.get("variables")).get("longest"):
            evidence += f"; the longest single variable had {longest}"
        return Check.judged("size", True, evidence)

    def _listing(self) -> Check:
        if not self._provider.traits.outlives_controller:
            return Check("listing", Result.NOT_APPLICABLE, "its machines exist anyway")
        if not self._passed or self._was_cut_short:
            return self._not_checked("listing")
        witness, label = self._trial.witness, self._the_machine.label
        lag = witness.listing_lags.get(label)
        if lag is None:
            return Check.judged("listing", False, "no listing had the machine under its label")
        statuses = ", then ".join(status.value for status in witness.statuses[label])
        return Check.judged("listing", lag <= LISTING_LAG_S, f"after {lag:.1f}s, as {statuses}")

    def _image(self) -> Check:
        image, early = self._provider.image, self._unless_past("image", "image")
        if not image and not early:
            return Check("image", Result.NOT_APPLICABLE, "its machines start no image")
        if early:
            return Check("image", early.result, ": ".join(filter(None, [image, early.evidence])))
        machine = self._the_machine
        took = format_duration((machine.running_at or 0) - machine.created_at)
        return Check.judged("image", True, f"{image} ran after {took}")

    def _link(self) -> Check:
        if early := self._unless_past("link", "link"):
            return early
        trial, machine = self._trial, self._the_machine
        login = machine.phases.get(Phase.STARTING, 0) - (machine.running_at or 0)
        evidence = f"the agent answered {format_duration(login)} after the machine's start"
        if Phase.UPLOADING in machine.phases:
            upload = _seconds_in(machine, Phase.UPLOADING)
            evidence += f"; {UPLOAD_BYTES >> 20} MB went up in {upload:.1f}s"
        if self._passed < len(_STEPS):
            return Check.judged("link", True, evidence)
        missing = [name for name in trial.probes if name not in trial.results]
        # A machine that is lost in the crash says nothing of the link.
        if missing and not self._was_cut_short and "crash" not in [*trial.results, missing[0]]:
            return Check.judged("link", False, f"{evidence}, and then: {self._cause}")
        if "burst" in trial.results:
            parts = len(_properties(trial.results["burst"]))
            evidence += f"; {parts} of {probes.BURST_PARTS} random kB came back"
            return Check.judged("link", parts == probes.BURST_PARTS, evidence)
        return Check.judged("link", True, evidence)

    def _install(self) -> Check:
        if not (command := self._trial.profile.recipe.install):
            return Check("install", Result.NOT_APPLICABLE, "nothing is installed")
        if early := self._unless_past("install", "install"):
            return early
        took = format_duration(_seconds_in(self._the_machine, Phase.INSTALLING))
        return Check.judged("install", True, f"`{command}` took {took}")

    def _gpu(self) -> Check:
        if self._trial.profile.check == "":
            return Check("gpu", Result.NOT_APPLICABLE, "`check` is off")
        if early := self._unless_past("gpu", "driver", "gpu"):
            return early
        offer, gpus = self._the_machine.offer, self._the_machine.gpus
        if not gpus:
            return Check.judged("gpu", False, "it computes, but nvidia-smi lists no GPU")
        name, memory_mib, capability = gpus[0]
        evidence = f"{name}, {memory_mib} MiB, capability {capability:g}"
        has_memory = memory_mib / 1024 >= _LEAST_MEMORY_SHARE * offer.vram_gb
        # Old drivers and some offers do not tell the capability.
        differs = capability and offer.capability and capability != offer.capability
        if has_memory and not differs:
            return Check.judged("gpu", True, evidence)
        offered = f"{offer.gpu}, {offer.vram_gb:.0f} GB, capability {offer.capability:g}"
        return Check.judged("gpu", False, f"{evidence}, but the offer was {offered}")

    def _probe(self, name: str) -> Check:
        """For a probe that judges for itself."""
        if name not in self._trial.probes:
            return Check(name, Result.NOT_APPLICABLE, "its machines are not rented")
        if not (done := self._trial.results.get(name)):
            return self._not_checked(name)
        if failure := _failure(done):
            return Check.judged(name, False, failure)
        if skip := next((report.skip for report in done.result.reports if report.skip), None):
            return Check(name, Result.NOT_APPLICABLE, skip[2].removeprefix("Skipped: "))
        return Check.judged(name, True, _properties(done).get("evidence", ""))

    def _crash(self) -> Check:
        results = self._trial.results
        if "kernel" not in results or (self._was_cut_short and "after_crash" not in results):
            return self._not_checked("crash")
        crash, after = results.get("crash"), results.get("after_crash")
        if not (crash and after and after.origin == crash.origin == results["kernel"].origin):
            return Check.judged("crash", False, "the machine was lost with the test's process")
        reported = _failure(crash).partition("\n")[0] or "it passed"
        holds = "SIGSEGV" in reported and not _failure(after)
        return Check.judged("crash", holds, f"{reported.rstrip('.')}; the next test ran")

    def _account_key(self) -> Check:
        name = "account-key"
        if not self._provider.secrets:
            return Check(name, Result.NOT_APPLICABLE, "the provider has no key")
        digests = _properties(self._trial.results.get("variables")).get("digests", "").split()
        if not digests:
            return self._not_checked(name)
        if any(probes.digest(key) in digests for key in self._provider.secrets):
            advice = "Replace that key, and remove it from the variables saved on the account"
            return Check.judged(name, False, f"a variable on the machine holds it. {advice}")
        return Check.judged(name, True, f"compared the digests of {len(digests)} values")

    def _inspection(self) -> Iterator[Check]:
        """What it has found, and a placeholder for each check that it should have made."""
        trial, is_rented = self._trial, self._provider.traits.billed
        found = trial.inspected or []
        yield from found
        not_rented = "its machines are not rented"
        no_log = "`link:logs` covers it" if trial.link == "logs" else "no result comes by a log"
        # By name: why it does not apply, or nothing if it does.
        expected = {
            "log": "" if "log" in trial.probes else no_log,
            "self-destruct": "" if is_rented else not_rented,
        }
        if is_rented and trial.link != "logs":
            expected["proxy" if trial.link == "http" else "route"] = ""
        for name in expected.keys() - {check.kind for check in found}:
            if expected[name]:
                yield Check(name, Result.NOT_APPLICABLE, expected[name])
            elif trial.inspected is None:
                yield self._not_checked(name)
            else:
                why = "the inspection was cut short, by a signal, the budget or the listing"
                yield Check(name, Result.NOT_CHECKED, why)

    def destroy(self) -> Check:
        settled = self._trial.settled
        if settled and settled.survivors:
            left = ", ".join(settled.survivors)
            return Check.judged("destroy", False, f"{left} may be left: {settled.why_not_gone}")
        if not self._provider.traits.outlives_controller:
            return Check("destroy", Result.NOT_APPLICABLE, "its machines exist anyway")
        if not (self._machine and self._machine.id):
            return self._not_checked("destroy")
        if error := self._trial.repeated_destroy:
            return Check.judged("destroy", False, f"a repeat failed: {error}")
        evidence = f"machine {self._machine.id} left the listing, and a repeat was accepted"
        return Check.judged("destroy", True, evidence)
