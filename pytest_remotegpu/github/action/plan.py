"""What the action's steps tell each other, and where they keep their files."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from ...paths import write_whole
from ...results.model import Report


def _home() -> Path:
    # Outside the workspace, which goes to the machines.
    return Path(os.environ["RUNNER_TEMP"], "remotegpu")


@dataclass
class Plan:
    # The machines' label. It is unique to this use of the action in this job.
    label: str
    # The same in every run of this step and matrix entry. It names the comment and the baseline.
    identity: str
    title: str
    # Why nothing runs, and whether the step passes all the same.
    refusal: str = ""
    skipped: bool = False

    # Set by `check`.
    # The pull request that gets a comment, and the commit that gets a status.
    comment_on: int | None = None
    status_on: str = ""
    # Where pytest runs.
    directory: str = ""
    # For a checkout that is not trusted: its top folder, and that of the base branch's checkout.
    untrusted_tree: str = ""
    base: str = ""
    # Changes to the environment of the later steps. None removes a variable.
    variables: dict[str, str | None] = field(default_factory=dict)

    # Set by `prepare`.
    args: list[str] = field(default_factory=list)
    # The local pytest's arguments, if they must not come from the checkout's config.
    local_args: list[str] | None = None
    # The arguments of the command that destroys the machines with this label.
    sweep: list[str] = field(default_factory=list)
    poll: float = 0.0
    rootdir: str = ""
    key_variable: str = ""
    pytest_cache: str = ""
    # With the `cache` setting: the project's part of the store, and when the step began.
    store: str = ""
    prepared_at: float = 0.0
    # Where the user wants copies.
    junit_copy: str = ""
    report_copy: str = ""
    advances_baseline: bool = False
    accepts_regressions: bool = False

    # Set by `recover`: the baseline came from an artifact, and the cache lacks it.
    baseline_recovered: bool = False

    # The process id of the latest step that may rent.
    pid: int | None = None
    # Set by `run`, once pytest has returned.
    exit_code: int | None = None
    # Set by `bisect`, until it has seen its machines gone.
    is_bisecting: bool = False

    @property
    def folder(self) -> Path:
        return _home() / self.label

    @property
    def junit(self) -> Path:
        return self.folder / "results" / "junit.xml"

    @property
    def report(self) -> Path:
        return self.folder / "results" / "report.json"

    @property
    def settings_file(self) -> Path:
        """All the settings of a checkout that is not trusted."""
        return self.folder / "settings.toml"

    @property
    def baseline_artifact(self) -> str:
        return f"remote-gpu-baseline-{self.identity}"

    # GitHub restores a cache only to the path that it was saved from, so these two never vary.
    @property
    def history(self) -> Path:
        return _home() / "history"

    @property
    def baseline(self) -> Path:
        return _home() / "baseline.json"

    def apply_variables(self) -> None:
        for name, value in self.variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    def read_report(self) -> Report | None:
        return json.loads(self.report.read_bytes()) if self.report.exists() else None

    def save(self) -> None:
        self.report.parent.mkdir(parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        write_whole(self.folder / "plan.json", json.dumps(dataclasses.asdict(self)).encode())


def load_plan() -> Plan:
    return Plan(**json.loads((_home() / os.environ["ACTION_LABEL"] / "plan.json").read_bytes()))
