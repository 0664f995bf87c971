"""Loads a provider for a command, and keeps its keys out of what the command prints."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import RemoteGpuError, UsageError
from ..options import SETTINGS, Setting, destination
from ..providers import Provider
from ..registry import all_settings
from ..settings import Settings, load_settings
from ..text import Masker, make_safe

# Beside those that find machines, these change how machines are listed.
_ALSO_KEPT = ("config", "profile", "debug", "poll", "rate")


def account_settings(options: argparse.Namespace) -> Settings:
    """Only the settings that find machines, so that a mistake in another cannot stop `reap`."""
    finding = [each for each in all_settings().values() if each.finds_machines]
    kept = [*finding, *(SETTINGS[name] for name in _ALSO_KEPT)]
    try:
        found = load_settings(options, _variables_of(kept), Path.cwd())
    except UsageError as problem:
        unset = dict.fromkeys(map(destination, ("config", "profile")))
        options = argparse.Namespace(**{**vars(options), **unset})
        found = load_settings(options, _variables_of(finding), None)
        print(
            f"remotegpu: going on without the project's settings: {problem}\n"
            "If they name the provider or the account, repeat that here, as in --provider=runpod.",
            file=sys.stderr,
        )
    defaults = load_settings(argparse.Namespace(), {}, None)
    return defaults.with_values({each.name: found[each] for each in kept})


def _variables_of(settings: list[Setting[object]]) -> dict[str, str]:
    names = {each.variable for each in settings}
    return {name: value for name, value in os.environ.items() if name in names}


@contextlib.contextmanager
def masking(*providers: Provider) -> Iterator[None]:
    """For their errors, and for their requests under `debug`."""
    mask = Masker(key for provider in providers for key in provider.masked)
    for provider in providers:
        if provider.settings.debug:
            provider.debug = lambda line: print(make_safe(mask(line)), file=sys.stderr)
    try:
        yield
    except RemoteGpuError as error:
        raise type(error)(make_safe(mask(str(error)))) from None
