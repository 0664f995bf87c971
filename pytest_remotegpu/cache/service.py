"""Answers the requests of a run's machines (`protocol/cache.py`), and says what came of it."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from ..core.fields import each, expect, one_of, whole
from ..core.fleet.machine import Machine
from ..core.model import Notice
from ..errors import ProtocolError
from ..protocol import cache
from ..protocol.cache import MAX_CHUNK_BYTES, MAX_ENTRY_BYTES, Answer
from ..text import count, format_duration
from .store import Store

_DIGEST = "[0-9a-f]{16}"
_ENTRY, _PACK = f"{_DIGEST}-{_DIGEST}", "[0-9a-f]{24}"
_MOST_PACKS_PER_MACHINE = 100
_MOST_BYTES_PER_MACHINE = 2 * MAX_ENTRY_BYTES
# A machine with so many times the cores of the one that builds is done sooner by itself.
_OVERTAKES_AT = 2
_LONG_COMPILING_S = 60
_LONGEST_RUN_S = 10**7
_SETBACKS = {
    "slow": "Part of the cache was left out on {}: sending it would take longer than it saves.",
    "large": f"Part of the cache was left out on {{}}: it is over {MAX_ENTRY_BYTES >> 30} GB, "
    "or the disk is too small for it.",
    "cut_short": "A folder was not stored from {}, where a test was cut short and may have left "
    "half a file.",
    "no_ccache": "C++ and CUDA were compiled without the cache on {}: ccache is missing, and "
    "apt-get could not fetch it. Add it to the image.",
    "failed": "Part of the cache could not be used on {}, which compiled without it.",
    "damaged": "Part of the cache was damaged, so {} started without it. It has been removed.",
    "limit": "Part of the cache was left out on {}, to stay within the run's budget and timeout.",
}
_NO, _YES = Answer(ok=False), Answer(ok=True)


@dataclass
class _Upload:
    request: cache.Begin
    draft: Path
    received: int = 0


def _name(value: object, pattern: str) -> str:
    if not re.fullmatch(pattern, expect(value, str)):
        raise ProtocolError("a bad name for the cache")
    return str(value)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.{int(size < 1e7)}f} MB" if size >= 1e5 else f"{size / 1e3:.0f} kB"


class CacheService:
    """Only the engine's thread calls it. Without a store it only takes the machines' reports."""

    def __init__(self, store: Store | None, may_transfer: Callable[[Machine, int], bool]) -> None:
        """`may_transfer` books so many bytes of traffic, if the run has the money and the time."""
        self._store, self._may_transfer = store, may_transfer
        self._uploads: dict[Machine, _Upload] = {}
        # By entry and digest: the packs that this run has stored.
        self._stored: set[tuple[str, str]] = set()
        self._packs_of, self._bytes_of = Counter[Machine](), Counter[Machine]()
        # By the key of a build: the machine that makes it, and its cores. None once it is made.
        self._builders: dict[str, tuple[Machine, int] | None] = {}
        self._reports: dict[Machine, tuple[int, int]] = {}
        self._setbacks: dict[str, set[Machine]] = {}
        self._sent = self._added = 0
        self._trouble = ""
        with contextlib.suppress(OSError):
            if store:
                store.prune()

    def answer(self, machine: Machine, body: bytes) -> tuple[Answer, bytes]:
        """Raises ProtocolError."""
        try:
            request: Any = expect(json.loads(body), dict)
            if request["ask"] == "report":
                return self._report(machine, request), b""
            if not self._store:
                raise ProtocolError("a request for a cache that the run does not have")
            if request["ask"] == "get":
                return self._get(self._store, machine, request)
            return self._handle(self._store, machine, request), b""
        except (ValueError, KeyError, RecursionError):
            raise ProtocolError("a malformed request for the cache") from None
        except OSError as error:
            self._drop_upload(machine)
            # Another run may remove an entry at any time.
            if not isinstance(error, FileNotFoundError):
                self._trouble = str(error)
            return _NO, b""

    def _handle(self, store: Store, machine: Machine, request: Any) -> Answer:
        match request["ask"]:
            case "find":
                found = store.find(_name(request["prefix"], f"{_DIGEST}-({_DIGEST})?"))
                return Answer(entry=found[0], packs=found[1]) if found else _NO
            case "begin":
                return self._begin(store, machine, request)
            case "put":
                return self._put(store, machine, request)
            case "discard":
                store.discard(_name(request["entry"], _ENTRY))
                return self._setback(machine, "damaged")
            case "claim":
                return self._claim(machine, request)
            case "release":
                for key, builder in self._builders.items():
                    if builder and builder[0] is machine:
                        self._builders[key] = None
                return _YES
        raise ProtocolError("an unknown request for the cache")

    def _setback(self, machine: Machine, kind: str) -> Answer:
        self._setbacks.setdefault(kind, set()).add(machine)
        return _NO

    def _get(self, store: Store, machine: Machine, request: cache.Get) -> tuple[Answer, bytes]:
        entry, pack = _name(request["entry"], _ENTRY), _name(request["pack"], _PACK)
        size = whole(request["size"], MAX_CHUNK_BYTES)
        if not self._may_transfer(machine, size):
            return self._setback(machine, "limit"), b""
        data = store.read(entry, pack, whole(request["offset"], MAX_ENTRY_BYTES), size)
        self._sent += len(data)
        return _YES, data

    def _begin(self, store: Store, machine: Machine, request: cache.Begin) -> Answer:
        self._drop_upload(machine)
        entry, digest = _name(request["entry"], _ENTRY), _name(request["digest"], _DIGEST)
        parents = each(request["parents"], lambda pack: _name(pack, _PACK))
        size, replaces = whole(request["size"], 1 << 40, 1), expect(request["replaces"], bool)
        arriving = {
            (upload.request["entry"], upload.request["digest"])
            for sender, upload in self._uploads.items()
            if sender.is_wanted
        }
        if (entry, digest) in self._stored | arriving or not store.has(entry, parents):
            return _NO
        self._packs_of[machine] += 1
        self._bytes_of[machine] += size
        is_too_much = self._bytes_of[machine] > _MOST_BYTES_PER_MACHINE or size > MAX_ENTRY_BYTES
        if is_too_much or self._packs_of[machine] > _MOST_PACKS_PER_MACHINE:
            return self._setback(machine, "large")
        if not (replaces or store.has_room(entry, size)):
            # Much of it is likely of no use any more. The next run fills it anew.
            store.discard(entry)
            return self._setback(machine, "large")
        self._uploads[machine] = _Upload(request, store.new_draft())
        return _YES

    def _put(self, store: Store, machine: Machine, request: cache.Put) -> Answer:
        data = base64.b64decode(expect(request["data"], str), validate=True)
        upload = self._uploads.get(machine)
        if not upload or upload.received + len(data) > upload.request["size"]:
            raise ProtocolError("more for the cache than it announced")
        # In base64.
        if not self._may_transfer(machine, len(data) * 4 // 3):
            self._drop_upload(machine)
            return self._setback(machine, "limit")
        with upload.draft.open("ab") as file:
            upload.received += file.write(data)
        begin = upload.request
        if upload.received == begin["size"]:
            store.add(begin["entry"], upload.draft, begin["replaces"], begin["parents"])
            del self._uploads[machine]
            self._stored.add((begin["entry"], begin["digest"]))
            self._added += upload.received
        return _YES

    def _drop_upload(self, machine: Machine) -> None:
        if upload := self._uploads.pop(machine, None):
            with contextlib.suppress(OSError):
                upload.draft.unlink()

    def _claim(self, machine: Machine, request: cache.Claim) -> Answer:
        key, cores = _name(request["key"], _DIGEST), whole(request["cores"], 1 << 20)
        if key not in self._builders and len(self._builders) >= 1000:
            raise ProtocolError("claims to too many builds")
        builder = self._builders.setdefault(key, (machine, cores))
        if builder and (not builder[0].is_wanted or cores > _OVERTAKES_AT * builder[1]):
            builder = self._builders[key] = (machine, cores)
        return Answer(ok=not builder or builder[0] is machine)

    def _report(self, machine: Machine, request: cache.Report) -> Answer:
        compiled, saved = (whole(request[name], _LONGEST_RUN_S) for name in ("compiled", "saved"))
        self._reports[machine] = compiled, saved
        for kind in each(request["setbacks"], lambda kind: one_of(kind, get_args(cache.Setback))):
            self._setback(machine, kind)
        return _YES

    def close(self) -> list[Notice]:
        """Returns what the user should know."""
        for machine in list(self._uploads):
            self._drop_upload(machine)
        if not self._store:
            return self._advice()
        with contextlib.suppress(OSError):
            self._store.prune()
        warnings = [
            _SETBACKS[kind].format(count(len(machines), "machine"))
            for kind, machines in self._setbacks.items()
        ]
        if self._trouble:
            warnings.append(f"The cache on this computer could not be used: {self._trouble}")
        notices = [Notice(text, warning=True) for text in warnings]
        return [*notices, Notice(self._summary())] if self._reports else notices

    def _summary(self) -> str:
        saved = sum(seconds for _, seconds in self._reports.values())
        parts = [f"saved about {format_duration(saved)} of compiling"] if saved else []
        parts.append(f"sent {_megabytes(self._sent)}" if self._sent else "had nothing to send")
        parts.append(f"stored {_megabytes(self._added) if self._added else 'nothing new'}")
        return f"The cache {', '.join(parts[:-1])} and {parts[-1]}."

    def _advice(self) -> list[Notice]:
        seconds = [compiled for compiled, _ in self._reports.values()]
        if max(seconds, default=0) < _LONG_COMPILING_S:
            return []
        text = (
            f"The machines spent about {format_duration(sum(seconds))} compiling. "
            "--remote-gpu-cache=compile,build carries that work from run to run."
        )
        return [Notice(text)]
