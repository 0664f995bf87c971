"""The journal of a detached run: one line of JSON for each entry.

First come the engine's events, up to `Ended`. Then `Reported`, the closing `Line`s, and `Finished`.
The journal of a killed run stops anywhere.

The entries' classes are the format. A change that `state/jsondata.py` cannot read across needs a
new version and a migration; tests/data/detached-v1 shows when.
"""

from __future__ import annotations

import contextlib
import json
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...core import records
from ...core.model import Notice, ShowProgress
from ...core.outputs import Delivered, MoreCollected, TestDone
from ...engine.events import Collected, Ended
from ...state.detached import RunFolder, unreadable
from ...state.jsondata import from_data, to_data


@dataclass(frozen=True)
class Reported:
    """The run's JUnit file is written. This is what its summary took from the project's files."""

    problems: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    coverage: str = ""


@dataclass(frozen=True)
class Line:
    text: str
    markup: dict[str, bool]


@dataclass(frozen=True)
class Finished:
    exit_code: int


Event = Notice | ShowProgress | Collected | MoreCollected | TestDone | Delivered | Ended
Entry = Event | Reported | Line | Finished
_KINDS = {kind.__name__: kind for kind in typing.get_args(Entry)}


class Writer:
    def __init__(self, folder: RunFolder, masked: Callable[[Any], Any]) -> None:
        self._file, self._masked = folder.journal.open("wb"), masked

    def write(self, entry: Entry) -> None:
        """After a failure nothing more is written: a gap could hide a failed test."""
        if isinstance(entry, Delivered) and isinstance(entry.record, records.Covered):
            return
        data = to_data(entry)
        # What a machine has sent was masked when it came in.
        data = data if isinstance(entry, TestDone | Delivered) else self._masked(data)
        if not self._file.closed:
            try:
                self._file.write(json.dumps([type(entry).__name__, data]).encode() + b"\n")
                self._file.flush()
            except OSError:
                self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def read(folder: RunFolder) -> Iterator[Entry | None]:
    """Yields None while there is nothing new, and ends once the background process has."""
    try:
        with folder.journal.open("rb") as file:
            line, is_alive = b"", True
            while True:
                line += file.readline()
                if line.endswith(b"\n"):
                    name, data = json.loads(line)
                    line = b""
                    yield from_data(_KINDS[name], data)
                elif not is_alive:
                    return
                # Read on once more, for what it wrote just before it ended.
                elif is_alive := folder.is_alive():
                    yield None
    except (OSError, ValueError, KeyError, TypeError):
        raise unreadable(folder) from None
