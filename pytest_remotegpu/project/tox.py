"""What tox gives to every test environment of a project. Factor-specific lines are skipped."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from packaging.utils import canonicalize_name

from ..settings import read_toml
from .metadata import Project, read_ini, table, texts

_FOR_SOME_FACTORS = re.compile(r"[\w{}!,.-]+\s*:\s")
_REFERENCE = re.compile(r"\{\[([^]]+)\](\w+)\}")
_PROJECT_FOLDER = re.compile(r"\{(?:toxinidir|tox_root)\}")


@dataclass(frozen=True)
class Tox:
    # Lines of a requirements file, with paths relative to the project.
    deps: list[str]
    extras: list[str]
    groups: list[str]
    variables: dict[str, str]


def _ini_lines(sections: dict[str, dict[str, str]], value: str, depth: int = 0) -> Iterator[str]:
    for line in filter(None, (each.partition(" #")[0].strip() for each in value.split("\n"))):
        if (reference := _REFERENCE.fullmatch(line)) and depth < 10:
            value = sections.get(reference[1], {}).get(reference[2], "")
            yield from _ini_lines(sections, value, depth + 1)
        elif not _FOR_SOME_FACTORS.match(line):
            yield line


def _base_environment(project: Project) -> dict[str, Any]:
    """In the shape of tox's TOML format, whichever of its files the project has."""
    legacy = str(project.tool("tox").get("legacy_tox_ini", ""))
    for sections in map(read_ini, (project.text("tox.ini"), project.text("setup.cfg"), legacy)):
        if "testenv" in sections:
            found = {
                key: [*_ini_lines(sections, text)] for key, text in sections["testenv"].items()
            }
            pairs = (line.partition("=") for line in found.get("set_env", found.get("setenv", ())))
            variables = {name.strip(): value.strip() for name, equals, value in pairs if equals}
            return {**found, "set_env": variables}
    return table(project.tool("tox") or read_toml(project.folder / "tox.toml"), "env_run_base")


def read_tox(project: Project) -> Tox:
    base = _base_environment(project)

    def names(key: str) -> list[str]:
        return [
            canonicalize_name(n) for n in re.findall(r"[\w.-]+", ",".join(texts(base.get(key))))
        ]

    deps = (_PROJECT_FOLDER.sub(".", line).replace("{/}", "/") for line in texts(base.get("deps")))
    values = table(base, "set_env").items()
    # Any other substitution has a value only inside tox.
    return Tox(
        [line for line in deps if "{" not in line],
        names("extras"),
        names("dependency_groups"),
        {name: value for name, value in values if isinstance(value, str) and "{" not in value},
    )
