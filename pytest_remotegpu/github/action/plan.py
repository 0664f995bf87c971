"""What the first step settles for the others, and where a leg of a job keeps its files."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _home() -> Path:
    # Outside the workspace, which goes to the machines.
    return Path(os.environ["RUNNER_TEMP"], "remotegpu")


@dataclass
class Plan:
    # On the machines, and unique to this use of the action in this leg of this job.
    label: str
    # The same in every run of this leg: it names the comment and the baseline.
    identity: str
    title: str
    comments: bool = False
    # Why nothing runs, and whether that is no failure.
    refusal: str = ""
    skipped: bool = False
    directory: str = ""
    args: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    # The arguments of the command that destroys this leg's machines.
    sweep: list[str] = field(default_factory=list)
    poll: float = 0.0
    rootdir: str = ""
    key_variable: str = ""
    pytest_cache: str = ""
    # Where the user wants copies.
    junit_copy: str = ""
    report_copy: str = ""
    advances_baseline: bool = False
    accepts_regressions: bool = False
    # Set once pytest has returned.
    exit_code: int | None = None

    @property
    def folder(self) -> Path:
        return _home() / self.label

    @property
    def junit(self) -> Path:
        return self.folder / "results" / "junit.xml"

    @property
    def report(self) -> Path:
        return self.folder / "results" / "report.json"

    # GitHub restores a cache only to the path that it was saved from, so these two never vary.
    @property
    def history(self) -> Path:
        return _home() / "history"

    @property
    def baseline(self) -> Path:
        return _home() / "baseline.json"

    def read_report(self) -> dict[str, Any] | None:
        return json.loads(self.report.read_bytes()) if self.report.exists() else None

    def save(self) -> None:
        self.report.parent.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        draft = self.folder / "plan.draft"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(self.folder / "plan.json")


def load_plan() -> Plan:
    return Plan(**json.loads((_home() / os.environ["ACTION_LEG"] / "plan.json").read_bytes()))
