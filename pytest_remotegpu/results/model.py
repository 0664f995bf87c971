"""The run report as typed dictionaries, and questions about its tests. See docs/reports.md.

These classes are the format's only definition: `reading` checks files against them. A JUnit file is
read into the same form. A key that a base class does not require may be absent or null.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypedDict

from ..core.model import Variant
from ..values import gpu_key

OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
# Of the run report's format. The second differs only in that a test may have a result under each
# of several profiles, which a reader of the first would take for one.
VERSION, VERSION_WITH_PROFILES = 1, 2
FAILING = ("failed", "error")
NOT_RUN = "not run"


class Attempt(TypedDict, total=False):
    """A failure of a test that then passed on a rerun."""

    machine: str | None
    gpu: str | None
    message: str


class _Rechecked(TypedDict):
    same_host: bool
    passed: bool


class Recheck(_Rechecked, total=False):
    """A further run of a new failure, which leaves its outcome as it is."""

    machine: str
    gpu: str | None


class _Named(TypedDict):
    nodeid: str


class InMatrix(TypedDict, total=False):
    """The GPU model and the profile, as the user named them."""

    model: str | None
    profile: str | None


class Labelled(_Named, InMatrix):
    pass


class _Result(Labelled):
    outcome: str


class Entry(_Result, total=False):
    """The result of a test, or of a file that failed or was skipped as a whole."""

    whole_file: bool
    machine: str | None
    gpu: str | None
    # Only on an error that did not come from pytest, such as a test that did not run.
    cause: str
    message: str
    details: str
    # The file and the line.
    location: list[Any]
    failure_kinds: list[str]
    # With a failure in the call: the names of the subtests that failed, and "" for the test itself.
    failed_subtests: list[str]
    # Whether the baseline excuses its failure.
    known: bool
    duration_s: float
    call_s: float
    cpu_s: float
    # Whether it was the first test of its process.
    cold: bool
    peak_memory_mb: float
    numbers: dict[str, Any]
    flaky: list[Attempt]
    rechecks: list[Recheck]
    ran_alone: bool
    # From JUnit only: its suite, and whether another suite has a case of the same name.
    suite: str
    shares_name: bool


class _Identified(TypedDict):
    id: str


class MachineEntry(_Identified, InMatrix, total=False):
    provider: str
    instance: str | None
    host: str | None
    shard: int
    gpu: str | None
    started_s: float
    workers: int
    test_s: float
    price_per_hour: float
    cost_usd: float
    # Why it ended, in the words of `EndReason`.
    fate: str
    gone: bool
    phases: dict[str, float]


class SavedProfile(TypedDict, total=False):
    # Only those that it lays over the job's.
    settings: dict[str, Any]
    image: str | None
    install: str | None


class SavedJob(TypedDict, total=False):
    args: list[str]
    settings: dict[str, Any]
    folder: str
    root: str
    rootdir: str
    commit: str | None
    changes: str | None
    repo: str | None
    link: str
    image: str | None
    install: str | None
    profiles: dict[str, SavedProfile]
    seal: str | None


class Change(Labelled, total=False):
    """A test whose outcome differs from the baseline's. None stands for no result."""

    before: str | None
    after: str | None
    new_kinds: list[str]
    # A key of `diagnosis.WORDS`.
    diagnosis: str


class Measure(Labelled):
    """A test that takes more seconds, or more megabytes, than in the baseline."""

    before: float
    after: float
    ratio: float


class Regressions(TypedDict, total=False):
    baseline: str
    notes: list[str]
    new_failures: list[Change]
    unexcused: list[Change]
    fixed: list[Change]
    still_failing: list[Change]
    newly_skipped: list[Change]
    gone: list[Change]
    slower: list[Measure]
    hungrier: list[Measure]


class Commit(TypedDict):
    id: str
    author: str
    subject: str


class _Searched(TypedDict):
    tests: list[Labelled]
    # How many commits may have broken them, and those commits; of very many, the first and last.
    suspects: int
    commits: list[Commit]
    # Why there is no verdict. If it is empty, the one commit is the first in which they fail.
    problem: str


class Finding(_Searched, total=False):
    """What a bisection says of some tests. The rest is about the first of them."""

    # Its outcome in the commit's parent, or `absent`.
    before: str
    message: str
    details: str


class Bisection(TypedDict):
    good: str
    bad: str
    findings: list[Finding]
    steps: int
    machines: int
    cost_usd: float
    priced: bool
    duration_s: float
    interrupted: bool
    # Machines that may still be billing.
    problems: list[str]


class _Tests(TypedDict):
    tests: list[Entry]


class Report(_Tests, total=False):
    """That of a JUnit file has only `tests`."""

    version: int
    exit_code: int
    cost_usd: float
    priced: bool
    duration_s: float
    job: SavedJob
    problems: list[str]
    stopped_early: bool
    failed_otherwise: bool
    # Where the project itself failed, as it would on any host: a step of the set-up, or `pytest`.
    failed_step: str
    machines: list[MachineEntry]
    regressions: Regressions
    # Added by the action.
    bisection: Bisection


def did_not_run(entry: Entry) -> bool:
    return str(entry.get("cause") or "").startswith(NOT_RUN)


def is_whole_file(entry: Entry) -> bool:
    """Whether the entry is for a file or class as a whole, whose tests may have no entries."""
    return bool(entry.get("whole_file", "::" not in entry["nodeid"]))


def is_own_result(entry: Entry) -> bool:
    """Whether a test ran and gave this result itself."""
    return not (entry.get("cause") or is_whole_file(entry))


def outcome_word(entry: Entry) -> str:
    """The outcome to show, which tells a test that did not run from other errors."""
    return NOT_RUN if did_not_run(entry) else entry["outcome"]


def variant_of(entry: InMatrix) -> Variant:
    return Variant(entry.get("model") or "", entry.get("profile") or "")


def label(entry: Labelled) -> str:
    """The node id, and in a matrix the profile and the GPU model."""
    return variant_of(entry).name(entry["nodeid"])


def profiles_of(report: Report) -> dict[str, SavedProfile]:
    return (report.get("job") or {}).get("profiles") or {}


def version_of(report: Report) -> int:
    return VERSION_WITH_PROFILES if profiles_of(report) else VERSION


def variants_of(report: Report) -> list[Variant]:
    """The entries of the matrix that the run was asked for, in order."""
    settings = (report.get("job") or {}).get("settings") or {}
    own = {name: each.get("settings") or {} for name, each in profiles_of(report).items()}
    variants = (
        Variant(model, name)
        for name, laid_over in (own or {"": {}}).items()
        for model in {**settings, **laid_over}.get("matrix") or [""]
    )
    return list(filter(None, variants))


@lru_cache(maxsize=256)
def model_key(name: str | None) -> str:
    """A key that is equal for all spellings of one GPU model, and empty for none."""
    return gpu_key(name or "")


def dotted(nodeid: str) -> str:
    """A node id as JUnit spells it, with the class name and the name joined."""
    path, separator, rest = nodeid.partition("::")
    names, bracket, parameters = rest.partition("[")
    module = path.replace("/", ".").removesuffix(".py")
    return f"{module}.{names.replace('::', '.')}{bracket}{parameters}" if separator else module


def parents(name: str) -> list[str]:
    """The dotted names of the folders, file and classes that may hold this test."""
    parts = name.partition("[")[0].split(".", 64)
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def message_of(entry: Entry) -> str:
    return entry.get("message") or entry.get("cause") or entry["outcome"]
