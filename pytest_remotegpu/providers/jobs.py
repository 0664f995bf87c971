"""Batch services end a job by themselves, and remember it for ever. It bills only while live."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ..errors import KeyRefused, ProviderError

# What registries say of an image that no host will be able to pull.
BAD_IMAGE = re.compile(
    "manifest unknown|InvalidImageName|pull access denied|repository does not exist"
    "|image.*not found",
    re.IGNORECASE,
)


def cancel_each(ids: Sequence[str], cancel: Callable[[str], None], done: set[str]) -> None:
    """Adds to `done` those that succeed. One that fails does not spare the others."""
    failure = None
    for each in ids:
        try:
            cancel(each)
            done.add(each)
        except KeyRefused:
            raise
        except ProviderError as error:
            failure = error
    if failure:
        raise failure
