"""Kinds of failure. A failure in a baseline excuses only failures of the same kind.

The kind is the phase that raised (`setup`, `call` or `teardown`), or `crash` or `timeout` if the
test did not end by itself. One test can have several, as when it fails and its fixture then raises.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..core.records import Report
from .model import Entry

# Setup or teardown, in a file that does not say which.
FIXTURE = "fixture"
_MAY_BE = {FIXTURE: ("setup", "teardown"), "setup": (FIXTURE,), "teardown": (FIXTURE,)}
# Our own messages, and those of pytest-timeout, pytest-xdist and pytest-forked.
_TIMEOUT = re.compile(r"the test process hit the test-timeout|Failed: Timeout \(?>")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
_LONGEST_NAME = 300
_CRASH = re.compile(r"the test process |worker '\w+' crashed|\S+ running the test CRASHED")


def kind_of(phase: str, message: str) -> str:
    if _TIMEOUT.match(message):
        return "timeout"
    if _CRASH.match(message):
        return "crash"
    return phase if phase in ("setup", "teardown", FIXTURE) else "call"


def ways_of_failing(reports: Sequence[Report]) -> dict[str, Any]:
    """The fields of a test's entry by which a baseline knows its failure."""
    failed = [each for each in reports if each.outcome == "failed"]
    kinds = [kind_of(each.when, each.crash[2] if each.crash else "") for each in failed]
    # pytest fails a test for its subtests too, but then no exception is behind that.
    subtests = [
        _ADDRESS.sub("0x", each.subtest or "")[:_LONGEST_NAME]
        for each, kind in zip(failed, kinds, strict=True)
        if kind == "call" and (each.subtest or each.crash)
    ]
    fields = {"failure_kinds": list(dict.fromkeys(kinds)), "failed_subtests": subtests}
    return {name: value for name, value in fields.items() if value}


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
    # JUnit and the first release's reports do not say which subtests failed.
    if "call" not in found and (known := old.get("failed_subtests")):
        added = Counter(new.get("failed_subtests") or ()) - Counter(known)
        found += dict.fromkeys("subtest" if name else "call" for name in added)
    return found
