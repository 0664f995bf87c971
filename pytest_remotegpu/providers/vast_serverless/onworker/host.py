"""The server behind Vast's Worker: it gives each session a clean place, and ends it in time.

The program that a session runs comes from its controller, and exits when its lease has run out.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .cleaning import Cleaner, reap_orphans

Message = dict[str, Any]

# Anyone can open a session on a Worker, and it bills. One that is not started with our token is
# ended after this long.
_UNSTARTED_S = 30
# The worker's credentials, and whatever would lead a session's files out of its own folder.
_WITHHELD = re.compile(
    r"MASTER_TOKEN|CONTAINER_API_KEY|JUPYTER_TOKEN|VIRTUAL_ENV|CONDA_PREFIX|XDG_\w+_HOME"
    r"|(HF|TORCH)_HOME|\w+_CACHE(_DIR|_PATH)?|TORCH_EXTENSIONS_DIR"
)


def _post(port: int, path: str, body: bytes) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 20)) as connection:
        connection.request("POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()


class Program:
    def __init__(self, session: str, request: Message, folder: str) -> None:
        self.session, self.label = session, request["label"]
        self.deadline = time.monotonic() + request["seconds"]
        self.home = tempfile.mkdtemp(dir=folder)
        os.mkdir(self.home + "/tmp")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        kept = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
        own = {"HOME": self.home, "TMPDIR": self.home + "/tmp"}
        self.process = subprocess.Popen(
            request["command"],
            cwd=self.home,
            env={**kept, **own, "REMOTE_GPU_LISTEN": f"127.0.0.1:{self.port}"},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def is_over(self) -> bool:
        reap_orphans()
        return self.process.poll() is not None or time.monotonic() > self.deadline


class Host:
    def __init__(self, token_hash: str, cleaner: Cleaner) -> None:
        self._token_hash = token_hash
        self._cleaner = cleaner
        self._lock = threading.RLock()
        self._program: Program | None = None
        self._dirty = False
        self._first_seen: dict[str, float] = {}
        # The backend of Vast's Worker, which holds the table of sessions. It is set later.
        self.backend: Any = None

    def _admits(self, message: Message) -> bool:
        digest = hashlib.sha256(str(message.get("token")).encode(errors="replace")).hexdigest()
        return hmac.compare_digest(digest, self._token_hash)

    def answer(self, path: str, message: Message) -> tuple[int, Message]:
        if path == "/ready":
            return 200, {}
        if path == "/closed":
            self._tidy()
            return 200, {}
        if not self._admits(message):
            return 403, {"error": "wrong token"}
        if path == "/start":
            return self._start(message)
        if path == "/tunnel":
            return self._tunnel(message)
        if path == "/end":
            self._end(message["session"])
        return 200, {"sessions": self._listing()}

    def _listing(self) -> list[Message]:
        labels, now = {}, time.monotonic()
        for name, session in dict(self.backend.sessions).items():
            with contextlib.suppress(TypeError, KeyError):
                labels[name] = str(session.on_close_payload["label"])
        # A session counts as present until its processes have ended.
        if program := self._program:
            labels[program.session] = program.label
        return [
            {"id": name, "label": label, "age": now - self._first_seen.get(name, now)}
            for name, label in labels.items()
        ]

    def _start(self, request: Message) -> tuple[int, Message]:
        with self._lock:
            self._tidy()
            if request["session"] not in self.backend.sessions:
                return 410, {"error": "invalid session"}
            if self._dirty:
                return 503, {"error": "the last session has left something behind"}
            if not self._program:
                self._program = Program(request["session"], request, self._cleaner.sessions)
        return 200, {}

    def _tunnel(self, message: Message) -> tuple[int, Message]:
        program = self._program
        if not program or program.session != message["session"]:
            return 410, {"error": "invalid session"}
        status, body = _post(program.port, "/", base64.b64decode(message["body"]))
        return status, {"body": base64.b64encode(body).decode()}

    def _end(self, name: str) -> None:
        if session := self.backend.sessions.get(name):
            port = os.environ.get("WORKER_HTTP_PORT") or int(os.environ["WORKER_PORT"]) + 1
            body = {"session_id": name, "session_auth": session.auth_data}
            _post(int(port), "/session/end", json.dumps(body).encode())
        self._tidy()

    def _tidy(self) -> None:
        with self._lock:
            if self._program and self._program.session not in self.backend.sessions:
                try:
                    self._cleaner.clean()
                except OSError as error:
                    # The autoscaler then takes this worker out of service.
                    self._dirty = True
                    self.backend.backend_errored(f"remotegpu: {error}")
                self._program = None

    def end_overdue(self) -> None:
        now, program = time.monotonic(), self._program
        self._first_seen = {
            name: self._first_seen.get(name, now) for name in list(self.backend.sessions)
        }
        for name, since in self._first_seen.items():
            started = program if program and program.session == name else None
            if started.is_over() if started else now > since + _UNSTARTED_S:
                self._end(name)
        self._tidy()

    def watch(self) -> None:
        """Ends sessions whose time is up. The Worker's own timeout may be hours away."""
        while True:
            time.sleep(0.2)
            try:
                self.end_overdue()
            except Exception as error:
                print(f"remotegpu: a session could not be ended: {error!r}", flush=True)

    def listen(self) -> int:
        """Returns the port, which is on loopback."""
        host = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                try:
                    message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                    status, reply = host.answer(self.path, message)
                except Exception as error:
                    status, reply = 502, {"error": repr(error)[:200]}
                body = json.dumps(reply).encode()
                with contextlib.suppress(OSError):
                    self.send_response_only(status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server.server_port
