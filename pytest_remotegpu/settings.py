"""Settings from options, then variables, then pyproject.toml, then defaults."""

from __future__ import annotations

import codecs
import difflib
import keyword
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import confinement, values
from .errors import UsageError
from .options import SETTINGS, destination

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PARSERS: dict[str, Callable[[object], object]] = {
    "provider": lambda value: values.text(value).lower(),
    "shards": values.shards,
    "link": values.choice("auto", "ssh", "http", "logs"),
    "isolate": values.choice("file", "none"),
    "with": values.packages,
    "count": values.whole(1, 16),
    "cores": values.whole(1, 1024),
    "workers": values.workers,
    "session-cost": values.whole(1, 1_000_000),
    **dict.fromkeys(("retries", "reruns"), values.whole(0, 100)),
    **dict.fromkeys(("type", "matrix", "hosts", "extras", "preload"), values.names),
    **dict.fromkeys(("vram", "disk", "ram", "max-upload"), values.size),
    **dict.fromkeys(("cuda", "capability"), values.version),
    **dict.fromkeys(("max-price", "budget", "rate"), values.money),
    **dict.fromkeys(("timeout", "boot-timeout", "lease", "poll"), values.duration),
    **dict.fromkeys(("test-timeout", "keep"), values.duration),
    **dict.fromkeys(("filter", "include", "exclude", "artifacts"), values.lines),
    **dict.fromkeys(("env", "secret"), values.variables),
    **dict.fromkeys(("debug", "dry-run"), values.flag),
}
# For any other setting an empty value, as CI gives for an input left out, means "not set".
_EMPTY_MEANS_NONE = ("install", "check")
_LARGEST_CONFIG = 5 << 20


@dataclass(frozen=True)
class Settings:
    """Times are in seconds, sizes in gigabytes and money in dollars."""

    profile: str | None
    provider: str
    shards: int | None
    workers: int
    link: str
    type: tuple[str, ...]
    matrix: tuple[str, ...]
    vram: float
    count: int
    cuda: float | None
    capability: float | None
    disk: float
    ram: float | None
    cores: int | None
    filter: tuple[str, ...]
    max_price: float | None
    budget: float
    timeout: float
    boot_timeout: float
    lease: float
    poll: float
    retries: int
    image: str | None
    image_login: str | None = field(repr=False)
    python: str | None
    install: str | None
    extras: tuple[str, ...]
    with_: tuple[str, ...]
    build: str | None
    check: str | None
    env: tuple[str, ...]
    secret: tuple[str, ...] = field(repr=False)
    repo: str | None
    ref: str | None
    root: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    max_upload: float
    isolate: str
    preload: tuple[str, ...]
    test_timeout: float | None
    reruns: int
    keep: float | None
    baseline: str | None
    artifacts: tuple[str, ...]
    report: str | None
    label: str
    hosts: tuple[str, ...]
    account: str | None
    partition: str | None
    slurm_args: str | None
    endpoint: str | None
    session_cost: int
    instance_type: str | None
    rate: float | None
    debug: bool
    dry_run: bool
    # By name: the option, variable or key that gave it. Defaults are left out.
    origins: Mapping[str, str]
    config: str | None = None

    def for_report(self) -> dict[str, object]:
        table = {name: getattr(self, _attribute(name)) for name in SETTINGS}
        secrets = [entry.partition("=")[0] for entry in self.secret]
        table["workers"] = self.workers or "auto"
        return {**table, "secret": secrets, "image-login": None}


def _attribute(name: str) -> str:
    return name.replace("-", "_") + ("_" if keyword.iskeyword(name) else "")


def read_text(path: Path, largest: int = _LARGEST_CONFIG) -> str:
    """A text file as people save it: any byte order mark, any line ends."""
    confinement.check_readable(path)
    if path.stat().st_size > largest:
        raise UsageError(f"{path} is larger than {largest >> 20} MB, so it is not read.")
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, largest: int = _LARGEST_CONFIG) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, largest)) if path.is_file() else {}
    except (tomllib.TOMLDecodeError, OSError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), 1, 0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _table_in(path: Path) -> Any:
    """The file's `[tool.remotegpu]`, in any spelling, or None."""
    tools = read_toml(path).get("tool")
    for name, table in tools.items() if isinstance(tools, dict) else ():
        if name.lower().replace("-", "").replace("_", "") in ("remotegpu", "pytestremotegpu"):
            return table
    return None


