"""The selftest's report, which is meant for strangers to read, and its form on the terminal."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..paths import write_whole
from ..providers.base import Provider
from ..text import MASK, Masker, count, dollars, format_duration, one_line
from .checks import ASSUMPTIONS, Check, Result
from .trial import Trial

VERSION = 1
_ADDRESS = re.compile(r"\b\d{1,3}(\.\d{1,3}){3}\b|\b[\w.+-]+@[\w-]+(\.[\w-]+)+")
_LONGEST_EVIDENCE = 600

Report = dict[str, Any]


def _scrubber(providers: Sequence[Provider]) -> Callable[[str], str]:
    """Hides keys, and what names the user: their account, hosts, folder, and any address."""
    settings = providers[0].settings
    mask = Masker(key for provider in providers for key in provider.masked)
    names = [settings.account or "", *settings.hosts, str(Path.home())]
    private = "|".join(re.escape(name) for name in names if len(name) > 2)

    def scrub(text: str) -> str:
        text = re.sub(rf"(?<!\w)({private})(?!\w)", MASK, mask(text)) if private else mask(text)
        return one_line(_ADDRESS.sub(MASK, text), _LONGEST_EVIDENCE)

    return scrub


def build(
    provider: Provider,
    checks: Sequence[Check],
    trials: Sequence[Trial],
    estimate: float,
    seconds: float,
    exit_code: int,
) -> Report:
    scrub = _scrubber([provider, *(trial.job.provider for trial in trials)])
    return {
        "version": VERSION,
        "pytest_remotegpu": importlib.metadata.version("pytest-remotegpu"),
        "controller": f"Python {platform.python_version()} on {platform.system()}",
        "provider": provider.name,
        "exit_code": exit_code,
        "duration_s": round(seconds, 1),
        "cost_usd": round(estimate, 6),
        "checks": [
            {
                "name": check.name,
                "assumption": ASSUMPTIONS[check.kind],
                "result": check.result.value,
                "evidence": scrub(check.evidence),
            }
            for check in checks
        ],
        "machines": [
            {
                "link": trial.link,
                "instance": machine.id and scrub(machine.id),
                "gpu": scrub(machine.gpu),
                "price_per_hour": machine.offer.price_per_hour,
                "ended": scrub(str(machine.end or "")),
                "gone": not machine.is_present,
            }
            for trial in trials
            for machine in trial.machines
        ],
    }


def refuse_unwritable(path: Path) -> None:
    folder = next(each for each in path.absolute().parents if each.exists())
    if (
        path.is_dir()
        or not folder.is_dir()
        or not os.access(path if path.exists() else folder, os.W_OK)
    ):
        raise UsageError(f"The report cannot be written to {path}. Name a file with --report.")


def save(report: Report, path: Path) -> None:
    write_whole(path, json.dumps(report, indent=2).encode() + b"\n")


def as_text(report: Report) -> str:
    checks, lines = report["checks"], []
    widths = [max(len(check[column]) for check in checks) for column in ("result", "name")]
    for check in checks:
        has_failed = check["result"] == Result.FAIL.value
        result = check["result"].upper() if has_failed else check["result"]
        lines.append(f"{result:<{widths[0]}}  {check['name']:<{widths[1]}}  {check['evidence']}")
        if has_failed:
            lines.append(f"{'':<{sum(widths) + 4}}We assume: {check['assumption']}.")
    totals = Counter(check["result"] for check in checks)
    parts = [f"{totals[each.value]} {each.value}" for each in Result if totals[each.value]]
    used = [machine for machine in report["machines"] if machine["instance"]]
    facts = [
        f"{count(len(used), 'machine')} on {report['provider']}",
        format_duration(report["duration_s"]),
    ]
    if report["cost_usd"]:
        facts.append(f"about {dollars(report['cost_usd'])}")
    if used:
        facts.append("none left" if all(each["gone"] for each in used) else "SOME NOT DESTROYED")
    return "\n".join(["", *lines, "", f"{', '.join(parts)}; {', '.join(facts)}"])
