"""HTTP on 127.0.0.1: turns bytes into a Request, and a Reply into bytes."""

import contextlib
import json
import socket
import socketserver
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from tests.simulators.relay import LOOPBACK, reset_on_close
from tests.simulators.vast.query import require
from tests.simulators.vast.replies import Reply


class Request:
    """One call. `status` is None while it is unanswered, and stays so if it is reset."""

    def __init__(self, method, url, headers, content):
        self.time = time.time()
        self.method, self.headers = method, headers
        self.path, _, self.query_string = url.partition("?")
        self.query = dict(parse_qsl(self.query_string))
        self.body = _decoded(content.decode(errors="replace")) if content else None
        self.status = self.call = self.target = None
        self.from_container = False

    def __repr__(self):
        return f"<{self.method} {self.path} -> {self.status}>"

    @property
    def key(self):
        scheme, _, key = self.headers.get("Authorization", "").partition(" ")
        return key if scheme == "Bearer" else None

    @property
    def target_id(self):
        return int(self.target)

    @property
    def fields(self):
        """The body's fields, without the null ones."""
        require(isinstance(self.body, dict | None), "the body must be a JSON object")
        return {name: value for name, value in (self.body or {}).items() if value is not None}

    def parameter(self, name, default):
        """A query value, decoded from JSON. It must have the type of `default`."""
        value = _decoded(self.query[name]) if name in self.query else default
        require(isinstance(value, type(default)), f"cannot read {name}")
        return value


def _decoded(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def serve(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, content)
        try:
            reply = self.server.answer(request)
        except Exception as bug:
            self.server.bugs.append(bug)
            reply = Reply(f"the simulator failed: {bug!r}", 500)
        request.status = reply.status
        try:
            self.send(reply)
        finally:
            if reply.afterwards:
                reply.afterwards()

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def send(self, reply):
        if reply.status is None:
            reset_on_close(self.connection)
            self.close_connection = True
            return
        is_text = isinstance(reply.body, str)
        content = (reply.body if is_text else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "text/plain" if is_text else "application/json", **reply.headers}
        self.send_response(reply.status)  # Adds the Date header.
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 128

    def __init__(self, port, answer, bugs):
        super().__init__((LOOPBACK, port), Handler)
        self.answer, self.bugs = answer, bugs
        self.connections = set()
        self.url = f"http://{LOOPBACK}:{self.server_address[1]}"

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        request.close()  # The inherited shutdown would send an end of file ahead of a reset.

    def stop(self):
        """Return once no call is being served."""
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()
