"""Where the account's keys are kept, and what to say when Vast refuses one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import KeyRefused, UsageError
from ...settings import read_text
from ..http import Answer, checked_key
from . import KEY_VARIABLES

_BAD_KEY = re.compile("auth_error|invalid user key|requires login", re.IGNORECASE)
_NO_SESSION = re.compile("two factor|session expired", re.IGNORECASE)


@dataclass(frozen=True)
class Key:
    text: str = field(repr=False)
    place: str


def find_keys() -> list[Key]:
    """In the order in which they are tried. Only the first must be readable."""
    keys: list[Key] = []
    for place in _places():
        try:
            text = os.environ.get(place, "") if isinstance(place, str) else read_text(place)
            key = checked_key(text, str(place))
        except (OSError, UsageError) as error:
            if keys:
                continue
            raise UsageError(f"The Vast key cannot be read: {error}") from None
        if key and all(key != each.text for each in keys):
            keys.append(Key(key, str(place)))
    return keys


def _places() -> Iterator[str | Path]:
    """The files are those of Vast's command line. `vast_tfa_key` is a two-factor session's."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vastai")
    files = (config / "vast_tfa_key", config / "vast_api_key", Path.home() / ".vast_api_key")
    yield from KEY_VARIABLES
    yield from filter(Path.is_file, files)


def succeeded(answer: Answer) -> bool:
    return answer.status == 200 and answer.data.get("success") is not False


def lacks_session(answer: Answer) -> bool:
    """Whether the key is refused for want of a two-factor session, so another key may work."""
    return not succeeded(answer) and bool(_NO_SESSION.search(answer.message))


def raise_if_refused(answer: Answer, key: Key | None) -> None:
    """A refusal can be a 404, which must never be read as "gone" or "taken"."""
    if lacks_session(answer):
        advice = (
            "The account uses two-factor login. Run `vastai tfa login`, or use a key that you "
            "have made while logged in that way, as CI must"
        )
    elif answer.status == 401 or (not succeeded(answer) and _BAD_KEY.search(answer.message)):
        advice = "Make a new key, with the rights listed in docs/security.md"
    else:
        return
    which = f"the key from {key.place}" if key else "a request without a key"
    raise KeyRefused(f"Vast refused {which} ({answer.message}). {advice}")
