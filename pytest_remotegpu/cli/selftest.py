"""The options of `remotegpu selftest`. The package `selftest` does the work."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from ..options import SETTINGS
from .commands import add_command, for_offers

if TYPE_CHECKING:
    from .commands import Commands

_AS_IN_A_RUN = ("image-login", "python", "label", "boot-timeout", "lease", "poll")
_WITH_ANOTHER_MEANING = {
    "budget": "dollars for the whole selftest, worst case (default: 0.10)",
    "link": "check only this link (default: each link that the provider has, in turn)",
    "check": "auto for the GPU probe, or empty for none (default: auto, except on provider local)",
    "timeout": "limit for each link (default: 30m)",
    "retries": "replacements for a machine that fails (default: 1)",
    "report": "path of the JSON report (default: remotegpu-selftest.json)",
}


def add_commands(commands: Commands) -> None:
    text = "rent the cheapest machine for a few cents, and check what we assume of the provider"
    parser = add_command(commands, "selftest", text, _selftest, *for_offers(), *_AS_IN_A_RUN)
    for name, meaning in _WITH_ANOTHER_MEANING.items():
        parser.add_argument(f"--{name}", **{**SETTINGS[name].argument_spec(), "help": meaning})


def _selftest(options: argparse.Namespace) -> int:
    from ..selftest.command import Selftest, selftest_settings

    return Selftest(selftest_settings(options)).run()
