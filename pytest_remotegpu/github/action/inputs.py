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

# The `baseline` that the action keeps by itself.
AUTOMATIC = "auto"
# Where `api-key` goes, by provider.
KEY_VARIABLE = {
    "vast": "VAST_API_KEY",
    "vast-serverless": "VAST_API_KEY",
    "runpod": "RUNPOD_API_KEY",
    "hf": "HF_TOKEN",
    "nvidia": "NGC_API_KEY",
}


def _variable(name: str) -> str:
    return f"INPUT_{name.upper().replace('-', '_')}"


def given(name: str) -> str:
    return os.environ.get(_variable(name), "").strip()


def take_secret(name: str) -> str:
    """No process that we start inherits it."""
    return os.environ.pop(_variable(name), "").strip()


def _parsed(name: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(given(name))
    except ValueError as error:
        raise UsageError(f"Bad value for the input `{name}`: {error}.") from None


def _arguments(text: str) -> list[str]:
    """Split as a shell would, with nothing expanded or run."""
    return shlex.split(re.sub("\r\n?", "\n", text).replace("\\\n", ""))


def wants_comment() -> bool:
    return bool(_parsed("comment", values.flag))


@dataclass(frozen=True)
class Inputs:
    args: list[str]
    folder: Path
    # The settings among them, as variables.
    variables: dict[str, str]
    keeps_baseline: bool
    accepts_regressions: bool
    skips_without_key: bool


def read_inputs() -> Inputs:
    folder = Path(os.environ.get("GITHUB_WORKSPACE", ""), given("working-directory")).absolute()
    if not os.path.isdir(folder):
        raise UsageError(f"The input `working-directory` is not a folder: {folder}")
    if not any(folder.iterdir()):
        raise UsageError(f"{folder} is empty. Put actions/checkout before this step.")
    variables = {destination(name).upper(): given(name) for name in SETTINGS if given(name)}
    keeps_baseline = given("baseline").lower() == AUTOMATIC
    accepts = _parsed("accept-regressions", values.flag)
    if accepts and not keeps_baseline:
        raise UsageError(f"`accept-regressions` needs `baseline: {AUTOMATIC}`. Add that.")
    without_key = _parsed("if-no-key", lambda text: values.choice("fail", "skip")(text or "fail"))
    arguments = _parsed("args", _arguments)
    return Inputs(arguments, folder, variables, keeps_baseline, accepts, without_key == "skip")
