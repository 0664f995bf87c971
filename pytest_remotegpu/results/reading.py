"""Reads a run report or a JUnit file, which may come from anywhere, and checks its form."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .entries import OUTCOMES, VERSION

_LARGEST = 500 << 20
_ENCODING = re.compile(rb"\s*<\?xml\s[^>]{0,100}encoding\s*=\s*[\"']([\w.-]{1,40})", re.IGNORECASE)

# A form is a type, [the form of each item], {str: the form of each value} or {key: its form}.
# Any key may be null or absent, unless it is in _REQUIRED.
_TEST = {
    **dict.fromkeys(("nodeid", "outcome", "machine", "gpu", "model"), str),
    **dict.fromkeys(("cause", "message", "details"), str),
    **dict.fromkeys(("duration_s", "call_s", "cpu_s", "peak_memory_mb"), float),
    "failure_kinds": [str],
    "suite": str,
    "numbers": {str: object},
    "flaky": [dict.fromkeys(("machine", "gpu", "message"), str)],
}
_MACHINE = {
    **dict.fromkeys(("id", "provider", "gpu", "model", "fate"), str),
    **dict.fromkeys(("price_per_hour", "cost_usd", "started_s", "workers", "test_s"), float),
    "phases": {str: float},
}
_JOB = {
    **dict.fromkeys(
        ("folder", "root", "rootdir", "commit", "changes", "repo", "link", "image"), str
    ),
    "args": [str],
    "settings": {"matrix": [str]},
}
_CHANGE = {**dict.fromkeys(("nodeid", "model"), str), "new_kinds": [str]}
_MEASURE = {**_CHANGE, **dict.fromkeys(("before", "after", "ratio"), float)}
_REGRESSIONS = {
    "baseline": str,
    "notes": [str],
    **{name: [_CHANGE] for name in ("new_failures", "unexcused", "fixed", "still_failing")},
    **{name: [_CHANGE] for name in ("newly_skipped", "gone")},
    **{name: [_MEASURE] for name in ("slower", "hungrier")},
}
_REPORT = {
    **dict.fromkeys(("version", "exit_code", "cost_usd", "duration_s"), float),
    "job": _JOB,
    "problems": [str],
    "tests": [_TEST],
    "machines": [_MACHINE],
    "regressions": _REGRESSIONS,
}
_REQUIRED = {"version", "tests", "nodeid", "outcome", "id", "before", "after", "ratio"}
_WORDS = {str: "text", float: "a number", list: "a list", dict: "an object"}


def read_document(path: Path) -> str:
    """As people save it: with any byte order mark, or in the encoding that XML declares."""
    try:
        too_large = path.stat().st_size > _LARGEST
        with path.open("rb") as file:
            # A pipe has no size.
            data = b"" if too_large else file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if too_large or len(data) > _LARGEST:
        raise UsageError(f"{path} is larger than {_LARGEST >> 20} MB, so it is not read.")
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise UsageError(f"{path} is an archive. Unpack it, and name the file inside.")
    encoding: str = json.detect_encoding(data)
    if encoding == "utf-8":
        try:
            return data.decode()
        except UnicodeDecodeError:
            declared = _ENCODING.match(data)
            encoding = declared[1].decode() if declared else "cp1252"
    try:
        return data.decode(encoding, errors="replace").lstrip(codecs.BOM_UTF8.decode())
    except (LookupError, UnicodeError):
        raise UsageError(f"{path} is in the unknown encoding {encoding}. Use UTF-8.") from None


def is_xml(text: str) -> bool:
    return bool(re.match(r"\s*<", text))


def read_results(path: Path) -> dict[str, Any]:
    """A run report. That of a JUnit file has only `tests`, and no `version`."""
    text = read_document(path)
    if is_xml(text):
        from .junit import entries_of, parse_junit

        return {"tests": entries_of(parse_junit(text, path))}
    if not text.strip():
        raise UsageError(f"{path} is empty, where a run report or JUnit XML was expected.")
    try:
        report = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is neither a run report nor JUnit XML: {error}.") from None
    if not isinstance(report, dict) or "version" not in report:
        raise UsageError(f"{path} is not a run report, such as --remote-gpu-report writes.")
    if isinstance(report["version"], (int, float)) and report["version"] != VERSION:
        raise UsageError(
            f"{path} has version {report['version']!r:.20}, and this pytest-remotegpu reads run "
            f"reports of version {VERSION}. If it is newer, upgrade."
        )
    try:
        _check(report, _REPORT)
        for index, entry in enumerate(report["tests"]):
            if entry["outcome"] not in OUTCOMES:
                raise _Malformed(f"tests[{index}].outcome must be one of {', '.join(OUTCOMES)}")
    except _Malformed as error:
        raise UsageError(f"{path} is a damaged run report: {str(error).lstrip('.')}.") from None
    return report


class _Malformed(Exception):
    pass


def _check(value: Any, form: Any) -> None:
    kind = form if isinstance(form, type) else type(form)
    if kind is float:
        fits = type(value) in (int, float) and -1e15 < value < 1e15
    else:
        fits = isinstance(value, kind)
    if not fits:
        raise _Malformed(f" must be {_WORDS[kind]}")
    key: Any = None
    try:
        if isinstance(form, list):
            for key in range(len(value)):
                _check(value[key], form[0])
        elif isinstance(form, Mapping):
            for key in _REQUIRED.intersection(form):
                if value.get(key) is None:
                    raise _Malformed(" is missing")
            for key, each in value.items():
                if str in form or (each is not None and key in form):
                    _check(each, form.get(key) or form[str])
    except _Malformed as error:
        raise _Malformed(f"[{key}]{error}" if kind is list else f".{key:.80}{error}") from None
