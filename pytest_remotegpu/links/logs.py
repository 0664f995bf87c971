"""The one-way link: the journal is read from snapshots of the machine's log."""

from __future__ import annotations

from collections.abc import Callable

from ..core.decode import Validator
from ..core.model import Event
from ..errors import KeyRefused, ProviderError
from ..providers.base import Provider
from .base import Link
from .decoding import FrameDecoder


class LogsLink(Link):
    def __init__(
        self, machine: int, validator: Validator, post: Callable[[Event], None], provider: Provider
    ) -> None:
        super().__init__(machine, validator, post)
        self._provider = provider

    def _run(self) -> str | None:
        assert self._instance
        decoder = FrameDecoder()
        while not self._closed.wait(self._provider.settings.poll):
            try:
                self._deliver(decoder.feed(self._provider.read_log(self._instance.id)))
            except KeyRefused as refusal:
                return f"its results cannot be read: {refusal}"
            except ProviderError:
                continue  # The provider's listing decides whether the machine is lost.
        return None
