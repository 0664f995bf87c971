"""Parsers for the values of settings. Each raises ValueError with what it expected."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Callable
from typing import Literal

_NUMBER = r"(\d+\.?\d*|\.\d+)(e-?\d+)?"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_GIGABYTES = {"": 1, "k": 1e-6, "m": 1e-3, "g": 1, "t": 1e3}
_GPU_VENDORS = ("nvidia", "geforce", "tesla", "quadro")
_GPU_FORM_FACTOR = r"(sxm\d?|pcie|nvl|hbm\d\w?)*"
# NVIDIA's words, and the short forms in which Vast lists them.
_GPU_WORDS = {
    "tisuper": "sti",
    "super": "s",
    "qrtx": "rtx",
    "workstation": "ws",
    "server": "s",
    **dict.fromkeys(("blackwell", "generation", "edition"), ""),
}


def _scalar(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise ValueError("expected one text or number")
    return str(value).strip()


def _positive(amount: float, expected: str) -> float:
    if not 0 < amount < 1e9 or not math.isfinite(amount):
        raise ValueError(f"expected {expected}")
    return amount


def text(value: object) -> str:
    if "\0" in _scalar(value):
        raise ValueError("expected text without a NUL character")
    return _scalar(value)


def lower(value: object) -> str:
    return text(value).lower()


def python(value: object) -> str:
    """A version or a path."""
    if isinstance(value, float):
        raise ValueError('expected it in quotes: as a number, 3.10 would read as "3.1"')
    return text(value)


def duration(value: object) -> float:
    """Seconds."""
    expected = "a time above zero, such as 90, 90s, 5m or 1h"
    spelled = _scalar(value).lower()
    part = rf"({_NUMBER}) *(ms|sec|min|s|m|h|d|$) *"
    if len(spelled) > 40 or not re.fullmatch(f"({part})+", spelled, re.ASCII):
        raise ValueError(f"expected {expected}")
    parts = re.findall(part, spelled)
    return _positive(sum(float(found[0]) * _SECONDS[found[-1]] for found in parts), expected)


def money(value: object) -> float:
    expected = "dollars above zero, such as 0.5 or '$0.50'"
    found = re.fullmatch(rf"\$? *({_NUMBER})", _scalar(value), re.ASCII)
    return _positive(float(found[1]) if found else 0, expected)


def size(value: object) -> float:
    """Gigabytes. GB and GiB are one unit here, since a card sold as 24 GB has 24 GiB."""
    expected = "a size above zero, such as 8, 8GB or 500MB"
    found = re.fullmatch(rf"({_NUMBER}) *(?:([kmgt])(?:i?b)?)?", _scalar(value).lower(), re.ASCII)
    return _positive(float(found[1]) * _GIGABYTES[found[4] or ""] if found else 0, expected)


def version(value: object) -> float:
    found = re.fullmatch(r"(\d{1,2}(\.\d)?)(\.\d+)?", _scalar(value), re.ASCII)
    return _positive(float(found[1]) if found else 0, "a version such as 8.9 or 12.4")


def bounded_int(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        spelled = _scalar(value)
        if not re.fullmatch(r"[0-9]{1,9}", spelled) or not least <= int(spelled) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(spelled)

    return parse


def shards(value: object) -> int | None:
    try:
        return None if _scalar(value).lower() == "auto" else bounded_int(1, 64)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def workers(value: object) -> int:
    """0 for auto, which pytest-xdist also calls logical."""
    try:
        return 0 if _scalar(value).lower() in ("auto", "logical") else bounded_int(1, 64)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def gpus_per_worker(value: object) -> int | Literal["all"]:
    try:
        return "all" if _scalar(value).lower() == "all" else bounded_int(1, 16)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or all") from None


def choice(*allowed: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if _scalar(value).lower() not in allowed:
            raise ValueError(f"expected one of {', '.join(allowed)}")
        return _scalar(value).lower()

    return parse


def flag(value: object) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in ("1", "true", "yes", "on", "0", "false", "no", "off", ""):
        raise ValueError("expected true or false")
    return spelled in ("1", "true", "yes", "on")


def lines(value: object) -> tuple[str, ...]:
    """A repeatable setting: a list, or text with one value on each line."""
    if isinstance(value, (list, tuple)):
        return tuple(filter(None, map(text, value)))
    return tuple(filter(None, map(str.strip, text(value).splitlines())))


def names(value: object) -> tuple[str, ...]:
    return tuple(name.strip() for line in lines(value) for name in line.split(",") if name.strip())


def caches(value: object) -> tuple[str, ...]:
    found = []
    for name in names(value):
        folder = posixpath.normpath(name)
        if name.lower() in ("compile", "build"):
            found.append(name.lower())
        elif name.lower() in ("none", "off"):
            continue
        elif "/" not in name or "$" in name:
            raise ValueError("expected compile, build, or a folder such as ~/weights or ./data")
        elif not folder.strip("~./") or folder in ("/root", "/home", "/tmp", "/usr"):
            raise ValueError("expected a folder of its own, such as ~/weights or ./data")
        else:
            found.append(folder if folder.startswith(("~/", "/", "../")) else f"./{folder}")
    return tuple(dict.fromkeys(found))


def packages(value: object) -> tuple[str, ...]:
    """Commas part packages too, but not those in `a>=1,<2` or `a[b,c]`."""
    parts = (re.split(r",\s*(?=[A-Za-z][^\[\]]*(?:\[|$))", line) for line in lines(value))
    found = tuple(filter(None, (part.strip(" ,") for each in parts for part in each)))
    if any(package.startswith("-") for package in found):
        raise ValueError("expected a package; pip's options belong in `install` or `env`")
    return found


def variables(value: object) -> tuple[str, ...]:
    entries = [each for line in lines(value) for each in ([line] if "=" in line else names(line))]
    if not all(re.match(r"[A-Za-z_][A-Za-z0-9_]*(=|\Z)", entry) for entry in entries):
        raise ValueError("expected NAME or NAME=VALUE")
    return tuple(entries)


def gpu_key(name: str) -> str:
    """A GPU's name without case, spaces, dashes, underscores or a vendor prefix."""
    key = re.sub(r"[\s_-]", "", name.lower())
    for vendor in _GPU_VENDORS:
        key = key.removeprefix(vendor)
    for long, short in _GPU_WORDS.items():
        key = key.replace(long, short)
    return key


def without_memory(name: str) -> tuple[str, float | None]:
    """Splits `A100-80GB` into the model and its memory in GB."""
    found = re.search(r"(?i)[\s_-]*(\d\d|(?<!\d)\d{1,3})\s?gb", name)
    return (name.replace(found[0], ""), float(found[1])) if found else (name, None)


def gpu_matches(wanted: str, offered: str, vram_gb: float = 0) -> bool:
    """`A100` matches `A100 SXM4`, and `4090` matches `RTX 4090`, but not `RTX 4090D`.

    `A100-80GB` matches only if the offered name, or else `vram_gb`, shows about that memory.
    """
    (model, memory), (offered, stated) = without_memory(wanted), without_memory(offered)
    if memory and not math.isclose(memory, stated or vram_gb, rel_tol=0.12):
        return False
    key = gpu_key(model)
    edition = "(ws|s|maxq)*" if "pro" in key else ""
    pattern = f"(rtx|gtx)?{re.escape(key)}{edition}{_GPU_FORM_FACTOR}"
    return bool(re.fullmatch(pattern, gpu_key(offered)))
