"""Adds to a report what pytest-html and pytest-json-report will want on the controller."""

from __future__ import annotations

from json import dumps
from typing import Any

from ...protocol.events import Report
from . import compat
from .serialize import MOST_PARTS, text_of


def _as_json(value: object) -> str:
    def convert(odd: object) -> str:
        return odd.decode(errors="replace") if isinstance(odd, bytes) else text_of(odd)

    return dumps(value, default=convert, skipkeys=True)


def add_reporter_data(data: Report, report: Any) -> None:
    if extras := getattr(report, "extras", None):
        data["extras"] = [*map(_as_json, extras[:MOST_PARTS])]
    if details := compat.json_report_details(report):
        data["details"] = _as_json({key: details.get(key, {}) for key in (report.when, "metadata")})
        if report.when == "setup":
            data["keywords"] = [*map(text_of, report.keywords)][:MOST_PARTS]
