"""Lists the test files by pytest's rules, importing nothing. The list serves only to plan."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from ...core.shards.plan import PlannedFile
from ...job.arguments import Arguments, relative
from ...project.worktree import is_environment
from ..compat import matches

_MAKES_CASES = re.compile(rb"param|generate_tests|>>>|class \w+\(|import \*")
_ENOUGH_TO_COUNT = 64


def _targets(config: pytest.Config, arguments: Arguments) -> list[str]:
    here = config.invocation_params.dir
    existing = [
        arg for arg in arguments.positional if os.path.exists(here / arg.partition("::")[0])
    ]
    if existing:
        return existing
    patterns = config.getini("testpaths") if here == config.rootpath else []
    return [path for each in patterns for path in sorted(glob.glob(each, recursive=True))] or ["."]


def _walk(config: pytest.Config, top: Path) -> Iterator[Path]:
    option = config.option
    ignored = {os.path.abspath(path) for path in option.ignore or ()}
    ignored_globs = [os.path.abspath(pattern) for pattern in option.ignore_glob or ()]
    patterns = [*config.getini("python_files")]
    if getattr(option, "doctestmodules", False):
        patterns.append("*.py")
    patterns += getattr(option, "doctestglob", None) or ["test*.txt"]

    # Most files are no tests, and their names alone rule them out far more quickly.
    endings = [fnmatch.translate("*" + re.split(r"[/\\]", pattern)[-1]) for pattern in patterns]
    may_match = re.compile("|".join(endings), re.IGNORECASE).match

    def visit(folder: Path) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return
        for entry in entries:
            if not (entry.is_dir() or may_match(entry.name)):
                continue
            path = Path(entry.path)
            if entry.path in ignored or any(fnmatch.fnmatch(entry.path, g) for g in ignored_globs):
                continue
            # pytest follows links too. One that leads back up would never end.
            if entry.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
                skipped = ("__pycache__", *config.getini("norecursedirs"))
                if not is_environment(path) and not any(matches(p, path) for p in skipped):
                    yield from visit(path)
            elif any(matches(pattern, path) for pattern in patterns) and entry.is_file():
                yield path

    return visit(top)


def _most_tests(text: bytes) -> int | None:
    """None if there is no telling."""
    functions = text.count(b"def test")
    # A test file without any gets its tests in another way, as from pytest-bdd's `scenarios`.
    return None if _MAKES_CASES.search(text) or (text.strip() and not functions) else functions


def list_test_files(config: pytest.Config, arguments: Arguments) -> dict[str, PlannedFile]:
    files: dict[str, PlannedFile] = {}
    counted = 0
    for target in _targets(config, arguments):
        top = Path(os.path.abspath(target.partition("::")[0]))
        for path in _walk(config, top) if top.is_dir() else [top]:
            most_tests = None
            if counted < _ENOUGH_TO_COUNT and path.suffix == ".py" and os.access(path, os.R_OK):
                most_tests = _most_tests(path.read_bytes())
                counted += _ENOUGH_TO_COUNT if most_tests is None else most_tests
            files[relative(path, config.rootpath)] = PlannedFile(path.stat().st_size, most_tests)
    return files
