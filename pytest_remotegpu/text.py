"""Makes a stranger's text safe to print, and numbers pleasant to read."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence

MASK = "***"
_COLOUR = r"\x1b\[[0-9;]{0,40}m"
_UNSAFE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"
_UNSAFE_BUT_COLOUR = re.compile(f"({_COLOUR})|{_UNSAFE}")
# GitHub Actions obeys `::command::` after any indentation, and `##[command]` anywhere.
_COMMAND = re.compile(r"^([^\S\n]*:):", re.MULTILINE)


def _visible(found: re.Match[str]) -> str:
    return found[1] or ascii(found[0])[1:-1]


def make_safe(text: str) -> str:
    """Show control characters, except newline, tab and colours, and defuse workflow commands."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isprintable():
        text = _UNSAFE_BUT_COLOUR.sub(_visible, text)
    if "::" in text:
        text = _COMMAND.sub(r"\1 :", text)
    return text.replace("##[", "## [")


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(make_safe(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


class Masker:
    """Replaces secrets, also as `repr` spells them and line by line."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._spellings: list[str] = []
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        spellings = set(self._spellings)
        for secret in filter(None, secrets):
            spellings |= {secret, repr(secret)[1:-1], ascii(secret)[1:-1]}
            spellings |= {line.strip() for line in secret.splitlines() if len(line.strip()) > 7}
        self._spellings = sorted(spellings, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        if self._spellings and "..." in text:
            text = "...".join(map(self._mask_ends, text.split("...")))
        return text

    def _mask_ends(self, part: str) -> str:
        """pytest shortens a long value to `head...tail`."""
        for spelling in self._spellings:
            for length in range(min(len(spelling), len(part), 400), 5, -1):
                if part.endswith(spelling[:length]):
                    part = part[:-length] + MASK
                if part.startswith(spelling[-length:]):
                    part = MASK + part[length:]
        return part


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def abbreviate(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def dollars(amount: float) -> str:
    return f"${amount:.2f}" if amount >= 0.995 or amount == round(amount, 2) else f"${amount:.3f}"


def format_duration(seconds: float) -> str:
    hours, rest = divmod(round(max(0, seconds)), 3600)
    if hours:
        return f"{hours}h{rest // 60:02d}m"
    return f"{rest // 60}m{rest % 60:02d}s" if rest >= 60 else f"{rest}s"


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), 1, 0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
