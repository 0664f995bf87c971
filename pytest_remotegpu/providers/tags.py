"""Our label as key-value tags, for services that allow only 100 of `[A-Za-z0-9_-]` in each."""

from __future__ import annotations

import base64
import itertools
import re
from collections.abc import Mapping

_LONGEST = 100
_NAME = "remotegpu-label"
_TEXT = "remotegpu-text-{}"


def tags_of(label: str) -> dict[str, str]:
    """The part that names the machine stays readable; the user's own text is encoded."""
    name, _, text = label.partition(" ")
    encoded = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    pieces = re.findall(f".{{1,{_LONGEST}}}", encoded)
    return {_NAME: name, **{_TEXT.format(index): piece for index, piece in enumerate(pieces)}}


def label_of(tags: Mapping[str, object]) -> str:
    """Empty for a machine without our tags."""
    name = tags.get(_NAME)
    if not isinstance(name, str):
        return ""
    pieces = (tags.get(_TEXT.format(index)) for index in itertools.count())
    encoded = "".join(map(str, itertools.takewhile(bool, pieces)))
    try:
        text = base64.urlsafe_b64decode(encoded + "==").decode()
    except ValueError:
        text = ""  # The name alone shows that the machine is ours.
    return f"{name} {text}" if text else name
