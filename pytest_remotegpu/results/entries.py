"""What an entry of a run report's `tests` says. A JUnit file is read into the same form."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..values import gpu_key

Report = Mapping[str, Any]
Entry = Mapping[str, Any]

OUTCOMES = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
# Of the run report's format.
VERSION = 1
FAILING = ("failed", "error")
NOT_RUN = "not run"


def did_not_run(entry: Entry) -> bool:
    return str(entry.get("cause") or "").startswith(NOT_RUN)


def is_whole_file(entry: Entry) -> bool:
    """Whether it stands for a file or class, whose own tests may have no entries."""
    return bool(entry.get("whole_file", "::" not in entry["nodeid"]))


def is_own_result(entry: Entry) -> bool:
    """Whether a test ran and gave this result itself."""
    return not (entry.get("cause") or is_whole_file(entry))


def outcome_word(entry: Entry) -> str:
    return NOT_RUN if did_not_run(entry) else str(entry["outcome"])


def label(entry: Entry) -> str:
    return f"{entry['nodeid']} [{entry['model']}]" if entry.get("model") else str(entry["nodeid"])


@lru_cache(maxsize=256)
def card(name: str | None) -> str:
    """Equal for two spellings of one GPU model, and empty for none."""
    return gpu_key(name or "")


def dotted(nodeid: str) -> str:
    """A node id as JUnit spells it, with the class name and the name joined."""
    path, separator, rest = nodeid.partition("::")
    names, bracket, parameters = rest.partition("[")
    module = path.replace("/", ".").removesuffix(".py")
    return f"{module}.{names.replace('::', '.')}{bracket}{parameters}" if separator else module


def parents(name: str) -> list[str]:
    """The dotted names of the folders, file and classes that may hold this test."""
    parts = name.partition("[")[0].split(".", 64)
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def message_of(entry: Entry) -> str:
    return str(entry.get("message") or entry.get("cause") or entry["outcome"])
