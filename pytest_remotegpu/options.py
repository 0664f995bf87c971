"""The table of settings. Each is an option, a variable, a config key and a field of `Settings`.

Every pytest run imports this, so it imports only the parsers. `settings.py` reads the values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, TypeVar

from . import values

DEFAULT_VRAM_GB = 8
PREFIX = "--remote-gpu-"

Value = TypeVar("Value", covariant=True)


def destination(name: str) -> str:
    """The attribute of pytest's options; in capitals, the variable."""
    return "remote_gpu_" + name.replace("-", "_")


@dataclass(frozen=True)
class Setting(Generic[Value]):
    """The declaration of one setting. A provider lists its own in `Provider.own_settings`."""

    # In lower case, with dashes.
    name: str
    # Takes text or a TOML value. Raises ValueError with what it expected.
    parse: Callable[[object], Value]
    # As a user would write it. With None, the setting's value is None unless it is given.
    default: str | None
    help: str
    # The option may be given several times, and `parse` then gets a list.
    repeatable: bool = False
    # It says where the machines are, so `ps` and `reap` take it, and advice to run them repeats it.
    finds_machines: bool = False
    # Its value stays out of error messages and the run report.
    secret: bool = False
    # In a config file, it is relative to that file.
    path: bool = False
    # Otherwise an empty value, as CI gives for an input that is left out, means "not set".
    may_be_empty: bool = False

    @property
    def option(self) -> str:
        return PREFIX + self.name

    @property
    def variable(self) -> str:
        return destination(self.name).upper()

    def argument_spec(self) -> dict[str, Any]:
        """Keyword arguments for argparse's `add_argument`."""
        text = self.help
        if not takes_value(self.option):
            spec: dict[str, Any] = {"action": "store_true"}
        else:
            spec = {"metavar": self.name.upper().replace("-", "_")}
            if self.repeatable:
                spec["action"], text = "append", f"{text} (repeatable)"
            elif self.default:
                text = f"{text} (default: {self.default})"
        text = text.replace("%", "%%")
        return {**spec, "dest": destination(self.name), "default": None, "help": text}


def takes_value(option: str) -> bool:
    """Whether `--remote-gpu-NAME` is followed by a value.

    A provider's always is, so that it can be skipped where the provider is not loaded.
    """
    setting = SETTINGS.get(option.removeprefix(PREFIX))
    return option.startswith(PREFIX) and not (setting and setting.parse is values.flag)


def _setting(
    parse: Callable[[object], object], default: str | None, help: str, **more: bool
) -> Any:
    declaration = {"parse": parse, "default": default, "help": help, **more}
    return field(repr=not more.get("secret"), metadata=declaration)


