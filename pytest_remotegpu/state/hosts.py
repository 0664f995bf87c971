"""The history of hosts: one file of JSON lines in the user's cache, shared by all projects.

Runs only append to it, so they need no lock. It only guides the choice of offers, so a line that
cannot be read is skipped, and a failure to write is ignored.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.fleet.machine import Machine
from ..core.fleet.reputation import FAILED, SLOW, WORKED, HostOutcome, apply_history, host_outcomes
from ..core.model import Offer
from ..paths import cache_folder, write_whole
from ..providers.base import Provider

_VERSION = 1
# Past this size the older half is dropped. It holds some 2,000 rentals.
_LARGEST = 1 << 18


def hosts_file() -> Path:
    return cache_folder() / "hosts.jsonl"


def _digest(text: str | None) -> str:
    """Only a hash is stored, since the name of an image or an endpoint may be private."""
    return hashlib.sha256((text or "").encode(errors="replace")).hexdigest()[:12]


def _tail(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        return file.read(size)


def _read(account: str) -> Iterator[HostOutcome]:
    with contextlib.suppress(OSError, RuntimeError):
        for line in _tail(hosts_file(), _LARGEST).splitlines():
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                entry = json.loads(line)
                ours = (entry["version"], entry["account"]) == (_VERSION, account)
                if ours and entry["outcome"] in (WORKED, SLOW, FAILED) and 0 < entry["at"] < 1e11:
                    yield HostOutcome(
                        str(entry["host"]), entry["at"], entry["outcome"], entry["image"]
                    )


def with_history(offers: list[Offer], provider: Provider) -> list[Offer]:
    if not any(offer.boot_s for offer in offers):
        return offers
    history = _read(_digest(provider.account))
    return apply_history(offers, history, _digest(provider.image), provider.now())


def remember_hosts(machines: Sequence[Machine], provider: Provider) -> None:
    header = {"version": _VERSION, "account": _digest(provider.account)}
    lines = [
        json.dumps({**header, **outcome._asdict(), "at": round(outcome.at)})
        for outcome in host_outcomes(machines, _digest(provider.image))
    ]
    if not lines:
        return
    with contextlib.suppress(OSError, RuntimeError):
        path = hosts_file()
        path.parent.mkdir(parents=True, exist_ok=True)
        if _tail(path, 1) not in (b"", b"\n"):
            lines.insert(0, "")
        with path.open("ab", buffering=0) as file:
            file.write("\n".join([*lines, ""]).encode())
        if path.stat().st_size > _LARGEST:
            write_whole(path, _tail(path, _LARGEST // 2).partition(b"\n")[2])
