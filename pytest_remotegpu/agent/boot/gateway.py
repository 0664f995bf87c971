"""The machine's end of the HTTP link: a process's stdin and stdout, moved through requests.

Each request names its connection and an offset, so one that is repeated, late or lost does no
harm. A connection with a higher number replaces the one before it.
"""

from __future__ import annotations

import contextlib
import hmac
import http.server
import socketserver
import subprocess
import sys
import threading
from typing import Any

from .packets import (
    LONGEST_POLL_S,
    MAX_PACKET_BYTES,
    MAX_PAYLOAD_BYTES,
    WRITE_WINDOW_BYTES,
    decode_packet,
    encode_packet,
    hash_token,
)

_MOST_THREADS = 256


class Child:
    """The process of one connection."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0
        )
        self.written = 0
        # By offset: input that has arrived ahead of earlier input.
        self.pending: dict[int, bytes] = {}
        self.writing = threading.Lock()
        # Its output is kept until a request for a later offset shows that it has arrived.
        self.output = bytearray()
        self.output_offset = 0
        self.errors = b""
        self.ended = self.killed = False
        self.changed = threading.Condition()
        threading.Thread(target=self.collect_output, daemon=True).start()

    def collect_errors(self) -> None:
        assert self.process.stderr
        with self.process.stderr as pipe:
            while data := pipe.read(1 << 16):
                self.errors = (self.errors + data)[-2000:]

    def collect_output(self) -> None:
        assert self.process.stdout
        assert self.process.stdin
        errors = threading.Thread(target=self.collect_errors, daemon=True)
        errors.start()
        with self.process.stdout as pipe:
            while data := pipe.read(1 << 18):
                with self.changed:
                    self.output += data
                    self.changed.notify_all()
                    self.changed.wait_for(
                        lambda: self.killed or len(self.output) < 2 * MAX_PAYLOAD_BYTES
                    )
        self.process.wait()
        errors.join(1)
        with self.changed:
            self.ended = True
            self.changed.notify_all()
        with self.writing:
            self.process.stdin.close()

    def feed(self, offset: int, data: bytes) -> bytes:
        assert self.process.stdin
        with self.writing:
            if offset > self.written + WRITE_WINDOW_BYTES + MAX_PAYLOAD_BYTES:
                return encode_packet({"error": "the input has a gap"})
            self.pending[offset] = max(data, self.pending.get(offset, b""), key=len)
            while self.pending and (start := min(self.pending)) <= self.written:
                fresh = memoryview(self.pending.pop(start))[self.written - start :]
                self.written += len(fresh)
                # If the process has exited, the next read reports why.
                with contextlib.suppress(OSError, ValueError):
                    while fresh:
                        fresh = fresh[self.process.stdin.write(fresh) :]
        return encode_packet({})

    def fetch(self, offset: int, size: int) -> bytes:
        with self.changed:
            arrived = offset - self.output_offset
            if not 0 <= arrived <= len(self.output):
                return encode_packet({"error": "the output has a gap"})
            del self.output[:arrived]
            self.output_offset = offset
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.output or self.ended, LONGEST_POLL_S)
            if self.output_offset != offset:
                return encode_packet({"error": "a later request has overtaken this one"})
            if self.ended and not self.output:
                return encode_packet({"ended": self.process.returncode}, self.errors)
            return encode_packet({}, bytes(self.output[: min(size, MAX_PAYLOAD_BYTES)]))

    def kill(self) -> None:
        self.process.kill()
        with self.changed:
            self.killed = True
            self.changed.notify_all()


class Gateway:
    """Holds only the token's hash, since the provider's console shows the start command."""

    def __init__(
        self, token_hash: str, environment: dict[str, str], python: str = sys.executable
    ) -> None:
        self.token_hash = token_hash
        self.environment = environment
        self.python = python
        self.number = 0
        self.child: Child | None = None
        self.closed = False
        self.lock = threading.Lock()

    def handle(self, body: bytes) -> bytes:
        """The reply to a request. Any number of threads may call this."""
        try:
            fields, payload = decode_packet(body)
            if not hmac.compare_digest(hash_token(str(fields.get("token"))), self.token_hash):
                return encode_packet({"refused": True})
            return self.perform(fields, payload)
        except (ValueError, TypeError, KeyError):
            return encode_packet({"damaged": True})
        except OSError as error:
            return encode_packet({"error": str(error)[:100]})

    def perform(self, fields: dict[str, Any], payload: bytes) -> bytes:
        action, number = fields["do"], fields["connection"]
        with self.lock:
            if action == "open" and number > self.number and not self.closed:
                if self.child:
                    self.child.kill()
                self.child = Child([self.python, "-I", "-c", payload.decode()], self.environment)
                self.number = number
            child = self.child if number == self.number else None
        if not child:
            return encode_packet({"error": "the machine does not know this connection"})
        if action == "write":
            return child.feed(fields["offset"], payload)
        if action == "read":
            return child.fetch(fields["offset"], fields["size"])
        return encode_packet({})

    def close(self) -> None:
        with self.lock:
            self.closed = True
            if self.child:
                self.child.kill()
            self.child = None


class GatewayHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120
    server: GatewayServer

    def read_body(self) -> bytes:
        """A proxy may pass a body on in chunks. Raises ValueError before reading past the limit."""
        chunked = self.headers.get("Transfer-Encoding", "").lower() == "chunked"
        body = bytearray()
        while True:
            if chunked:
                size = int(self.rfile.readline(100).partition(b";")[0], 16)
            else:
                size = int(self.headers.get("Content-Length", ""))
            if not 0 <= size <= MAX_PACKET_BYTES - len(body):
                raise ValueError("too long")
            body += self.rfile.read(size)
            if chunked:
                self.rfile.readline(100)
            if not chunked or not size:
                return bytes(body)

    def do_GET(self) -> None:
        """A proxy may probe the port before it forwards anything."""
        self.reply(b"")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        try:
            body = self.read_body()
        except ValueError:
            self.send_error(413)
            return
        self.reply(self.server.gateway.handle(body))

    def reply(self, reply: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: the port is public, and the container's log is read for results."""


class GatewayServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, gateway: Gateway, address: tuple[str, int]) -> None:
        super().__init__(address, GatewayHandler)
        self.gateway = gateway

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Limits connections to the public port, since the watchdog shares this process."""
        return threading.active_count() < _MOST_THREADS

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A dropped connection is normal behind a proxy, and the controller retries."""