# `Settings` inherits these fields, and generates the methods for them.
@dataclass(frozen=True, init=False, repr=False, eq=False)
class CommonSettings:
    """Times are in seconds, sizes in gigabytes and money in dollars."""

    # Where and how many.
    config: str | None = _setting(
        values.text,
        None,
        "the file whose [tool.remotegpu] is used; by default the nearest pyproject.toml",
    )
    profile: str | None = _setting(
        values.text, None, "lay [tool.remotegpu.profiles.PROFILE] over the other settings"
    )
    provider: str = _setting(
        values.lower,
        "vast",
        "where the machines come from: vast, runpod, hf, slurm, ssh, local, ...",
        finds_machines=True,
    )
    shards: int | None = _setting(values.shards, "auto", "number of machines")
    workers: int = _setting(
        values.workers, "1", "test processes at once per GPU, or auto; -n means this too"
    )
    gpus_per_worker: int | Literal["all"] = _setting(
        values.gpus_per_worker, "1", "how many of a machine's GPUs each worker sees, or all"
    )
    link: str = _setting(
        values.choice("auto", "ssh", "http", "logs"),
        "auto",
        "ssh or http (live, test the working tree), or logs (tests a pushed commit)",
    )

    # Which machines.
    type: tuple[str, ...] = _setting(values.names, "", "acceptable GPU models, comma-separated")
    matrix: tuple[str, ...] = _setting(
        values.names, "", "GPU models, comma-separated; the suite runs once on each"
    )
    matrix_profiles: tuple[str, ...] = _setting(
        values.names, "", "profiles, comma-separated; the suite runs once under each"
    )
    vram: float = _setting(values.size, f"{DEFAULT_VRAM_GB}GB", "least memory per GPU")
    count: int = _setting(values.bounded_int(1, 16), "1", "GPUs per machine")
    cuda: float | None = _setting(
        values.version, None, "least CUDA version of the driver; by default the image's"
    )
    capability: float | None = _setting(
        values.version, None, "least compute capability; by default 7.5"
    )
    disk: float = _setting(values.size, "32GB", "disk per machine")
    ram: float | None = _setting(values.size, None, "least host memory")
    cores: int | None = _setting(values.bounded_int(1, 1024), None, "least CPU cores")
    filter: tuple[str, ...] = _setting(
        values.lines,
        "",
        "the provider's own condition on offers, such as 'inet_down>=500'",
        repeatable=True,
    )
    max_price: float | None = _setting(
        values.money,
        None,
        "dollars per machine-hour; on vast 0.20, unless a bigger GPU is asked for",
    )

    # Limits.
    budget: float = _setting(values.money, "2.00", "dollars for the whole run, worst case")
    timeout: float = _setting(
        values.duration, "1h", "limit of the whole run; no machine outlives it"
    )
    boot_timeout: float = _setting(
        values.duration, "10m", "how long a machine may take to give its first sign of life"
    )
    lease: float = _setting(
        values.duration,
        "3m",
        "how long a machine outlives this process, or waits after its last result",
    )
    poll: float = _setting(values.duration, "5s", "interval between polls of the provider")
    retries: int = _setting(values.bounded_int(0, 100), "3", "replacement machines per shard")

    # On the machine.
    image: str | None = _setting(
        values.text, None, "container image; by default a pinned one that suits the project"
    )
    image_login: str | None = _setting(
        values.text, None, "login for a private image's registry; the host can read it", secret=True
    )
    python: str | None = _setting(
        values.python, None, "version or path of the interpreter on the machine"
    )
    install: str | None = _setting(
        values.text,
        None,
        "shell command that installs the project; detected by default",
        may_be_empty=True,
    )
    extras: tuple[str, ...] = _setting(
        values.names,
        "",
        "extras or dependency groups to add to the detected install, comma-separated",
        repeatable=True,
    )
    with_: tuple[str, ...] = _setting(
        values.packages, "", "a package to add to the install", repeatable=True
    )
    build: str | None = _setting(
        values.text, None, "shell command run once per machine after the install"
    )
    cache: tuple[str, ...] = _setting(
        values.caches,
        "",
        "what to carry from run to run: compile, build, or a folder on the machine",
        repeatable=True,
    )
    check: str | None = _setting(
        values.text,
        None,
        "shell command that must succeed before tests run, or auto (the default) for a GPU probe",
        may_be_empty=True,
    )
    env: tuple[str, ...] = _setting(
        values.variables, "", "NAME or NAME=VALUE to set on the machines", repeatable=True
    )
    secret: tuple[str, ...] = _setting(
        values.variables,
        "",
        "like env, but sent only over a private link and masked in all output",
        repeatable=True,
        secret=True,
    )

    # What is sent.
    repo: str | None = _setting(values.text, None, "git URL that the logs link clones")
    ref: str | None = _setting(values.text, None, "branch, tag or commit that the logs link tests")
    root: str | None = _setting(
        values.text, None, "folder to upload; git's top level by default", path=True
    )
    include: tuple[str, ...] = _setting(
        values.lines,
        "",
        "glob of files to upload although they are ignored or hold credentials",
        repeatable=True,
    )
    exclude: tuple[str, ...] = _setting(
        values.lines, "", "glob of files not to upload", repeatable=True
    )
    max_upload: float = _setting(values.size, "1GB", "refuse a larger upload")

    # How the tests run, and what comes back.
    isolate: str = _setting(
        values.choice("file", "none"),
        "none",
        "none: each worker collects the whole suite; file: a process per file",
    )
    preload: tuple[str, ...] = _setting(
        values.names, "auto", "modules to import once for many test processes; auto or off"
    )
    local_plugins: tuple[str, ...] = _setting(
        values.names,
        "",
        "pytest plugins that run on this side only, beside those of VS Code and PyCharm",
        repeatable=True,
    )
    test_timeout: float | None = _setting(
        values.duration, None, "limit for each test, enforced from outside its process"
    )
    reruns: int = _setting(
        values.bounded_int(0, 100), "0", "reruns of a failed test, each in a fresh process"
    )
    keep: float | None = _setting(
        values.duration, None, "keep the machines up this long, for the next run"
    )
    baseline: str | None = _setting(
        values.text, None, "an earlier run report or JUnit file to compare with", path=True
    )
    artifacts: tuple[str, ...] = _setting(
        values.lines,
        "",
        "glob of files to bring back into remote-gpu-artifacts/<machine>/",
        repeatable=True,
    )
    sync_back: tuple[str, ...] = _setting(
        values.lines,
        "",
        "pattern of files that come back into the working tree once tests have written them",
        repeatable=True,
    )
    report: str | None = _setting(values.text, None, "path of the JSON run report", path=True)
    label: str = _setting(
        values.text, "", "free text on the machines, for 'remotegpu reap --label'"
    )

    # For several providers. Each provider declares those that are its alone.
    hosts: tuple[str, ...] = _setting(
        values.names,
        "",
        "SSH destinations for provider ssh, comma-separated; or Slurm's login node",
        finds_machines=True,
    )
    account: str | None = _setting(
        values.text,
        None,
        "who pays: a Slurm account, Hugging Face namespace or NGC organisation",
        finds_machines=True,
    )
    rate: float | None = _setting(
        values.money, None, "dollars per machine-hour, for a provider that publishes no prices"
    )

    # Switches.
    debug: bool = _setting(values.flag, "off", "log provider requests and replies, redacted")
    detach: bool = _setting(
        values.flag, "off", "start the run in the background, print its id, and return"
    )
    dry_run: bool = _setting(
        values.flag, "off", "show files, shards, offers and the worst-case cost; rent nothing"
    )


SETTINGS: dict[str, Setting[object]] = {
    name: Setting(name, **each.metadata)
    for each in fields(CommonSettings)
    for name in [each.name.rstrip("_").replace("_", "-")]
}
# These belong to one run, or would make a step more than the tests of one commit on one machine.
NOT_FOR_BISECTING = (
    *("matrix", "matrix-profiles", "shards", "keep", "baseline", "report", "artifacts"),
    *("sync-back", "cache", "dry-run", "detach", "repo", "ref"),
)
# The default of `reruns` there, since one flaky failure would blame the wrong commit.
RERUNS_FOR_BISECTING = 1
