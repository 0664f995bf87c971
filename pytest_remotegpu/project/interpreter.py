"""Which versions of Python a project accepts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..errors import UsageError
from ..settings import Settings, read_text
from .metadata import Project

_OLDEST, _NEWEST = 9, 20
# If the project rules out the machine's Python, the allowed version nearest to this is installed.
_BEST_SUPPORTED = 12


@dataclass(frozen=True)
class Interpreter:
    # At most one is given: a command or path, or the acceptable versions, the preferred first.
    command: str | None
    versions: tuple[str, ...]
    description: str


def _allowed(project: Project) -> list[str]:
    try:
        specifier = SpecifierSet(project.requires_python())
    except InvalidSpecifier:
        specifier = SpecifierSet()
    minors = sorted(range(_OLDEST, _NEWEST + 1), key=lambda minor: abs(minor - _BEST_SUPPORTED))
    return [
        f"3.{minor}"
        for minor in minors
        if any(specifier.contains(f"3.{minor}.{patch}") for patch in range(30))
    ]


def choose_interpreter(project: Project, root: Path, settings: Settings) -> Interpreter:
    if settings.python:
        described = f"{settings.python} ({settings.origins['python']})"
        version = re.fullmatch(r"3\.(\d+)(\.\d+)?", settings.python)
        if version and int(version[1]) < _OLDEST:
            raise UsageError(f"Machines need Python 3.{_OLDEST} or newer. Change {described}.")
        if version:
            return Interpreter(None, (settings.python,), described)
        return Interpreter(settings.python, (), described)

    allowed, requires = _allowed(project), project.requires_python()
    if not allowed:
        raise UsageError(f"No Python from 3.{_OLDEST} on satisfies {requires}. Set `python`.")
    pin_file = project.find_upward(".python-version", root)
    lines = read_text(pin_file).split("\n") if pin_file else []
    pattern = re.compile(r"\s*(?:c?python[-@]?)?(3\.\d+)", re.IGNORECASE)
    if pinned := [found[1] for found in map(pattern.match, lines) if found]:
        usable = tuple(version for version in dict.fromkeys(pinned) if version in allowed)
        if not usable:
            raise UsageError(
                f"{pin_file} asks for Python {pinned[0]}, but the project needs "
                f"{requires or f'>=3.{_OLDEST}'}. Mend that file, or set `python`."
            )
        return Interpreter(None, usable, f"{' or '.join(usable)} (.python-version)")
    if len(allowed) <= _NEWEST - _OLDEST:
        text = f"the machine's if it is {requires}, else {allowed[0]} (requires-python)"
        return Interpreter(None, tuple(allowed), text)
    return Interpreter(None, (), "the machine's own (the project asks for no other)")
