"""The lines that say which files have come back from the machines, and which have not."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from ...core.model import Notice
from ...engine.events import Ended
from ...text import abbreviate, count

_MOST_REFUSED = 20
_MOST_PATTERNS = 5
_SNAPSHOT_FOLDERS = ("__snapshots__", ".inline-snapshot", "__inline_snapshot__")


def patterns_for(names: Iterable[str]) -> list[str]:
    """Few patterns that match these files, and little else."""

    def escaped(path: object) -> str:
        return re.sub(r"[][*?]| $", r"\\\g<0>", str(path))

    groups: defaultdict[str, list[str]] = defaultdict(list)
    for path in map(PurePosixPath, names):
        if folder := next((part for part in path.parts[:-1] if part in _SNAPSHOT_FOLDERS), None):
            groups[f"{folder}/"].append(f"{folder}/")
        else:
            alike = PurePosixPath("/", escaped(path.parent), f"*{escaped(path.suffix)}")
            groups[str(alike)].append(f"/{escaped(path)}")
    patterns: list[str] = []
    for pattern, exact in groups.items():
        # A pattern for all Python files, or for all of a folder, would let in too much.
        is_narrow = len(exact) > 2 and not pattern.endswith(("*", ".py"))
        patterns += [pattern] if is_narrow else dict.fromkeys(exact)
    return patterns


def file_notices(ended: Ended, root: Path, here: Path, patterns: Sequence[str]) -> Iterator[Notice]:
    """`patterns` are those that `sync-back` has now."""

    def shown(path: str | Path) -> str:
        return os.path.relpath(root / path, here)

    synced = ended.synced
    for what in ("created", "changed", "deleted"):
        if names := [shown(name) for name in getattr(synced, what)]:
            yield Notice(f"{count(len(names), 'file')} {what} here: {abbreviate(names)}")
    for each in synced.refused[:_MOST_REFUSED]:
        copies = f" See {abbreviate([*map(shown, each.copies)])}" if each.copies else ""
        text = f"{shown(each.name)} was not brought back: {each.reason}.{copies}"
        yield Notice(text, warning=True)
    if more := len(synced.refused[_MOST_REFUSED:]):
        yield Notice(f"The same goes for {count(more, 'more file')}.", warning=True)
    if names := [shown(name) for name in synced.left_behind]:
        wanted = [*patterns, *patterns_for(synced.left_behind)[:_MOST_PATTERNS]]
        text = (
            f"Changes to {count(len(names), 'file')} stayed on the machines: {abbreviate(names)}\n"
            f"To bring them back, write under [tool.remotegpu] and run again:\n"
            f"    sync-back = {json.dumps(wanted, ensure_ascii=False)}"
        )
        yield Notice(text, warning=True)
    for pattern in ended.unmatched_artifacts:
        yield Notice(f"No file came back for {pattern} in `artifacts`.", warning=True)
