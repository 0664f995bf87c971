"""The live link: the stdin and stdout of a process on the machine, resumed wherever it breaks."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from ..core.decode import Validator
from ..core.model import Event, Status
from ..errors import MachineGone, ProtocolError, ProviderError
from ..protocol import cache, commands
from ..protocol.journal import GONE, HEARTBEAT, READY, dump
from ..providers.base import Provider, Route, Tunnel
from ..text import format_duration
from .base import Link
from .bundle import STREAM_LOADER, stream_program
from .connection import Connection
from .decoding import FrameDecoder, LineSplitter, StreamDecoder
from .tunnel import TunnelConnection

_READY = re.compile(READY + rb" ([0-9]{1,9}) ([0-9]{1,15})\n")
_CACHE_REQUEST = re.compile(cache.REQUEST_TAG + rb"([0-9]{1,9}) (.*)\n")
_CHUNK_BYTES = 1 << 17
_LOGIN_S = 30.0
QUIT_S = 10.0
# On the user's own hosts these errors are permanent, so there is no retry.
_HOPELESS = re.compile("Permission denied|Host key verification failed|not found|needs Python")

_AnyConnection = Connection | TunnelConnection


class StreamLink(Link):
    def __init__(
        self,
        machine: int,
        validator: Validator,
        post: Callable[[Event], None],
        provider: Provider,
        key: Path | None,
        upload: Future[Path] | None,
        ask_cache: Callable[[bytes], Future[tuple[cache.Answer, bytes]]] | None = None,
        was_kept: bool = False,
    ) -> None:
        super().__init__(machine, validator, post)
        self._provider = provider
        self._traits = provider.traits
        # The machine is not destroyed after the run, so its agent must be told to quit.
        self._stays = not provider.traits.billed
        self._key = key
        self._upload = upload
        self._decoder = StreamDecoder()
        # Every command so far. On each connection the agent says how many it has received.
        self._outbox: list[bytes] = []
        self._until: float | None = None
        self._ask_cache = ask_cache
        # The number of the machine's latest request for the cache, and the reply to it.
        self._cache_number, self._cache_reply = 0, b""
        self._changed = threading.Condition()
        self._was_ready = False
        # Why there is no point in connecting again, once that is known.
        self._gone: str | None = None
        # A kept machine's gateway has seen an earlier run's numbers, and takes only higher ones.
        self._connection_numbers = itertools.count(time.time_ns() // 1_000_000)
        # Its log has the journal of that first run alone, whose results must not pass for ours.
        self._log_has_journal = provider.traits.mirrors_journal and not was_kept
        # The connection counts as frozen at this time. None while flow control stops our reads.
        self._expect_by: float | None = None
        self._silence = max(5.0, min(15.0, provider.settings.lease / 3))

    def send(self, message: commands.Command) -> None:
        with self._changed:
            self._outbox.append(dump(message) + b"\n")
            self._changed.notify_all()

    def lease(self, until: float) -> None:
        with self._changed:
            self._until = until
            self._changed.notify_all()

    def close(self) -> None:
        super().close()
        with self._changed:
            self._changed.notify_all()

    def _run(self) -> str | None:
        provider, traits = self._provider, self._traits
        lease = provider.settings.lease
        first_login = lease if traits.login_patience is None else traits.login_patience
        failing_since, pause, trouble = None, 0.25, "it has no address yet"
        while not self._closed.is_set():
            assert self._instance
            if self._instance.status is not Status.RUNNING and not self._was_ready:
                self._closed.wait(0.1)
                continue
            failing_since = failing_since or time.monotonic()
            try:
                routes = provider.connect(self._instance, STREAM_LOADER, self._key)
            except ProviderError as error:
                routes, trouble = [], str(error)
                self._gone = trouble if isinstance(error, MachineGone) else None
            for route in routes:
                worked, trouble = self._converse(route)
                if worked:
                    failing_since, pause = time.monotonic(), 0.25
                if worked or self._gone or self._closed.is_set():
                    break
            if self._log_has_journal and self._was_ready and not self._closed.is_set():
                self._recover_from_log()
            if self._gone:
                return self._gone
            patience = min(lease, 90) if self._was_ready else first_login
            if not traits.reconnects or (self._stays and _HOPELESS.search(trouble)):
                return trouble
            if time.monotonic() - failing_since >= patience:
                return f"no connection for {format_duration(patience)}: {trouble}"
            self._closed.wait(pause)
            pause = min(2 * pause, 5.0, patience / 4)
        return None

    def _recover_from_log(self) -> None:
        """Reads the records that a dead machine wrote to its log but never sent over the link."""
        assert self._instance

        def missed(log: str) -> Iterator[bytes]:
            for body in itertools.islice(FrameDecoder().feed(log), self._decoder.count, None):
                self._decoder.count += 1
                yield body

        with contextlib.suppress(ProviderError):
            self._deliver(missed(self._provider.read_log(self._instance.id)))

    def _open(self, route: Route | Tunnel) -> _AnyConnection:
        if isinstance(route, Tunnel):
            return TunnelConnection(route, next(self._connection_numbers), STREAM_LOADER)
        return Connection(route)

    def _converse(self, route: Route | Tunnel) -> tuple[bool, str]:
        """One connection. Returns whether the agent answered, and why it ended."""
        try:
            connection = self._open(route)
        except OSError as error:
            return False, str(error)
        ended = threading.Event()
        self._expect_by = time.monotonic() + _LOGIN_S
        greeting: Future[tuple[int, int] | None] = Future()
        helpers = [
            threading.Thread(target=self._watch, args=(connection, ended, greeting), daemon=True),
            threading.Thread(
                target=self._write, args=(connection, route, greeting, ended), daemon=True
            ),
        ]
        for helper in helpers:
            helper.start()
        try:
            self._read(connection, greeting)
        finally:
            worked = greeting.done()
            ended.set()
            if not worked:
                greeting.set_result(None)
            with self._changed:
                self._changed.notify_all()
            connection.kill()
            helpers[1].join(2)
            trouble = connection.finish()
        if isinstance(connection, TunnelConnection):
            self._gone = self._gone or connection.gone
        return worked, trouble

    def _watch(
        self, connection: _AnyConnection, ended: threading.Event, greeting: Future[Any]
    ) -> None:
        """End a connection that is frozen, or no longer wanted."""
        quit_by = None
        while not ended.wait(0.05):
            now, expect_by = time.monotonic(), self._expect_by
            if self._closed.is_set():
                # A machine that stays gets time to receive `quit`, even if it is still logging in.
                patience = (QUIT_S if greeting.done() else 2) if self._stays else 0
                quit_by = quit_by or now + patience
            frozen = expect_by is not None and now > expect_by and not self._traits.in_place
            if frozen or (quit_by is not None and now >= quit_by):
                connection.kill()
                return

    def _read(self, connection: _AnyConnection, greeting: Future[tuple[int, int] | None]) -> None:
        splitter = LineSplitter()

        def bodies(lines: list[bytes]) -> Iterator[bytes]:
            for line in lines:
                if greeting.done():
                    if line.startswith(cache.REQUEST_TAG):
                        self._answer_cache_request(line)
                    elif line != HEARTBEAT and (body := self._decoder.body_of(line)) is not None:
                        yield body
                # Before the greeting there may be a banner, or a start-up file's output.
                elif found := _READY.fullmatch(line):
                    self._was_ready = True
                    greeting.set_result((int(found[1]), int(found[2])))
                elif line == GONE + b"\n":
                    self._gone = "its agent has died, or its container was restarted"

        while data := connection.read():
            login_by, self._expect_by = self._expect_by, None
            self._deliver(bodies(splitter.feed(data)))
            self._expect_by = time.monotonic() + self._silence if greeting.done() else login_by

    def _answer_cache_request(self, line: bytes) -> None:
        found = _CACHE_REQUEST.fullmatch(line)
        if not (found and self._ask_cache):
            raise ProtocolError("a malformed request for the cache")
        number = int(found[1])
        if number == self._cache_number:
            return
        asked = self._ask_cache(found[2])
        while not wait([asked], 0.1).done:
            if self._closed.is_set():
                return
        answer, data = asked.result()
        reply = cache.Reply(do="cache", number=number, answer=answer, size=len(data))
        with self._changed:
            self._cache_number, self._cache_reply = number, _line(reply) + data
            self._changed.notify_all()

    def _write(
        self,
        connection: _AnyConnection,
        route: Route | Tunnel,
        greeting: Future[tuple[int, int] | None],
        ended: threading.Event,
    ) -> None:
        start: commands.Attach = {
            "detach": self._traits.reconnects,
            "disposable": not self._stays,
            "first": not self._was_ready,
            "lease": self._provider.settings.lease,
        }
        with contextlib.suppress(OSError, ValueError):
            connection.write(stream_program(route.home, start))
            if progress := greeting.result():
                for data in self._outgoing(*progress, ended):
                    connection.write(data)

    def _outgoing(self, sent: int, uploaded: int, ended: threading.Event) -> Iterator[bytes]:
        """What to write: the upload, then the commands. A lease renewal goes ahead of both."""
        yield _line(commands.Follow(do="follow", after=self._decoder.count))
        until, upload, replied = None, self._upload, b""
        while not ended.is_set():
            if self._closed.is_set():
                if self._stays:
                    yield _line(commands.Quit(do="quit"))
                return
            if self._until is not None and self._until != until:
                until = self._until
                yield _line(
                    commands.Lease(do="lease", until=until, seconds=until - self._provider.now())
                )
            elif self._cache_reply != replied:
                yield (replied := self._cache_reply)
            elif upload and upload.done() and not upload.exception():
                with upload.result().open("rb") as archive:
                    archive.seek(uploaded)
                    chunk = archive.read(_CHUNK_BYTES)
                uploaded += len(chunk)
                if chunk:
                    yield _line(commands.Chunk(do="chunk", size=len(chunk))) + chunk
                else:
                    upload = None
            elif not upload and sent < len(self._outbox):
                yield self._outbox[sent]
                sent += 1
            else:
                with self._changed:
                    idle = upload or sent >= len(self._outbox)
                    is_current = self._until == until and self._cache_reply == replied
                    if idle and is_current and not self._closed.is_set():
                        self._changed.wait(0.05 if upload else 1)


def _line(command: commands.Command) -> bytes:
    return dump(command) + b"\n"
