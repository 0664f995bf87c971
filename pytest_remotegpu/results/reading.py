"""Reads a run report or a JUnit file, which may come from anywhere, and checks its form."""

from __future__ import annotations

import codecs
import functools
import json
import re
from pathlib import Path
from typing import Any, cast, get_args, get_origin, get_type_hints, is_typeddict

from ..errors import UsageError
from .model import OUTCOMES, VERSION, VERSION_WITH_PROFILES, Report, profiles_of

_VERSIONS = (VERSION, VERSION_WITH_PROFILES)
_LARGEST = 500 << 20
_ENCODING = re.compile(rb"\s*<\?xml\s[^>]{0,100}encoding\s*=\s*[\"']([\w.-]{1,40})", re.IGNORECASE)

_WORDS = {str: "text", float: "a number", bool: "true or false", list: "a list", dict: "an object"}


def read_document(path: Path) -> str:
    """A file's text, in the encoding that its byte order mark or XML declaration gives."""
    try:
        too_large = path.stat().st_size > _LARGEST
        with path.open("rb") as file:
            # A pipe reports no size, so the read is limited too.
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


def read_results(path: Path) -> Report:
    """A run report, or a JUnit file as a report that has only `tests`."""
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
    if not isinstance(report, dict) or report.get("version") is None:
        raise UsageError(f"{path} is not a run report, such as --remote-gpu-report writes.")
    if isinstance(report["version"], (int, float)) and report["version"] not in _VERSIONS:
        raise UsageError(
            f"{path} has version {report['version']!r:.20}, and this pytest-remotegpu reads run "
            f"reports of versions {VERSION} and {VERSION_WITH_PROFILES}. If it is newer, upgrade."
        )
    try:
        _check(report, Report)
        for job in (report.get("job") or {}, *profiles_of(cast(Report, report)).values()):
            matrix = (job.get("settings") or {}).get("matrix") or []
            if not (isinstance(matrix, list) and all(isinstance(each, str) for each in matrix)):
                raise _Malformed("job.settings.matrix must be a list of texts")
        for index, entry in enumerate(report["tests"]):
            if entry["outcome"] not in OUTCOMES:
                raise _Malformed(f"tests[{index}].outcome must be one of {', '.join(OUTCOMES)}")
    except _Malformed as error:
        raise UsageError(f"{path} is a damaged run report: {str(error).lstrip('.')}.") from None
    return cast(Report, report)


class _Malformed(Exception):
    pass


@functools.cache
def _shape(annotation: Any) -> tuple[Any, Any]:
    """The JSON type that an annotation of `model` stands for, and the types of its parts."""
    if is_typeddict(annotation):
        return dict, get_type_hints(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (list, dict):
        return origin, arguments[-1]
    if origin:  # `X | None`
        return _shape(arguments[0])
    return float if annotation is int else annotation, None


def _check(value: Any, annotation: Any) -> None:
    kind, parts = _shape(annotation)
    if kind is float:
        fits = type(value) in (int, float) and -1e15 < value < 1e15
    else:
        fits = kind is Any or isinstance(value, kind)
    if not fits:
        raise _Malformed(f" must be {_WORDS[kind]}")
    key: Any = None
    try:
        if isinstance(parts, dict):
            for key in annotation.__required_keys__:
                if value.get(key) is None:
                    raise _Malformed(" is missing")
            for key, each in value.items():
                if each is not None and key in parts:
                    _check(each, parts[key])
        elif parts:
            for key in range(len(value)) if kind is list else value:
                _check(value[key], parts)
    except _Malformed as error:
        raise _Malformed(f"[{key}]{error}" if kind is list else f".{key:.80}{error}") from None
