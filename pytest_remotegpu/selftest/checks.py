"""What we assume, by name, and what a selftest can find."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

# In the order in which they are shown. docs/selftest.md has the same table.
ASSUMPTIONS = {
    "access": "The provider accepts the key, and lists the account's machines",
    "clock": "Its replies carry a Date header, by which machines keep their deadline",
    "offers": "It has a machine that fits the settings",
    "create": "It accepts our request for a machine",
    "size": "The largest request of the logs link is accepted, and arrives whole",
    "listing": "A new machine is listed within a minute, with its exact label",
    "image": "The image exists, and a machine starts it within `boot-timeout`",
    "link": "The agent starts, gets the project, and its results come back",
    "route": "This SSH route lets us in",
    "proxy": "The proxy passes the HTTP link's largest request",
    "install": "The machine can install a package",
    "gpu": "The GPU passes our check, and has the memory and capability of its offer",
    "contents": "A default image has the Python, torch and nvcc that our table says",
    "kernel": "nvcc compiles a kernel that runs on this GPU",
    "crash": "A test that crashes its process fails, and the machine goes on",
    "log": "The log keeps enough lines, of enough length, for our frames",
    "account-key": "No account key is among the machine's variables",
    "watchdog": "The watchdog runs, and a key that it needs may read its own machine",
    "self-destruct": "The machine ends itself when its lease is not renewed",
    "destroy": "A request to destroy ends the machine, and may be repeated",
    "bill": "The provider bills at most a little more than our estimate",
}


class Result(enum.Enum):
    """Of two results for one check, the earlier in this list counts."""

    FAIL = "fail"
    PASS = "pass"
    NOT_APPLICABLE = "n/a"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Check:
    # A key of `ASSUMPTIONS`. One that is checked per link or route has a suffix, as in `link:ssh`.
    name: str
    result: Result
    evidence: str

    @classmethod
    def judged(cls, name: str, holds: bool, evidence: str) -> Check:
        return cls(name, Result.PASS if holds else Result.FAIL, evidence)

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def merged(checks: Iterable[Check]) -> list[Check]:
    """One for each name, in the order of the table. Several trials may have made the same check."""
    by_name: dict[str, list[Check]] = {}
    for check in checks:
        by_name.setdefault(check.name, []).append(check)
    results, kinds = list(Result), list(ASSUMPTIONS)
    best = (min(same, key=lambda each: results.index(each.result)) for same in by_name.values())
    return sorted(best, key=lambda check: kinds.index(check.kind))
