"""Settings from options, then variables, then pyproject.toml, then defaults."""

from __future__ import annotations

import codecs
import json
import keyword
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import confinement, registry
from .errors import UsageError
from .options import SETTINGS, CommonSettings, Setting, Value, destination
from .text import suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_CONFIG = 5 << 20


@dataclass(frozen=True)
class ProfileTable:
    """What one `[tool.remotegpu.profiles.NAME]` sets."""

    where: str
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Settings(CommonSettings):
    """A common setting is an attribute. A provider reads its own as `settings[DECLARATION]`."""

    # By name: the option, variable or key that gave it. Defaults are left out.
    origins: Mapping[str, str] = field(default_factory=dict)
    # By name: the values of the settings that providers declare.
    of_providers: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # By name: those of `matrix-profiles`.
    profiles: Mapping[str, ProfileTable] = field(default_factory=dict, repr=False)

    def __getitem__(self, setting: Setting[Value]) -> Value:
        if setting.name in SETTINGS:
            return cast(Value, getattr(self, _attribute(setting.name)))
        if setting.name in self.of_providers:
            return cast(Value, self.of_providers[setting.name])
        # Its provider is not installed, as in that provider's unit tests.
        return cast(Value, None if setting.default is None else setting.parse(setting.default))

    if not TYPE_CHECKING:

        def __getattr__(self, attribute: str) -> object:
            """In the first release, `partition` and the like were attributes too."""
            try:
                return vars(self)["of_providers"][attribute.replace("_", "-")]
            except KeyError:
                raise AttributeError(f"there is no setting {attribute}") from None

    def with_values(self, by_name: Mapping[str, Any]) -> Settings:
        common = {_attribute(name): by_name[name] for name in by_name if name in SETTINGS}
        own = {name: by_name[name] for name in by_name if name not in SETTINGS}
        return replace(self, **common, of_providers={**self.of_providers, **own})

    def is_outside_config(self, name: str) -> bool:
        """Whether an option or a variable has given the setting. Those outrank every profile."""
        return name in self.origins and " under " not in self.origins[name]

    def under(self, profile: str) -> Settings:
        """With one of `profiles` laid over the config's other settings."""
        table = self.profiles[profile]
        own = {name: v for name, v in table.values.items() if not self.is_outside_config(name)}
        origins = {name: f"{name} under {table.where}" for name in own}
        return replace(self.with_values(own), origins={**self.origins, **origins})

    def of_profile(self, profile: str) -> dict[str, object]:
        """What `under` lays over the other settings, as in `for_report`."""
        table, names = self.under(profile).for_report(), self.profiles[profile].values
        return {name: table[name] for name in names if not self.is_outside_config(name)}

    def given(self) -> dict[str, object]:
        """Those that are not defaults, by name, as plain data. Secrets are in it."""
        known = registry.all_settings(self.provider)
        return {name: _plain(self[known[name]]) for name in self.origins}

    def of_config(self) -> dict[str, object]:
        """What of `given` comes from the config file, with its `profile` laid over the rest."""
        given = ((name, value) for name, value in self.given().items() if name != "profile")
        return {name: value for name, value in given if not self.is_outside_config(name)}

    def for_report(self) -> dict[str, object]:
        """By name, as plain data and without secrets."""
        table = {
            name: None if each.secret else _plain(self[each])
            for name, each in registry.all_settings(self.provider).items()
        }
        secrets = [entry.partition("=")[0] for entry in self.secret]
        return {**table, "workers": self.workers or "auto", "secret": secrets}


def _attribute(name: str) -> str:
    return name.replace("-", "_") + ("_" if keyword.iskeyword(name) else "")


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else str(value)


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
    known = registry.all_settings()
    for key in found:
        if key == "config":
            raise UsageError(f"{where} cannot name another file. Use --remote-gpu-config.")
        if key not in known and not (also and key == also):
            hints = suggestion(key, known) + registry.load_failures()
            raise UsageError(f"{where} has the unknown key {key}.{hints}")
    return found


def _is_given(setting: Setting[object], value: object) -> bool:
    return value is not None and (value != "" or setting.may_be_empty)


def _parse(setting: Setting[object], value: object, origin: str, config: Path) -> object:
    try:
        parsed = None if value is None else setting.parse(value)
    except ValueError as error:
        shown = "" if setting.secret else f" {value!r:.80}"
        raise UsageError(f"Bad value{shown} for {origin}: {error}.") from None
    if setting.path and parsed and " under " in origin:
        return str(config.parent / Path(str(parsed)).expanduser())
    return parsed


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

    def resolve(setting: Setting[object]) -> object:
        name = setting.name
        given = [
            (setting.option, getattr(options, destination(name), None)),
            (setting.variable, environ.get(setting.variable)),
            *(
                (f"{name} under {where}", keys.get(name))
                for where, keys in reversed(tables.items())
            ),
        ]
        usable = [(origin, value) for origin, value in given if _is_given(setting, value)]
        origin, value = usable[0] if usable else (f"the default of {name}", setting.default)
        if usable:
            origins[name] = origin
        return _parse(setting, value, origin, path)

    checked = {
        name: (where := f"[tool.remotegpu.profiles.{name}] in {path}", _keys(keys, where))
        for name, keys in profiles.items()
    }

    def find_profile(name: object) -> tuple[str, dict[str, Any]]:
        if name not in checked:
            known = f"It has: {', '.join(checked)}." if checked else "It has no profiles."
            raise UsageError(f"{path} has no [tool.remotegpu.profiles.{name}]. {known}")
        return checked[name]

    if profile := resolve(SETTINGS["profile"]):
        tables.update([find_profile(profile)])
    common: dict[str, Any] = {_attribute(name): resolve(each) for name, each in SETTINGS.items()}
    declared = registry.all_settings(common["provider"])
    own = {name: resolve(each) for name, each in declared.items() if name not in SETTINGS}
    of_matrix = {}
    for profile_name in common["matrix_profiles"]:
        where, keys = find_profile(profile_name)
        values = {
            name: _parse(setting, keys[name], f"{name} under {where}", path)
            for name, setting in declared.items()
            if _is_given(setting, keys.get(name))
        }
        of_matrix[profile_name] = ProfileTable(where, values)
    return Settings(**common, origins=origins, of_providers=own, profiles=of_matrix)


def as_config(table: Mapping[str, object], profiles: Mapping[str, Mapping[str, object]]) -> str:
    """A config file with these values, which are plain data as in `Settings.for_report`."""

    def toml(value: object) -> str:
        """Texts, numbers, flags and lists of texts are written in TOML as they are in JSON."""
        return json.dumps(value, ensure_ascii=False)

    sections = {"": table, **{f".profiles.{toml(name)}": each for name, each in profiles.items()}}
    lines = []
    for suffix, values in sections.items():
        lines.append(f"[tool.remotegpu{suffix}]\n")
        for name, value in values.items():
            given = value or "auto" if name in ("shards", "workers") else value
            lines += [] if given is None else [f"{toml(name)} = {toml(given)}\n"]
    return "".join(lines)
