"""Joins the parts that several processes have written of one plugin's output, by its format.

The parts are a stranger's, so each function checks their shape before it relies on it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ...core.model import Variant
from ...job.output_files import Format

T = TypeVar("T")
# Contents by name within a folder. An output that is one file has one, named `WHOLE`.
Files = Mapping[str, bytes]
WHOLE = "."

# Each is far larger in memory than its two bytes of JSON.
_MOST_CONTAINERS = 5_000_000
# No name that pytest or Python would load, and none that can lead out of the folder.
_ALLURE_FILE = re.compile(
    r"[0-9a-f-]{36}-[a-z]+\.(?!py)[a-z0-9]{1,10}"
    r"|environment\.(properties|xml)|(categories|executor)\.json"
)
_IMAGE_FILE = re.compile(r"(?![.])[^/\\\x00-\x1f]{1,240}\.(png|svg|pdf|eps)")


class CannotMerge(Exception):
    """Its text completes "The file was not written:"."""


class Part(NamedTuple):
    machine: str
    # The matrix entry; empty outside a matrix.
    variant: Variant
    files: Files


def _shaped(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise CannotMerge("a part is not in the plugin's format")
    return value


def _content(part: Part) -> bytes:
    if list(part.files) != [WHOLE]:
        raise CannotMerge("a machine has a folder in its place")
    return part.files[WHOLE]


def _json(part: Part, kind: type[T]) -> T:
    text = _content(part)
    if text.count(b"[") + text.count(b"{") > _MOST_CONTAINERS:
        raise CannotMerge("a part is too large to merge")
    try:
        return _shaped(json.loads(text), kind)
    except ValueError:
        raise CannotMerge("a part is not JSON") from None


def _union(tables: Sequence[Mapping[str, T]]) -> dict[str, T]:
    union: dict[str, T] = {}
    for table in tables:
        for key, value in table.items():
            if union.setdefault(key, value) != value:
                raise CannotMerge(f"two processes disagree on {key[:200]}")
    return union


def _benchmarks(parts: Sequence[Part], order: Mapping[str, int]) -> bytes:
    documents = [_json(part, dict) for part in parts]
    # A test that has run again counts once.
    by_name: dict[str, Any] = {}
    for part, document in zip(parts, documents, strict=True):
        for entry in _shaped(document.get("benchmarks"), list):
            for key in ("name", "fullname"):
                name = _shaped(_shaped(entry, dict).get(key), str)
                entry[key] = part.variant.name(name)
            by_name[entry["fullname"]] = entry
    ordered = [by_name[name] for name in sorted(by_name, key=lambda name: order.get(name, -1))]
    return json.dumps({**documents[0], "benchmarks": ordered}, indent=4).encode()


def _features(parts: Sequence[Part]) -> bytes:
    features: dict[str, Any] = {}
    for part in parts:
        for feature in _json(part, list):
            uri = _shaped(_shaped(feature, dict).get("uri"), str)
            merged = features.setdefault(uri, {**feature, "elements": []})
            merged["elements"] += _shaped(feature.get("elements"), list)
    if len(parts) > 1:
        features = dict(sorted(features.items()))
        for feature in features.values():
            feature["elements"].sort(key=lambda each: _shaped(_shaped(each, dict).get("line"), int))
    return json.dumps(list(features.values())).encode()


def _folder(parts: Sequence[Part], allowed: re.Pattern[str]) -> Files:
    for part in parts:
        for name in part.files:
            if not allowed.fullmatch(name):
                raise CannotMerge(f"{name[:200]} is not one of the plugin's files")
    return _union([part.files for part in parts])


def _single_file(kind: Format, parts: Sequence[Part], order: Mapping[str, int]) -> bytes:
    if kind is Format.BENCHMARKS:
        return _benchmarks(parts, order)
    if kind is Format.CUCUMBER:
        return _features(parts)
    if kind is Format.HASHES:
        hashes = _union([_json(part, dict) for part in parts])
        return json.dumps(hashes, indent=2, sort_keys=len(parts) > 1).encode()
    if kind is Format.UNKNOWN and len(parts) > 1:
        raise CannotMerge(f"{len(parts)} processes wrote it, and its format is unknown")
    return b"".join(map(_content, parts))


def merge(kind: Format, parts: Sequence[Part], order: Mapping[str, int]) -> Files:
    """`parts` is not empty, and `order` has each test's place in pytest's order."""
    if kind.is_folder:
        return _folder(parts, _ALLURE_FILE if kind is Format.ALLURE else _IMAGE_FILE)
    try:
        return {WHOLE: _single_file(kind, parts, order)}
    except RecursionError:
        raise CannotMerge("a part is nested too deeply") from None
