"""Acme's API on loopback. A machine is a process here, with this Python and no GPU."""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pytest_remotegpu.testing import Backend

KEY = "acme-test-key"
FLAVORS = [{"id": "small", "gpu": "L4", "price": 0.4, "count": 1}]


@dataclass
class Machine:
    id: int
    name: str
    foreign: bool = False
    process: subprocess.Popen | None = None
    address: str = ""
    home: Path | None = None
    destroyed: bool = False

    @property
    def exists(self):
        return not self.destroyed and not (self.process and self.process.poll() is not None)

    def row(self):
        return {"id": self.id, "name": self.name, "running": bool(self.process)}

    def start(self, command, home):
        self.home = home
        home.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        variables = {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "REMOTE_GPU_LISTEN": self.address,
        }
        self.process = subprocess.Popen(command, env=variables)

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            try:
                connection.request("POST", "/", body)
                reply = connection.getresponse()
                return reply.status, reply.read()
            except (OSError, http.client.HTTPException):
                return 502, {}

    def destroy(self):
        """Its processes are found by their HOME, since the agent leaves its parent."""
        self.destroyed = True
        mark = f"HOME={self.home}".encode()
        for path in Path("/proc").glob("[0-9]*/environ") if self.process else ():
            with contextlib.suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    os.kill(int(path.parent.name), signal.SIGKILL)
        if self.process:
            self.process.wait()


class Acme(Backend):
    page_size = 10

    def __init__(self, folder):
        self._folder = folder
        self._machines = {}
        self._ids = itertools.count(1)
        self._boots, self._loses_answer = True, False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.acme = self
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for machine in self._machines.values():
            machine.destroy()

    def env(self):
        url = f"http://127.0.0.1:{self._server.server_port}"
        return {"ACME_URL": url, "ACME_API_KEY": KEY, "REMOTE_GPU_CHECK": ""}

    def billing(self):
        return [each for each in self._existing() if not each.foreign]

    def foreign(self):
        return [each for each in self._existing() if each.foreign]

    def add_foreign(self, count):
        for id in itertools.islice(self._ids, count):
            self._machines[id] = Machine(id, "a colleague's", foreign=True)

    def lose_next_create(self):
        self._loses_answer = True

    def hold_boot(self):
        self._boots = False

    def _existing(self):
        return [each for each in list(self._machines.values()) if each.exists]

    def _create(self, request):
        machine = Machine(next(self._ids), request["name"])
        if self._boots:
            machine.start(request["command"], self._folder / f"machine-{machine.id}")
        self._machines[machine.id] = machine
        lost, self._loses_answer = self._loses_answer, False
        return (502, {}) if lost else (200, machine.row())

    def answer(self, method, path, authorized, body):
        place, _, id = path.lstrip("/").replace("?after=", "/").partition("/")
        machine = next((each for each in self._existing() if str(each.id) == id), None)
        if place == "proxy" and machine:
            return machine.forward(body)
        match method, place:
            case _ if not authorized:
                return 401, {}
            case "GET", "flavors":
                return 200, {"flavors": FLAVORS}
            case "GET", "machines":
                rows = [each.row() for each in self._existing() if each.id > int(id)]
                return 200, {"machines": rows[: self.page_size]}
            case "POST", "machines":
                return self._create(json.loads(body))
            case "DELETE", "machines" if machine:
                machine.destroy()
                return 200, {}
        return 404, {}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorized = self.headers.get("Authorization") == f"Bearer {KEY}"
        status, reply = self.server.acme.answer(self.command, self.path, authorized, body)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *args):
        pass
