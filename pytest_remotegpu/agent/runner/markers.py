"""What a test's markers mean for scheduling: what it needs, and which tests it is tied to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from ...protocol.ids import file_of
from ...protocol.items import DEPENDENCY, ORDER
from ...protocol.requirements import Requirements


def read_marker(item: pytest.Item) -> Requirements | None:
    """Raises ValueError if its `remote_gpu` marker cannot be read."""
    __tracebackhide__ = True
    marks = [*item.iter_markers("remote_gpu")]
    if not marks:
        return None
    given = {"vram": 0, "count": 1, "capability": 0, "exclusive": False}
    for mark in marks[::-1]:
        given.update(mark.kwargs, **{"": 0} if mark.args else {})
    text = "|".join(map(str, given.values()))
    found = re.fullmatch(
        r"(?i)(\d{1,4}(?:\.\d+)?) ?(?:gi?b?)?\|([1-9]\d?)\|"
        r"\(?(\d\d?)(?:[.,] ?(\d))?\)?\|(true|false)",
        text,
    )
    if not found:
        raise ValueError(
            'Write the marker like remote_gpu(vram=24, count=2, capability="8.9", exclusive=True).'
        )
    capability = float(f"{found[3]}.{found[4] or 0}")
    return Requirements(float(found[1]), int(found[2]), capability, found[5].lower() == "true")


def _names(value: Any) -> list[str]:
    return list(
        map(str, value if isinstance(value, (list, tuple, set)) else [value] if value else [])
    )


def _own_ties(item: pytest.Item, dist: str) -> Iterator[tuple[str, list[str]]]:
    """Each tie that its markers ask for, and the names of other tests that belong in it."""
    file = file_of(item.nodeid)
    if dist in ("loadfile", "loadscope"):
        yield (
            "scope "
            + (file if dist == "loadfile" else item.nodeid.partition("[")[0].rpartition("::")[0]),
            [],
        )
    for mark in item.iter_markers():
        options = mark.kwargs
        if mark.name == "xdist_group":
            yield f"group {mark.args[0] if mark.args else options.get('name', 'default')}", []
        elif mark.name == "dependency":
            yield DEPENDENCY + file, _names(options.get("depends"))
        elif mark.name in ("order", "run"):
            is_local = item.config.getoption("order_scope", None) in ("module", "class")
            yield (
                ORDER + file * is_local,
                _names(options.get("after")) + _names(options.get("before")),
            )


def ties_of(items: Sequence[pytest.Item], dist: str) -> dict[pytest.Item, list[str]]:
    """The keys of each test's ties. It errs towards tying too much, which only costs balance."""
    ties: defaultdict[pytest.Item, list[str]] = defaultdict(list)
    # By the name that a marker gives to another test: the ties that want that test.
    wanted: defaultdict[str, set[str]] = defaultdict(set)
    files = set()
    for item in items:
        for key, names in _own_ties(item, dist):
            ties[item].append(key)
            mark = item.get_closest_marker("dependency") if key.startswith(DEPENDENCY) else None
            if mark:
                files.add(item.path)
            is_wide = not mark or mark.kwargs.get("scope") in ("session", "package")
            for name in names:
                # The last part of an id finds the test however the rest is spelled.
                short = name.partition("[")[0].rpartition("::")[2]
                wanted[short if is_wide else f"{item.path} {short}"].add(key)
    for item in items if wanted or files else ():
        mark = item.get_closest_marker("dependency")
        names = [node.name for node in item.listchain()[1:]] + _names(
            mark and mark.kwargs.get("name")
        )
        for name in names:
            short = name.partition("[")[0].rpartition("::")[2]
            ties[item] += {*wanted.get(short, ()), *wanted.get(f"{item.path} {short}", ())}
        # A test can also name what it depends on while it runs.
        if item.path in files:
            ties[item].append("scope " + file_of(item.nodeid))
    return {item: sorted(set(keys)) for item, keys in ties.items() if keys}