def _find_table(start: Path) -> tuple[Path, Any]:
    """The nearest `[tool.remotegpu]`, looking no higher than the repository's top."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if (table := _table_in(path)) is not None:
            return path, table
        if (folder / ".git").exists():
            break
    return start / "pyproject.toml", {}


def _named_table(path: Path, origin: str) -> Any:
    """A pyproject.toml may lack the table. Any other file is there for it, and so must have it."""
    if not os.path.isfile(path):
        raise UsageError(f"{origin} names {path}, which is not a file. Name a TOML file.")
    table = _table_in(path)
    if table is None and path.name != "pyproject.toml":
        raise UsageError(f"{origin} names {path}, which has no [tool.remotegpu]. Add that line.")
    return {} if table is None else table


def _keys(table: object, where: str, also: str = "") -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table.")
    found = {key.lower().replace("_", "-"): value for key, value in table.items()}
    if len(found) < len(table):
        raise UsageError(f"{where} has one key twice, spelled in two ways. Remove one.")
    for key in found:
        if key == "config":
            raise UsageError(f"{where} cannot name another file. Use --remote-gpu-config.")
        if key not in SETTINGS and not (also and key == also):
            raise UsageError(f"{where} has the unknown key {key}.{suggestion(key, SETTINGS)}")
    return found


def load_settings(options: object, environ: Mapping[str, str], folder: Path | None) -> Settings:
    """`options` is an argparse namespace; `folder` is where to start looking for the config."""
    option, variable = getattr(options, destination("config"), None), "REMOTE_GPU_CONFIG"
    if named := (option or environ.get(variable, "")).strip():
        path = Path(os.path.abspath(os.path.expanduser(named)))
        table = _named_table(path, "--remote-gpu-config" if option else variable)
    else:
        path, table = _find_table(folder) if folder else (Path("pyproject.toml"), {})
    tables = {
        f"[tool.remotegpu] in {path}": _keys(table, f"[tool.remotegpu] in {path}", "profiles")
    }
    profiles = next(iter(tables.values())).get("profiles", {})
    if not isinstance(profiles, dict):
        raise UsageError(f"[tool.remotegpu.profiles] in {path} must be a table.")

    origins: dict[str, str] = {}

    def resolve(name: str) -> object:
        variable = destination(name).upper()
        given = [
            (f"--remote-gpu-{name}", getattr(options, destination(name), None)),
            (variable, environ.get(variable)),
            *(
                (f"{name} under {where}", keys.get(name))
                for where, keys in reversed(tables.items())
            ),
        ]
        usable = [
            (origin, value)
            for origin, value in given
            if value is not None and (value != "" or name in _EMPTY_MEANS_NONE)
        ]
        origin, value = usable[0] if usable else ("the default", SETTINGS[name][0])
        if usable:
            origins[name] = origin
        try:
            parsed = None if value is None else _PARSERS.get(name, values.text)(value)
        except ValueError as error:
            shown = "" if name in ("secret", "image-login") else f" {value!r:.80}"
            raise UsageError(f"Bad value{shown} for {origin}: {error}.") from None
        if name == "python" and isinstance(value, float):
            raise UsageError(f'Put {origin} in quotes: as a number, 3.10 would read as "3.1".')
        if name in ("root", "report", "baseline") and parsed and " under " in origin:
            return str(path.parent / Path(str(parsed)).expanduser())
        return parsed

    checked = {
        name: (where := f"[tool.remotegpu.profiles.{name}] in {path}", _keys(keys, where))
        for name, keys in profiles.items()
    }
    profile = resolve("profile")
    if profile:
        if profile not in checked:
            known = f"It has: {', '.join(checked)}." if checked else "It has no profiles."
            raise UsageError(f"{path} has no [tool.remotegpu.profiles.{profile}]. {known}")
        tables.update([checked[profile]])
    resolved: dict[str, Any] = {_attribute(name): resolve(name) for name in SETTINGS}
    return Settings(**resolved, origins=origins)
