"""The job: all that a machine is told about the run. `job/spec.py` fills it in."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from .cache import CacheSpec
    from .files import Rule

# Under `remotegpu exec`: the id of the one test, and the name of the number that holds its code.
COMMAND, EXIT_CODE = "command", "exit code"


class Source(TypedDict):
    """Where the project comes from: a folder here, a git commit, or else an upload."""

    # The name of its top folder.
    name: str
    path: NotRequired[str]
    # The shell command that fetches the commit.
    clone: NotRequired[str]
    # Present with an upload: the files that a kept machine has and the project no longer does.
    deleted: NotRequired[list[str]]
    # The upload leaves out files that a kept machine has from earlier runs.
    partial: NotRequired[bool]


class SetupSpec(TypedDict):
    """How to get the machine ready. `agent/setup/` reads this."""

    # The folder to install from, relative to the root.
    project: str
    # The interpreter that the user named, and the versions that the project accepts.
    python: str | None
    pythons: list[str]
    # Shell commands. `uv_install` is a quicker `install`, tried first where there is uv.
    install: str | None
    uv_install: str | None
    build: str | None
    install_env: dict[str, str]
    # Runs first, in the agent's folder, and fetches tools such as Poetry into `tools/bin`.
    tools: str
    # The environment that a detected `install` creates, relative to the project; or "".
    environment: str
    # Shell code that activates it; "" to activate the interpreter's if that is conda's; or None.
    activate: str | None
    # The project's version for its build backend, in case git finds no tag on the machine.
    version_env: dict[str, str]
    # Whether the install must leave the image's torch in place.
    keep_torch: bool
    # Packages to add if the install leaves them out, each with its oldest usable major version.
    needs: dict[str, int]
    # Whether to install into an environment of our own, because the machine outlives the run.
    own_environment: bool
    # The GPU check: a shell command, "" for none, or None for our own probe of `frameworks`.
    check: str | None
    frameworks: list[str]
    # Whether to journal the output of steps that succeed too.
    setup_logs: bool
    # Whether to journal every line of a step as it comes, and not only the latest.
    setup_output: bool
    # Seconds without output, CPU time or writes after which a step has stalled; 0 for no limit.
    stall_timeout: float
    # Whether to find daemons that hide from `kill_descendants`, because the machine outlives us.
    adopt_orphans: bool
    # Whether a later run may use this machine.
    keep: bool
    # What to carry from run to run. Only on a live link.
    caches: CacheSpec | None
    # The names in `env` whose values must not be written to disk.
    secrets: list[str]
    # Test processes per group of GPUs, or 0 to choose by memory and cores.
    workers: int
    # The size of such a group, or 0 for one group of all the machine's GPUs.
    gpus_per_worker: int


class StandIns(TypedDict):
    """What belongs to the controller's own plugins. A config may name it, and it has no effect."""

    plugins: list[str]
    # Each with whether it takes a value.
    options: dict[str, bool]
    keys: list[str]


class SessionSpec(TypedDict):
    """How to run pytest. `agent/daemon/` and `agent/runner/` read this."""

    # The user's own, and those that make pytest find the same rootdir and config file here.
    args: list[str]
    location_args: list[str]
    # Relative to the root.
    cwd: str
    rootdir: str
    # As under `python -m pytest`.
    cwd_on_path: bool
    # pytest-xdist's option, as hooks see it: 0 in place of any `-n`, and None without one.
    numprocesses: int | None
    # For plugins that shuffle tests, so that all processes agree.
    seed: int
    # The same on all machines of a run: `PYTEST_XDIST_TESTRUNUID`.
    run_id: str
    # This machine's number among so many.
    shard: int
    shards: int
    isolate: str
    # pytest-xdist's `--dist`.
    dist: str
    # With `isolate=file` on a live link: whether to save on starting processes, and what to import
    # ahead of them.
    shortcuts: bool
    preload: list[str]
    # With `isolate=none` on a live link: what to import ahead of the processes that follow a crash.
    preload_after_crash: list[str]
    maxfail: int
    reruns: int
    test_timeout: float | None
    collect_only: bool
    despite_errors: bool
    has_baseline: bool
    # The ids in the controller's `cache/lastfailed`, and whether to run only those, or those first.
    lastfailed: list[str]
    lf: bool
    failed_first: bool
    # Whether the controller has pytest's cache, a JUnit file, coverage and a colour terminal.
    cache: bool
    junit: bool
    coverage: bool
    colour: bool
    # Whether to send what a process prints (`-s`, live logs), and the output of tests that pass.
    stream: bool
    passed_output: bool
    # Patterns of files to send back at the end, relative to `cwd`.
    artifacts: list[str]
    # Plugins' files, to send back as each process ends. Each is an option, for which every process
    # gets a path of its own, or else the path to which some option leads.
    output_files: list[str]
    # Options to override in the test processes, for the reporters that the controller runs.
    reporters: dict[str, object]
    stand_ins: StandIns | None
    # Whether to name the project's files that change, and which of them to send back.
    watch_files: bool
    sync_back: list[Rule]
    # Whether a debugger can read what the user types.
    debugger: bool
    # For `remotegpu exec`: what to run in place of pytest.
    command: list[str]


class JobSpec(SetupSpec, SessionSpec):
    source: Source
    # Variables for the install and the tests.
    env: dict[str, str]
    # Bytes.
    output_limit: int
    artifact_limit: int


class Shard(TypedDict):
    """On the logs link: a machine's part of the suite. `scheduling/shard.py` reads this."""

    number: int
    count: int
    # `path_hash` and shard of the heaviest files. The others go by their hash.
    pins: list[tuple[int, int]]
    # What earlier machines have finished: whole files by their index in the list with this digest,
    # and other tests by their index in a file whose ids have that digest.
    files_digest: str
    files_done: list[list[int]]
    tests_done: dict[str, list[list[int]]]


class LogsStart(TypedDict):
    """All that a machine on the logs link is ever told."""

    job: JobSpec
    shard: Shard
    # Seconds: between two readings of its log, and for which it stays up once all is shown twice.
    interval: float
    lease: float


class Job(JobSpec):
    """The job as it is on one machine, with the absolute paths that the daemon has chosen."""

    # The agent's folder, and the top folder of the project.
    home: str
    root: str
