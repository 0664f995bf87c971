"""The runner's interface to a step: workflow commands, outputs and the summary file."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping

from ..results.tables import without_colour
from ..text import make_safe

LARGEST_SUMMARY = 1 << 20
_LONGEST_MESSAGE = 4000
_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


def plain(text: str, limit: int) -> str:
    """Without colours or control characters, and without its middle if it is too long."""
    text = without_colour(make_safe(text))
    if len(text) <= limit:
        return text
    head = limit // 3
    return f"{text[:head]} ... {text[head + 5 - limit :]}"


def command(name: str, message: str = "", **properties: object) -> str:
    pairs = ",".join(
        f"{key}={plain(str(value), 1000).translate(_IN_PROPERTIES)}"
        for key, value in properties.items()
        if value
    )
    head = f"{name} {pairs}".rstrip()
    return f"::{head}::{plain(message, _LONGEST_MESSAGE).translate(_IN_MESSAGES)}"


def _append(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8", errors="replace", newline="\n") as file:
            file.write(text)


def set_outputs(outputs: Mapping[str, object]) -> None:
    end = secrets.token_hex(16)
    for name, value in outputs.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        _append("GITHUB_OUTPUT", f"{name}<<{end}\n{text}\n{end}\n")


def room_in_summary() -> int:
    """The bytes that this step may still add. GitHub drops a larger summary whole."""
    try:
        used = os.path.getsize(os.environ.get("GITHUB_STEP_SUMMARY", ""))
    except OSError:
        used = 0
    return LARGEST_SUMMARY - used - 4


def add_summary(text: str) -> None:
    if text:
        _append("GITHUB_STEP_SUMMARY", f"\n\n{text}\n\n")
