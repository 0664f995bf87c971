"""The inputs of action.yml, which arrive as `INPUT_*` variables."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import values
from ...errors import UsageError
from ...options import SETTINGS, destination

AUTOMATIC = "auto"


def _variable(name: str) -> str:
    return f"INPUT_{name.upper().replace('-', '_')}"


def given(name: str) -> str:
    return os.environ.get(_variable(name), "").strip()


def take_secret(name: str) -> str:
    """Remove an input from the environment, so that no child process inherits it."""
    return os.environ.pop(_variable(name), "").strip()


def _parsed(name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(given(name))
    except ValueError as error:
        raise UsageError(f"Bad value for the input `{name}`: {error}.") from None


def _arguments(text: str) -> list[str]:
    """Split as a shell would, with nothing expanded or run."""
    return shlex.split(re.sub("\r\n?", "\n", text).replace("\\\n", ""))


def flag(name: str) -> bool:
    return bool(_parsed(name, values.flag))


def trusted() -> bool | None:
    """None for `auto`."""
    return None if given("trusted").lower() in ("", AUTOMATIC) else flag("trusted")


def pull_request() -> int | None:
    def parse(text: str) -> int | None:
        return values.bounded_int(1, 999_999_999)(text.removeprefix("#")) if text else None

    number: int | None = _parsed("pull-request", parse)
    return number


def skips_without_key() -> bool:
    choice = _parsed("if-no-key", lambda text: values.choice("fail", "skip")(text or "fail"))
    return bool(choice == "skip")


@dataclass(frozen=True)
class Inputs:
    args: list[str]
    # The inputs that are settings, as their variables.
    variables: dict[str, str]
    keeps_baseline: bool
    accepts_regressions: bool


def read_inputs(folder: Path) -> Inputs:
    """Check the inputs of `prepare`. `folder` is the working directory."""
    if not os.path.isdir(folder):
        raise UsageError(f"The input `working-directory` is not a folder: {folder}")
    if not any(folder.iterdir()):
        raise UsageError(f"{folder} is empty. Put actions/checkout before this step.")
    variables = {destination(name).upper(): given(name) for name in SETTINGS if given(name)}
    keeps_baseline = given("baseline").lower() == AUTOMATIC
    accepts = flag("accept-regressions")
    if accepts and not keeps_baseline:
        raise UsageError(f"`accept-regressions` needs `baseline: {AUTOMATIC}`. Add that.")
    skips_without_key()
    return Inputs(_parsed("args", _arguments), variables, keeps_baseline, accepts)
