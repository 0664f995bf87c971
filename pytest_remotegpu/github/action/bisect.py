"""The step after a run with new failures: finds the commits behind them, within its budget."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from ...bisection import search
from ...bisection.checkout import Checkout
from ...bisection.history import History, ShallowHistory, read_history
from ...bisection.steps import Spent
from ...cli.launcher import local_arguments, split_settings
from ...cli.selection import only_failed
from ...core.model import Variant
from ...errors import RemoteGpuError, UsageError
from ...project.git import git
from ...providers import load_provider
from ...results.baseline import Baseline
from ...results.bisection import as_lines, sentence
from ...results.diagnosis import NOT_THE_CODE
from ...results.model import FAILING, Bisection, Entry, Finding, Report, label, variant_of
from ...settings import Settings, load_settings
from ...text import Masker, make_safe
from ..commands import add_summary, command
from ..event import variable
from ..summary import bisection_summary, survivors_of
from .checkouts import Remote, origin_of
from .inputs import take_secret
from .plan import Plan, load_plan
from .run import may_rent, set_environment

# How much history to fetch, until the baseline's commit is in it.
_DEPTHS = (100, 1000, 20_000)


def _new_failures(report: Report) -> list[Entry]:
    """Those that a commit may have caused: each test once, in whichever entry of a matrix."""
    changes = (report.get("regressions") or {}).get("new_failures") or ()
    # One that has only begun to fail in another way has no good end.
    new = {
        label(each)
        for each in changes
        if each.get("before") not in FAILING and each.get("diagnosis") not in NOT_THE_CODE
    }
    found: dict[str, Entry] = {}
    for entry in report["tests"]:
        if label(entry) in new and entry["outcome"] in FAILING:
            found.setdefault(entry["nodeid"], entry)
    return list(found.values())


def _history(checkout: Checkout, good: str | None, bad: str | None, token: str) -> History:
    if not (good and bad and re.fullmatch("[0-9a-f]{40,64}", good)):
        raise UsageError("there is no baseline that names its commit, as a run report does")
    if good == bad:
        raise UsageError(
            "the baseline has the same commit. The cause is a dependency, the host or chance"
        )
    repository = origin_of(checkout.source) or variable("REPOSITORY")
    remote, depths = Remote(repository, token, checkout.path), list(_DEPTHS)
    if git(checkout.path, "cat-file", "-e", good) is None:
        remote.fetch([good, bad], depths.pop(0))
    while True:
        try:
            return read_history(checkout.path, good, bad)
        except ShallowHistory:
            if not depths:
                raise
            remote.fetch([good, bad], depths.pop(0))


class _Night:
    def __init__(self, report: Report, settings: Settings, baseline: Report) -> None:
        self._report, self._settings, self._baseline = report, settings, baseline
        self._began = time.monotonic()
        self._open = _new_failures(report)
        self.result = Bisection(
            good=(baseline.get("job") or {}).get("commit") or "",
            bad=report["job"].get("commit") or "",
            findings=[],
            steps=0,
            machines=0,
            cost_usd=0.0,
            priced=report.get("priced", True),
            duration_s=0.0,
            interrupted=False,
            problems=[],
        )

    def _add(self, finding: Finding) -> None:
        """Its tests get their full names, and are no longer open."""
        nodeids = {each["nodeid"] for each in finding["tests"]}
        entries = [each for each in self._open if each["nodeid"] in nodeids]
        self._open = [each for each in self._open if each["nodeid"] not in nodeids]
        finding["tests"] = [
            {"nodeid": each["nodeid"], "model": each.get("model"), "profile": each.get("profile")}
            for each in entries
        ]
        self.result["findings"] += [finding] if entries else []

    def give_up(self, problem: str) -> None:
        self._add(Finding(tests=[*self._open], suspects=0, commits=[], problem=problem))

    def bisect(self, scratch: Path, token: str) -> None:
        top = git(Path.cwd(), "rev-parse", "--show-toplevel")
        if not top:
            raise UsageError("the workspace is no git checkout. Install git before the checkout")
        checkout = Checkout(Path(top).resolve(), scratch)
        history = _history(checkout, self.result["good"], self.result["bad"], token)
        # A baseline that stays would otherwise have the same commits found every night.
        earlier = self._baseline.get("bisection")
        for finding in earlier["findings"] if earlier else ():
            if not finding["problem"] and finding["commits"][0]["id"] in history.parents:
                self._add(finding)
        groups: defaultdict[Variant, list[Entry]] = defaultdict(list)
        for entry in self._open:
            groups[variant_of(entry)].append(entry)
        for variant, entries in groups.items():
            if self.result["interrupted"] or self.result["problems"]:
                raise RemoteGpuError("the search for an earlier commit was cut short")
            self._search(checkout, history, variant, entries)

    def _search(
        self, checkout: Checkout, history: History, variant: Variant, entries: list[Entry]
    ) -> None:
        report, result, settings = self._report, self.result, self._settings
        own = settings.under(variant.profile) if variant.profile else settings
        provider = load_provider(own.with_values({"type": self._models(variant, entries, own)}))
        spent = Spent(
            report["cost_usd"] + result["cost_usd"],
            report["duration_s"] + time.monotonic() - self._began,
        )
        # pytest refuses a node id that the good end lacks, so a new test's whole file runs.
        known = {each["nodeid"] for each in self._baseline["tests"]}
        targets: list[Entry] = [
            each
            if each["nodeid"] in known
            else {**each, "nodeid": each["nodeid"].partition("::")[0]}
            for each in entries
        ]
        job = report["job"]
        args = only_failed(report, job["args"], targets, Path(job["root"]), Path.cwd(), _say)
        only = [each["nodeid"] for each in entries]
        found = search.bisect(checkout, history, provider, args, _say, only, spent)
        for finding in found["findings"]:
            self._add(finding)
        result["steps"] += found["steps"]
        result["machines"] += found["machines"]
        result["cost_usd"] += found["cost_usd"]
        result["duration_s"] += found["duration_s"]
        result["problems"] += found["problems"]
        result["interrupted"] = found["interrupted"]

    def _models(self, variant: Variant, entries: list[Entry], own: Settings) -> tuple[str, ...]:
        """The GPU on which the tests have failed, where one is chosen by its model."""
        if variant.model:
            return (variant.model,)
        gpu = entries[0].get("gpu")
        return (gpu,) if gpu and load_provider(own).traits.billed else own.type


def _say(line: str) -> None:
    print(make_safe(line), flush=True)


def _find(plan: Plan, report: Report, token: str) -> Bisection:
    mask = Masker([set_environment(plan)])
    os.chdir(plan.directory)
    local = local_arguments(plan.args)
    settings = load_settings(split_settings(local.args)[0], os.environ, local.config.rootpath)
    night = _Night(report, settings, Baseline(Path(settings.baseline or "")).report)
    try:
        with tempfile.TemporaryDirectory(dir=plan.folder) as scratch:
            night.bisect(Path(scratch), token)
    except RemoteGpuError as error:
        night.give_up(mask(str(error)))
    return night.result


def bisect() -> int:
    """Whatever it finds, the job's verdict is the run's."""
    plan, token = load_plan(), take_secret("github-token")
    report = plan.read_report()
    # Exit code 2 is also that of a file that cannot be collected, which has no `problems`.
    is_complete = report and plan.exit_code in (1, 2) and not report["problems"]
    if not (report and is_complete and _new_failures(report)) or survivors_of(report):
        return 0
    plan.is_bisecting = True
    with may_rent(plan) as may:
        if not may:
            return 0
        report["bisection"] = result = _find(plan, report, token)
        plan.report.write_text(json.dumps(report) + "\n")
        plan.is_bisecting = bool(result["problems"])
        plan.save()
    _say("\n".join(["", *as_lines(result)]))
    add_summary(bisection_summary(result))
    for finding in result["findings"]:
        if not finding["problem"]:
            print(command("notice", sentence(finding), title="First bad commit"))
    return 0
