"""What the user has asked for, apart from our settings, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..core.shards.plan import PlannedFile
from ..state.durations import Cache
from .arguments import Arguments


@dataclass(frozen=True)
class PytestOptions:
    """Those of pytest's options that this side must know. The defaults are for a command."""

    maxfail: int = 0
    collect_only: bool = False
    despite_collection_errors: bool = False
    pyargs: bool = False
    # `-k`.
    keyword: str = ""
    # `--lf`, `--ff`, and `--last-failed-no-failures=none`.
    only_failed: bool = False
    failed_first: bool = False
    none_without_failures: bool = False
    junit_path: str | None = None
    junit_prefix: str | None = None
    coverage: bool = False
    # pytest-randomly may have chosen one here, and printed it.
    seed: int | None = None
    # Under `python -m pytest` the current folder is importable, and so it must be there.
    started_as_module: bool = False
    colour: bool = False
    is_verbose: bool = False
    # Whether tests' output is shown as it comes, and whether that of passing tests is wanted.
    streams_output: bool = True
    passed_output: bool = False
    # Options to override on the machines, for the reporters that run here.
    reporters: Mapping[str, object] = field(default_factory=dict)
    # `--pdb` or `--trace`, if one is given.
    debugger: str = ""
    is_detached: bool = False
    # `--snapshot-update`, and the flags of `--inline-snapshot`.
    updates_snapshots: bool = False
    inline_snapshot: tuple[str, ...] = ()
    # The `python_files` of the config.
    test_patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    arguments: Arguments
    # The current folder, and the rootdir and config file that pytest finds from it.
    here: Path
    rootdir: Path
    inipath: Path | None
    # The test files, by their paths from the rootdir. They serve only to plan.
    files: Mapping[str, PlannedFile]
    options: PytestOptions = field(default_factory=PytestOptions)
    cache: Cache | None = None

    def last_failed(self) -> list[str]:
        return sorted(self.cache.get("cache/lastfailed", {})) if self.cache else []
