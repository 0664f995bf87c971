"""One connection of the HTTP link: the stream link's bytes, as requests to a machine's gateway."""

from __future__ import annotations

import threading
import time
from typing import Any

from ..agent.boot.packets import MAX_PAYLOAD_BYTES, WRITE_WINDOW_BYTES, decode_packet, encode_packet
from ..errors import MachineGone, ProviderError
from ..providers.base import Tunnel
from ..text import one_line

_SMALLEST_CHUNK = 1 << 14
_FIRST_CHUNK = 1 << 18
# A lease renewal waits behind the input in flight, so a slower write halves the chunk size.
_SLOW_WRITE_S = 5.0
# Between the attempts of one request. After the last, the link reconnects.
_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8)


class _Ended(Exception):
    pass


class ChunkSize:
    """A proxy's limits on size and time are unknown, so the size follows what gets through."""

    def __init__(self) -> None:
        self.bytes = _FIRST_CHUNK

    def passed(self, size: int) -> None:
        if size >= self.bytes:
            self.bytes = min(self.bytes + self.bytes // 4, MAX_PAYLOAD_BYTES)

    def halve(self) -> None:
        self.bytes = max(self.bytes // 2, _SMALLEST_CHUNK)


class TunnelConnection:
    """Like `Connection`. `number` must be higher than that of any earlier one to the machine."""

    def __init__(self, tunnel: Tunnel, number: int, source: str) -> None:
        self._tunnel = tunnel
        self._number = number
        self._incoming = bytearray()
        self._outgoing = bytearray()
        # The offset of `_outgoing` in the input, and those of the chunks being sent.
        self._next_offset = 0
        self._in_flight: set[int] = set()
        self._trouble = "the machine does not answer"
        self._ended = False
        self._changed = threading.Condition()
        # Set, with the reason, once reconnecting is known to be useless.
        self.gone: str | None = None
        threading.Thread(target=self._receive, args=[source], daemon=True).start()

    def read(self) -> bytes:
        """Blocks for some bytes. Returns none once the connection has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._incoming or self._ended)
            data, self._incoming = bytes(self._incoming), bytearray()
            self._changed.notify_all()
        return data

    def write(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._outgoing) < MAX_PAYLOAD_BYTES or self._ended)
            if self._ended:
                raise BrokenPipeError
            self._outgoing += data
            self._changed.notify_all()

    def kill(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def finish(self) -> str:
        """End the connection, and return what went wrong last."""
        self.kill()
        return one_line(self._trouble)

    def _receive(self, source: str) -> None:
        offset, size = 0, ChunkSize()
        try:
            self._ask("open", 0, source.encode(), size)
            for _ in range(self._tunnel.writers):
                threading.Thread(target=self._send, daemon=True).start()
            while True:
                data = self._ask("read", offset, b"", size)
                offset += len(data)
                size.passed(len(data))
                with self._changed:
                    self._incoming += data
                    self._changed.notify_all()
                    self._changed.wait_for(
                        lambda: len(self._incoming) < MAX_PAYLOAD_BYTES or self._ended
                    )
        except _Ended:
            self.kill()

    def _send(self) -> None:
        size = ChunkSize()
        try:
            while True:
                start, chunk = self._take(size.bytes)
                sent = 0
                while sent < len(chunk):
                    began = time.monotonic()
                    self._ask("write", start + sent, chunk[sent:], size)
                    # A retry may have sent less than the first attempt.
                    accepted = min(len(chunk) - sent, size.bytes)
                    sent += accepted
                    if time.monotonic() - began > _SLOW_WRITE_S:
                        size.halve()
                    else:
                        size.passed(accepted)
                with self._changed:
                    self._in_flight.remove(start)
                    self._changed.notify_all()
        except _Ended:
            self.kill()

    def _take(self, most_bytes: int) -> tuple[int, bytes]:
        """Waits for input that lies within the gateway's window. Returns it, with its offset."""

        def may_send() -> bool:
            oldest = min(self._in_flight, default=self._next_offset)
            return bool(self._outgoing) and self._next_offset - oldest < WRITE_WINDOW_BYTES

        with self._changed:
            self._changed.wait_for(lambda: may_send() or self._ended)
            if self._ended:
                raise _Ended
            start, chunk = self._next_offset, bytes(self._outgoing[:most_bytes])
            del self._outgoing[:most_bytes]
            self._next_offset += len(chunk)
            self._in_flight.add(start)
            self._changed.notify_all()
        return start, chunk

    def _ask(self, action: str, offset: int, payload: bytes, size: ChunkSize) -> bytes:
        """Repeats the request, with a smaller chunk each time, until the gateway has answered."""
        request = {"do": action, "token": self._tunnel.token, "connection": self._number}
        for pause in _PAUSES_S:
            if self._ended:
                break
            fields = {**request, "offset": offset, "size": size.bytes}
            if reply := self._exchange(encode_packet(fields, payload[: size.bytes])):
                return self._payload_of(*reply)
            size.halve()
            with self._changed:
                self._changed.wait_for(lambda: self._ended, pause)
        raise _Ended

    def _exchange(self, packet: bytes) -> tuple[dict[str, Any], bytes] | None:
        try:
            fields, payload = decode_packet(self._tunnel.transport(packet))
            if not fields.get("damaged"):
                return fields, payload
            self._trouble = "requests reach the machine damaged"
        except MachineGone as error:
            self.gone = self._trouble = one_line(str(error))
            raise _Ended from None
        except ProviderError as error:
            self._trouble = str(error)
        except ValueError:
            self._trouble = "something other than the machine's gateway has answered"
        except Exception as error:
            self._trouble = f"the request failed with {error!r}"
        return None

    def _payload_of(self, fields: dict[str, Any], payload: bytes) -> bytes:
        if not fields:
            return payload
        if fields.get("refused"):
            self.gone = self._trouble = "its gateway has refused the token"
        elif "ended" in fields:
            lines = payload[-2000:].decode(errors="replace").strip().splitlines()
            ending = f"the connection ended with code {fields['ended']}"
            self._trouble = " ".join(lines[-2:]) or ending
        else:
            self._trouble = str(fields.get("error"))
        raise _Ended
