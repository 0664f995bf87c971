"""The base class of both links: the reading thread, validation, and flow control."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable

from ..core.decode import Validator
from ..core.model import Event, Instance, LinkLost, Received
from ..errors import ProtocolError
from ..protocol.commands import Command

_BATCH = 500
_BATCHES_IN_FLIGHT = 2


class Link(abc.ABC):
    """Reads one machine's journal on a thread of its own, and posts events to the controller."""

    def __init__(self, machine: int, validator: Validator, post: Callable[[Event], None]) -> None:
        self._machine = machine
        self._validator = validator
        self._post = post
        self._instance: Instance | None = None
        self._closed = threading.Event()
        # Flow control: a machine that sends faster than we process must wait, to bound memory.
        self._room = threading.Semaphore(_BATCHES_IN_FLIGHT)
        self._thread = threading.Thread(target=self._guarded, daemon=True)

    def connect(self, instance: Instance) -> None:
        """The first call starts the link. Later ones update the machine's status and addresses."""
        first, self._instance = self._instance is None, instance
        if first:
            self._thread.start()

    def send(self, message: Command) -> None:  # noqa: B027 (one-way links send nothing)
        pass

    def lease(self, until: float) -> None:  # noqa: B027
        pass

    def handled(self) -> None:
        """The controller is done with one `Received`."""
        self._room.release()

    def close(self) -> None:
        self._closed.set()
        self._room.release(_BATCHES_IN_FLIGHT)

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    @abc.abstractmethod
    def _run(self) -> str | None:
        """Read until closed. Returns the reason if the machine is lost."""

    def _guarded(self) -> None:
        try:
            reason, misbehaved = self._run(), False
        except ProtocolError as error:
            reason, misbehaved = f"it sent {error}", True
        except Exception as error:
            reason, misbehaved = f"its link failed with {error!r}", True
        if reason and not self._closed.is_set():
            self._post(LinkLost(self._machine, reason, misbehaved))

    def _deliver(self, bodies: Iterable[bytes]) -> None:
        """Validates records and posts them. Those before an invalid one are still posted."""
        records = []
        size = 0
        try:
            for body in bodies:
                size += len(body)
                if record := self._validator.read(body):
                    records.append(record)
                if len(records) >= _BATCH or size > 1 << 20:
                    self._hand_over(Received(self._machine, records))
                    records, size = [], 0
        finally:
            if records:
                self._hand_over(Received(self._machine, records))

    def _hand_over(self, event: Received) -> None:
        if not self._closed.is_set():
            self._room.acquire()
            self._post(event)
