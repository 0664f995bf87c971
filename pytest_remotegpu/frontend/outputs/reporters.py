"""What pytest-html and pytest-json-report get from the machines: data, and never markup."""

from __future__ import annotations

import base64
import contextlib
import html
import json
import re
from typing import Any

import pytest

from ...core.records import Report

# No SVG, which can hold a script.
_MEDIA = {
    "image": {"image/png": "png", "image/jpeg": "jpg", "image/gif": "gif", "image/webp": "webp"},
    "video": {"video/mp4": "mp4", "video/webm": "webm"},
}
_UNREADABLE = {"content": "This extra was left out: it is too large, or cannot be read."}

# Reporters that work on this side, by the option that turns each on, with what keeps it from
# writing on the machines too. pytest-json-report stays on there, to gather its metadata.
_REPORTERS: dict[str, dict[str, object]] = {
    "htmlpath": {"htmlpath": None},
    "report_log": {"report_log": None},
    "json_report": {"json_report": True, "json_report_file": None, "json_report_verbosity": 0},
}


def overrides_for_reporters(option: object) -> dict[str, object]:
    """The job's `reporters`, from the options of the pytest here."""
    active = (each for name, each in _REPORTERS.items() if getattr(option, name, None))
    return {name: value for overrides in active for name, value in overrides.items()}


def reporter_attributes(report: Report) -> dict[str, Any]:
    """The attributes that those plugins look for on a test's report."""
    attributes: dict[str, Any] = {}
    if report.extras:
        attributes["extras"] = [_html_extra(json.loads(each)) for each in report.extras]
    if report.details and isinstance(details := json.loads(report.details), dict):
        wanted = {key: details.get(key) for key in (report.when, "metadata")}
        attributes["_json_report_extra"] = {k: v for k, v in wanted.items() if isinstance(v, dict)}
    return attributes


def _html_extra(given: object) -> dict[str, object]:
    """pytest-html puts every field into its page, or into a file's name, as it is."""
    fields = given if isinstance(given, dict) else _UNREADABLE
    name, kind, mime_type, text = (
        str(fields.get(key) or "").encode(errors="replace").decode()
        for key in ("name", "format_type", "mime_type", "content")
    )

    def extra(kind: str, content: object, mime_type: str, extension: str) -> dict[str, object]:
        return {
            "name": html.escape(name or "Text"),
            "format_type": kind,
            "content": content,
            "mime_type": mime_type,
            "extension": extension,
        }

    if kind == "json":
        return extra(kind, fields.get("content"), "application/json", "json")
    if kind == "html":
        return extra(kind, f"<pre>{html.escape(text)}</pre>", "", "")
    if kind in ("url", *_MEDIA) and re.match("(?i)https?://", text):
        return extra("url", html.escape(text), "", "")
    if extension := _MEDIA.get(kind, {}).get(mime_type):
        with contextlib.suppress(ValueError):
            base64.b64decode(text, validate=True)
            return extra(kind, text, mime_type, extension)
    # The file is named after its test, and pytest would run a `test*.txt` as a doctest.
    return extra("text", text, "text/plain", "text")


def adapt_reporters(config: pytest.Config) -> None:
    config.pluginmanager.register(_EscapedIds())
    # pytest-github-actions-annotate-failures. Our own annotations take the place of its.
    for name in ("annotate_errors", "annotate_warnings"):
        config.pluginmanager.set_blocked(name)


class _EscapedIds:
    """A pytest plugin. pytest-html would take the markup in a test's id for its own."""

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_html_results_table_row(self, report: pytest.TestReport, cells: list[Any]) -> None:
        for index, cell in enumerate(cells):
            if found := re.fullmatch(r'(?s)(<td class="col-testId">)(.*)</td>', str(cell)):
                cells[index] = f"{found[1]}{html.escape(found[2], quote=False)}</td>"
