"""Answers an editor's discovery from the last collection, while no test file has changed."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pytest

from ...core.model import Notice
from ...engine.events import Collected, Ended
from ...job.arguments import relative
from ...job.layout import Layout
from ...job.request import Request
from ...paths import write_whole
from ...project.worktree import find_work_tree
from ...protocol.ids import file_of
from ...settings import Settings
from ...state.jsondata import read_versioned, versioned_text

_VERSION = 1
# They cannot change what is collected.
_BESIDE_THE_POINT = ("keep", "budget", "max-price", "timeout", "label", "report", "debug")


@dataclass(frozen=True)
class LastCollection:
    at: float
    # Digests: of the request and its test files, and of the other files that this depends on.
    request: str
    others: str
    collected: Collected
    ended: Ended

    def notice(self) -> Notice:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(self.at))
        return Notice(
            f"No test file has changed, so this is the collection of {when}, and nothing is "
            "rented. After `pytest --cache-clear` the next discovery collects again."
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _contents(paths: Iterable[Path]) -> dict[str, str]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                found[str(path)] = hashlib.sha256(path.read_bytes()).hexdigest()
    return found


def _stamps(request: Request, settings: Settings) -> dict[str, tuple[int, int]]:
    """The size and time of each of the user's files, by its path from the rootdir."""
    layout, stamps = Layout(request, settings, in_place=True), {}
    unlimited = dataclasses.replace(settings, max_upload=math.inf)
    for name in find_work_tree(unlimited, layout.root, layout.is_output).files:
        with contextlib.suppress(OSError):
            status = os.lstat(path := layout.root / name)
            stamps[relative(path, layout.rootdir)] = status.st_size, status.st_mtime_ns
    return stamps


class Discovery:
    """It looks at the files when it is made, since they may be edited while a machine collects."""

    def __init__(self, cache: pytest.Cache, request: Request, settings: Settings) -> None:
        self._cache, self._rootdir = cache, request.rootdir
        self._files = {request.rootdir / name for name in request.files}
        folders = {folder for path in self._files for folder in path.parents}
        configs = [request.rootdir / "pyproject.toml", *filter(None, [request.inipath])]
        table = settings.for_report()
        self._request = _digest(
            [
                _contents({*self._files, *(each / "conftest.py" for each in folders), *configs}),
                {name: table[name] for name in table if name not in _BESIDE_THE_POINT},
                [os.environ.get(name) for name in settings.env],
                request.arguments.forwarded,
                str(request.here),
            ]
        )
        self._stamps = _stamps(request, settings)

    def _others(self, collected: Collected) -> str:
        listings = [
            listing
            for suite in collected.suites
            for listing in (suite.opening, *suite.listings.values())
        ]
        # Any file may be the one that mends an error.
        if any(listing.errors for listing in listings):
            return _digest(self._stamps)
        # Tests may come from a file that is no test file by its name, as a base class's do.
        items = [item for listing in listings for item in listing.items]
        names = {name for item in items for name in (item.path, file_of(item.nodeid))}
        others = (name for name in names if self._rootdir / name not in self._files)
        return _digest({name: self._stamps.get(name) for name in others})

    def _path(self) -> Path:
        return self._cache.mkdir("remotegpu") / "discovery.json"

    def last(self) -> LastCollection | None:
        with contextlib.suppress(OSError):
            last = read_versioned(self._path(), LastCollection, _VERSION)
            if last and (last.request, last.others) == (
                self._request,
                self._others(last.collected),
            ):
                return last
        return None

    def remember(self, collected: Collected, ended: Ended) -> None:
        """Only for a run that was complete."""
        kept = Ended(ended.stop, session_codes=ended.session_codes, exit_call=ended.exit_call)
        last = LastCollection(time.time(), self._request, self._others(collected), collected, kept)
        with contextlib.suppress(OSError):
            write_whole(self._path(), versioned_text(last, _VERSION).encode())
