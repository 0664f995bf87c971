"""What comes before any machine: making the job, a dry run, and the report of a refusal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ...github.output import GitHubOutput
from ...job.dry_run import dry_run_lines
from ...job.job import Job
from ...job.request import Request
from ...job.spec import profile_specs
from ...job.variables import named_variables
from ...providers import load_provider
from ...settings import Settings
from ...text import Masker, make_safe
from .runreport import refusal_report, report_text, write_report


def make_job(request: Request, settings: Settings, plugins: Iterable[object], mask: Masker) -> Job:
    """`mask` learns the secrets first, since an error may quote one."""
    provider = load_provider(settings, plugins)
    secrets = named_variables(settings.secret, "secret", provider.secrets)
    mask.add([*secrets.values(), *provider.masked])
    return Job(request, provider, secrets)


def dry_run(job: Job, mask: Callable[[str], str]) -> None:
    def say(line: str) -> None:
        print(make_safe(mask(line)), flush=True)

    profile_specs(job)  # It refuses what a real run would.
    if job.settings.debug:
        job.provider.debug = say
    for line in dry_run_lines(job):
        say(line)


def report_refusal(exit_code: int, reason: str, path: str | None, rootdir: Path) -> None:
    """Or an earlier run's report would pass for this one's."""
    refusal = refusal_report(exit_code, make_safe(reason))
    with contextlib.suppress(OSError):
        if path:
            write_report(report_text(refusal), Path.cwd(), path)
    if os.environ.get("GITHUB_ACTIONS"):
        GitHubOutput(print).finish(refusal, rootdir)
