"""Loads a provider for a command, and keeps its keys out of what the command prints."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..accounts import ACCOUNT_SETTINGS
from ..errors import RemoteGpuError, UsageError
from ..options import destination
from ..providers import Provider
from ..settings import Settings, load_settings
from ..text import Masker, make_safe

# Beside the account, these change how machines are listed.
_KEPT = (*ACCOUNT_SETTINGS, "config", "profile", "debug", "poll", "rate")


def account_settings(options: argparse.Namespace) -> Settings:
    """Only those that find machines: no other may stand between anyone and one that is billing."""
    variables = {destination(name).upper() for name in _KEPT}
    environ = {name: value for name, value in os.environ.items() if name in variables}
    try:
        found = load_settings(options, environ, Path.cwd())
    except UsageError as problem:
        unset = dict.fromkeys(map(destination, ("config", "profile")))
        options = argparse.Namespace(**{**vars(options), **unset})
        named = {destination(name).upper() for name in ACCOUNT_SETTINGS}
        found = load_settings(options, {k: v for k, v in environ.items() if k in named}, None)
        print(
            f"remotegpu: going on without the project's settings: {problem}\n"
            "If they name the provider or the account, repeat that here, as in --provider=runpod.",
            file=sys.stderr,
        )
    kept: dict[str, Any] = {name: getattr(found, name) for name in _KEPT}
    return dataclasses.replace(load_settings(argparse.Namespace(), {}, None), **kept)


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
