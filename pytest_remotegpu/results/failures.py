"""Kinds of failure. A failure in a baseline excuses only failures of the same kind.

The kind is the phase that raised (`setup`, `call` or `teardown`), or `crash` or `timeout` if the
test did not end by itself. One test can have several, as when it fails and its fixture then raises.
"""

from __future__ import annotations

import re

from .model import Entry

# Setup or teardown, in a file that does not say which.
FIXTURE = "fixture"
_MAY_BE = {FIXTURE: ("setup", "teardown"), "setup": (FIXTURE,), "teardown": (FIXTURE,)}
# Our own messages, and those of pytest-timeout, pytest-xdist and pytest-forked.
_TIMEOUT = re.compile(r"the test process hit the test-timeout|Failed: Timeout \(?>")
_CRASH = re.compile(r"the test process |worker '\w+' crashed|\S+ running the test CRASHED")


def kind_of(phase: str, message: str) -> str:
    if _TIMEOUT.match(message):
        return "timeout"
    if _CRASH.match(message):
        return "crash"
    return phase if phase in ("setup", "teardown", FIXTURE) else "call"


def kinds_of(entry: Entry) -> list[str]:
    """The kinds of a failing entry. The first release's reports show only the first failure."""
    phase = "call" if entry["outcome"] == "failed" else FIXTURE
    return entry.get("failure_kinds") or [kind_of(phase, entry.get("message") or "")]


def new_kinds(old: Entry, new: Entry) -> list[str]:
    """The kinds of failure that `new` has and `old` had not. Both are failing entries."""
    before, after = kinds_of(old), kinds_of(new)
    unmatched = [kind for kind in before if kind not in after]
    found = []
    for kind in (kind for kind in after if kind not in before):
        # An unknown phase stands for one of the two, and never for both.
        if match := next((each for each in unmatched if each in _MAY_BE.get(kind, ())), None):
            unmatched.remove(match)
        else:
            found.append(kind)
    return found
