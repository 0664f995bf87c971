"""Helpers and a base class for providers with a JSON API."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ..errors import KeyRefused, ProviderError, UsageError
from .base import Provider, real_keys
from .http import Http

Row = dict[str, Any]

MOST_PAGES = 1000


def has_id(row: object) -> bool:
    """Whether the row has an id that is safe to put in a URL's path or host name."""
    found = row.get("id") if isinstance(row, dict) else None
    return isinstance(found, str) and bool(re.fullmatch(r"[\w-]+", found, re.ASCII))


def seconds_of(timestamp: object) -> float | None:
    """From a time in UTC such as `2026-01-02T15:04:05.000Z`, to the second."""
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(f"{str(timestamp)[:19]}+00:00").timestamp()
    return None


def destroy_each(ids: Sequence[str], destroy: Callable[[str], None]) -> None:
    """Tries every id, and then raises the last failure."""
    failure = None
    for each in ids:
        try:
            destroy(each)
        except KeyRefused:
            raise
        except ProviderError as error:
            failure = error
    if failure:
        raise failure


def refuse_missing(provider: str, needs: Mapping[str, object]) -> None:
    """Names all that is missing in one error. `needs` maps each description to its value."""
    if missing := [f"\n  - {need}" for need, value in needs.items() if not value]:
        raise UsageError(f"Provider {provider} needs:{''.join(missing)}")


class _Api(Protocol):
    http: Http


class ApiProvider(Provider):
    api: _Api

    @property
    def account(self) -> str:
        return f"{self.name} {self.api.http.base}"

    @property
    def secrets(self) -> tuple[str, ...]:
        return real_keys(*self.api.http.secrets, *super().secrets)

    def now(self) -> float:
        return self.api.http.now()
