"""The selftest as a whole: its settings, a trial for each link within one budget, and the bill."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ..core.fleet.budget import likely_cost, worst_cost_of
from ..core.fleet.machine import Machine
from ..core.model import MachineSpec, Offer
from ..core.verdict import INTERRUPTED, OK, TESTS_FAILED
from ..engine.preflight import preflight
from ..engine.reap import reap_command
from ..engine.signals import Signals
from ..errors import INCOMPLETE, USAGE, RemoteGpuError, UsageError
from ..job.source import choose_link
from ..job.spec import Specs
from ..options import SETTINGS
from ..providers import ApiProvider, Provider, load_provider
from ..settings import Settings, load_settings
from ..text import Masker, count, dollars, format_duration, make_safe
from . import report
from .checks import ASSUMPTIONS, Check, Result, merged
from .evidence import Evidence
from .job import FullSizeSpecs, make_job, probes_for
from .trial import Trial, short_lease

DEFAULT_BUDGET = 0.10
# These say where and how to rent, so they count wherever they are set, as do a provider's own. All
# others describe the project's test runs, and count only as options of this command.
_FROM_ANYWHERE = (
    *("provider", "hosts", "account", "rate", "filter", "cuda", "max-price"),
    *("image", "image-login", "python", "label", "boot-timeout", "lease", "poll", "debug"),
)
_DEFAULTS = {
    "label": "remotegpu selftest",
    "timeout": 1800.0,
    "retries": 1,
    "shards": 1,
    "test-timeout": 180.0,
    "with": ("pytest",),
    "report": "remotegpu-selftest.json",
}
# Seconds that a trial needs after the boot: for the install, the probes and the wait for its end.
_WORK_S = 150.0
# Vast's charges lag by up to a minute, and are rounded to a tenth of a cent for each item.
_BILL_LAG_POLLS = 12
_BILL_TOLERANCE, _BILL_ROUNDING = 1.25, 0.002


def selftest_settings(options: argparse.Namespace) -> Settings:
    given = load_settings(options, os.environ, Path.cwd())
    origins = {
        name: origin
        for name, origin in given.origins.items()
        if origin.startswith("--") or name in _FROM_ANYWHERE or name not in SETTINGS
    }
    chosen = {name: given[SETTINGS[name]] for name in origins if name in SETTINGS}
    # A project's budget is for its test runs, so it can only lower ours.
    values = {**_DEFAULTS, "budget": min(given.budget, DEFAULT_BUDGET), **chosen}
    if given.check in ("", "auto"):
        values["check"] = given.check
    defaults = load_settings(argparse.Namespace(), {}, None).with_values(values)
    return dataclasses.replace(defaults, origins=origins, of_providers=given.of_providers)


def _likely_price(offer: Offer, provider: Provider) -> float:
    """The most that a trial should cost on this offer."""
    return worst_cost_of(offer, (offer.boot_s or provider.traits.typical_boot) + _WORK_S)


class Selftest:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._provider = provider = load_provider(settings)
        self._mask = Masker(provider.masked)
        self._signals = Signals()
        self._checks: list[Check] = []
        self._trials: list[Trial] = []
        self._budget = settings.budget
        self._stop_code = 0
        self._links = provider.traits.links if settings.link == "auto" else (settings.link,)

    def run(self) -> int:
        provider, began = self._provider, time.monotonic()
        path = Path(self._settings.report or "").expanduser()
        self._refuse_what_cannot_work(path)
        money = f", budget {dollars(self._budget)}" if provider.traits.billed else ""
        self._say(f"selftest of {provider.name} over {' and '.join(self._links)}{money}")
        self._signals.install()
        try:
            self._check_all()
        except KeyboardInterrupt:
            self._stop_code = INTERRUPTED
        finally:
            # Nothing is rented any more, and the report is written whatever signals follow.
            self._signals.on_signal = lambda name: None
        try:
            return self._conclude(path, time.monotonic() - began)
        finally:
            self._signals.restore()

    def _say(self, text: str) -> None:
        print(make_safe(f"remote-gpu: {self._mask(text)}"), file=sys.stderr, flush=True)

    def _refuse_what_cannot_work(self, path: Path) -> None:
        provider = self._provider
        provider.refuse_unsupported()
        choose_link(provider)
        if provider.traits.billed and not provider.traits.priced:
            raise UsageError(
                f"Provider {provider.name} tells no prices, so the selftest could not keep to its "
                "budget. Give your dollars per machine-hour with --rate."
            )
        report.refuse_unwritable(path)

    def _check_all(self) -> None:
        provider = self._provider
        if self._settings.debug:
            provider.debug = self._say
        try:
            self._budget = preflight(provider, lambda notice: self._say(notice.text))
        except RemoteGpuError as error:
            self._checks.append(Check.judged("access", False, str(error)))
            self._stop_code = USAGE if error.exit_code == USAGE else 0
            return
        started = provider.now()
        self._checks += [self._access(), self._clock()]
        for number, link in enumerate(self._links):
            if not self._try_link(link, links_after=len(self._links) - number - 1):
                break
        else:
            self._try_destroying()
        if self._signals.received:
            raise KeyboardInterrupt
        self._checks.append(self._bill(started))

    def _access(self) -> Check:
        if self._provider.traits.outlives_controller:
            return Check.judged("access", True, "the account's machines were listed")
        return Check("access", Result.NOT_APPLICABLE, "there is no account")

    def _clock(self) -> Check:
        if not isinstance(self._provider, ApiProvider):
            return Check("clock", Result.NOT_APPLICABLE, "we do not go by this provider's clock")
        offset = self._provider.api.http.clock_offset
        if offset is None:
            return Check.judged("clock", False, "no Date header, so each side uses its own clock")
        difference = format_duration(abs(offset)) if offset else "at most 2s"
        return Check.judged("clock", True, f"it differs from this computer's by {difference}")

    def _try_link(self, link: str, links_after: int) -> bool:
        """Returns whether another link is worth trying."""
        trial = self._try(link, links_after, FullSizeSpecs if link == "logs" else Specs)
        if trial and link == "logs":
            size = Evidence(trial).size()
            if size.result is Result.FAIL:
                # Nothing was rented. If a smaller request is refused too, size is not the reason.
                trial = self._try(link, links_after, Specs)
                if not (trial and any(machine.id for machine in trial.machines)):
                    size = dataclasses.replace(size, result=Result.NOT_CHECKED)
            self._checks.append(size)
        if trial:
            self._checks += Evidence(trial).checks()
        return not (self._stop_code or self._survivors())

    def _try_destroying(self) -> None:
        """If the only machine has ended itself, another is rented and destroyed at once."""
        ended_itself = any(trial.ended_itself for trial in self._trials)
        if ended_itself and all(check.name != "destroy" for check in self._checks):
            self._say("renting one more machine, only to destroy it")
            if trial := self._try(self._links[0], 0, Specs, has_probes=False):
                self._checks.append(Evidence(trial).destroy())

    def _try(
        self, link: str, links_after: int, specs: type[Specs], has_probes: bool = True
    ) -> Trial | None:
        """Runs a trial, or notes why it cannot be run."""
        if self._signals.received:
            raise KeyboardInterrupt
        with tempfile.TemporaryDirectory(prefix="remotegpu-selftest-") as folder:
            try:
                trial = self._prepare(link, Path(folder).resolve() / "selftest", has_probes)
                offers, money = self._choose_offers(trial, links_after)
                job_specs = specs(trial.job, trial.profile)
            except RemoteGpuError as error:
                name = f"link:{link}" if has_probes else "destroy"
                self._checks.append(Check(name, Result.NOT_CHECKED, str(error)))
                self._say(f"{name} is not checked: {error}")
                return None
            self._trials.append(trial)
            self._signals.on_signal = trial.interrupt
            trial.run(job_specs, offers, money, self._mask)
            self._signals.on_signal = None
        return trial

    def _prepare(self, link: str, folder: Path, has_probes: bool) -> Trial:
        is_thorough = all(trial.inspected is None for trial in self._trials)
        values: dict[str, object] = {"link": link, "root": str(folder)}
        if link == "logs":
            values["lease"] = short_lease(self._settings)
        if self._provider.traits.in_place:
            values["with"] = ()
        # A provider serves one run, after which it rents no more.
        provider = load_provider(self._settings.with_values(values))
        provider.debug = self._provider.debug
        names = probes_for(provider, is_thorough) if has_probes else []
        return Trial(make_job(provider, folder, names), names, self._say)

    def _choose_offers(self, trial: Trial, links_after: int) -> tuple[list[Offer], float]:
        """The cheapest first, and the dollars for this trial. Some are held back for later ones."""
        provider = trial.job.provider
        try:
            offers = trial.profile.offers(MachineSpec())
        except RemoteGpuError as error:
            self._checks.append(Check.judged("offers", False, str(error)))
            self._stop_code = USAGE if error.exit_code == USAGE else TESTS_FAILED
            raise
        offers.sort(key=lambda offer: _likely_price(offer, provider))
        found = count(len({offer.flavor for offer in offers}), "offer")
        # A trial without probes takes seconds, so it is enough that the engine admits its machine.
        needed = _likely_price(offers[0], provider) if trial.probes else 0.0
        cheapest = f"; a trial on the cheapest may cost {dollars(needed)}" if needed else ""
        self._checks.append(Check.judged("offers", True, found + cheapest))
        left = self._budget - sum(each.reserved for each in self._trials)
        if left < needed:
            enough = self._budget - left + needed * (1 + links_after)
            self._stop_code = 0 if self._trials else USAGE
            raise UsageError(
                f"the cheapest machine may cost {dollars(needed)}, and {dollars(max(left, 0))} is "
                f"left of the budget. Allow more with --budget={enough + 0.01:.2f}"
            )
        # Without estimates of their boots, the engine takes offers in the order given.
        in_order = [dataclasses.replace(offer, start_s=0.0, pull_s=0.0) for offer in offers]
        return in_order, max(needed, left - needed * links_after)

    def _machines(self) -> list[Machine]:
        return [machine for trial in self._trials for machine in trial.machines]

    def _survivors(self) -> list[str]:
        return [each for trial in self._trials if trial.settled for each in trial.settled.survivors]

    def _estimate(self) -> float:
        return sum(likely_cost(machine, self._provider.now()) for machine in self._machines())

    def _bill(self, since: float) -> Check:
        provider, ids = self._provider, {each.id for each in self._machines() if each.id}
        if not provider.traits.billed:
            return Check("bill", Result.NOT_APPLICABLE, "its machines are not rented")
        if not ids:
            return Check("bill", Result.NOT_CHECKED, "nothing was rented")
        if self._survivors():
            return Check("bill", Result.NOT_CHECKED, "a machine may still be billing")
        estimate = self._estimate()
        try:
            if provider.charges(since) is None:
                advice = f"Compare our estimate of ${estimate:.4f} with its console"
                return Check("bill", Result.NOT_APPLICABLE, f"we cannot read its bills. {advice}")
            charges = self._settled_charges(since, ids)
        except RemoteGpuError as error:
            return Check("bill", Result.NOT_CHECKED, f"the charges cannot be read: {error}")
        if not charges.keys() >= ids:
            return Check("bill", Result.NOT_CHECKED, "the provider shows no charge for them yet")
        billed = sum(charges[each] for each in ids)
        # The estimate has no traffic for a machine that never ran, which may have begun its pull.
        pulls = sum(m.offer.transfer_usd for m in self._machines() if m.id and not m.running_at)
        most = min(self._budget, estimate * _BILL_TOLERANCE + pulls + _BILL_ROUNDING * len(ids))
        evidence = f"billed ${billed:.4f}; our estimate was ${estimate:.4f}"
        return Check.judged("bill", billed <= most, evidence)

    def _settled_charges(self, since: float, ids: set[str]) -> dict[str, float]:
        lag = min(_BILL_LAG_POLLS * self._settings.poll, 120.0)
        for _ in range(2):
            self._say(f"nothing is rented any more; waiting {format_duration(lag)} for the bill")
            time.sleep(lag)
            charges = self._provider.charges(since) or {}
            if charges.keys() >= ids:
                break
        return charges

    def _conclude(self, path: Path, seconds: float) -> int:
        checks = merged([*self._checks, *self._unmade_checks()])
        survivors = self._survivors()
        code = self._exit_code(checks, survivors)
        made = report.build(self._provider, checks, self._trials, self._estimate(), seconds, code)
        # It is written first, since the terminal may be gone.
        try:
            report.save(made, path)
            last_line = f"The report is in {path}. It has no secrets, and can be attached to a bug."
        except OSError as error:
            last_line, code = f"The report could not be written: {error}", code or INCOMPLETE
        if survivors:
            left = f"NOT CONFIRMED DESTROYED, and maybe still billing: {', '.join(survivors)}"
            last_line += f"\n{left}. Run: {reap_command(self._provider)}"
        print(report.as_text(made), make_safe(last_line), sep="\n")
        return code

    def _unmade_checks(self) -> list[Check]:
        """So that a selftest that ends early does not seem to have made every check."""
        made = {check.kind for check in self._checks}
        only_on = {"size": "logs", "route": "ssh", "proxy": "http"}
        is_rented = self._provider.traits.billed
        names = [
            name
            for name in ASSUMPTIONS
            if name not in (*made, "link")
            and (name not in only_on or (is_rented and only_on[name] in self._links))
        ]
        names += (f"link:{link}" for link in self._links)
        return [Check(name, Result.NOT_CHECKED, "the selftest ended before it") for name in names]

    def _exit_code(self, checks: Sequence[Check], survivors: Sequence[str]) -> int:
        results = {check.result for check in checks}
        if survivors:
            return INCOMPLETE
        if self._stop_code or Result.FAIL in results:
            return self._stop_code or TESTS_FAILED
        return INCOMPLETE if Result.NOT_CHECKED in results else OK
