"""What the fleet is compared with: the script that people write, and a planner who knows all."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from .fleet_market import DESTROY_S, INSTALL_S, LOGIN_S, REQUEST_S, Bucket, File, Host

_POLL_S = 5.0
_BOOT_PATIENCE_S = 600.0


class Outcome(NamedTuple):
    dollars: float
    seconds: float


def scripted(hosts: list[Host], suite: dict[str, File]) -> Outcome:
    """The cheapest offer for each file, replaced after an error or ten minutes of boot.

    It is a good script: it rents as fast as the rate limit allows, starts its tests from the boot
    script with no login, and destroys each machine at the first poll after its results.
    """
    offers, creates = iter(hosts), Bucket("create")
    waiting = [(REQUEST_S, name) for name in suite]
    dollars = end = 0.0
    while waiting:
        now, name = heapq.heappop(waiting)
        host, rented = next(offers), creates.take(now) + REQUEST_S
        failed = host.fault or host.boot_s > _BOOT_PATIENCE_S
        if failed:
            seconds = min(host.boot_s if host.fault == "error" else math.inf, _BOOT_PATIENCE_S)
        else:
            seconds = host.boot_s + INSTALL_S + suite[name].alone_s
        seconds = math.ceil(seconds / _POLL_S) * _POLL_S
        dollars += host.bill(seconds + DESTROY_S)
        end = max(end, rented + seconds + DESTROY_S)
        if failed:
            heapq.heappush(waiting, (rented + seconds, name))
    return Outcome(dollars, end)


def best_end(ready: Sequence[float], suite: dict[str, File]) -> float:
    """When machines that are ready at these times end, if the work divides without any loss."""
    work, ready = sum(file.alone_s for file in suite.values()), sorted(ready)
    even = min((work + sum(ready[:used])) / used for used in range(1, len(ready) + 1))
    return max(even, ready[0] + max(max(file.tests) for file in suite.values()))


def planned(hosts: list[Host], suite: dict[str, File], machines: int) -> Outcome:
    """The good hosts that boot first, out of the whole market. Only the rate limit holds it up."""
    good = sorted((host for host in hosts if not host.fault), key=lambda host: host.boot_s)
    creates = Bucket("create")
    rented = [(host, creates.take(REQUEST_S) + REQUEST_S) for host in good[:machines]]
    end = best_end([at + host.boot_s + LOGIN_S + INSTALL_S for host, at in rented], suite)
    return Outcome(sum(host.bill(end - at + DESTROY_S) for host, at in rented), end)
