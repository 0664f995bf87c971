"""A worker: a container of the simulated account, and the front at its public port."""

import contextlib
import http.client
import json
import shutil
import socket
import ssl

from tests.simulators.image import STANDINS
from tests.simulators.relay import LOOPBACK
from tests.simulators.vast import replies
from tests.simulators.vast.instance import Instance
from tests.simulators.vast.replies import Reply
from tests.simulators.vast.server import Server


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Front(Server):
    def __init__(self, answer, bugs, certificate):
        super().__init__(0, answer, bugs)
        self.url = self.url.replace("http:", "https:")
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(certificate)

    def get_request(self):
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, True, False), address

    def handle_error(self, request, client_address):
        """A client that refuses the certificate."""


class Worker(Instance):
    def __init__(self, sim, id, offer, endpoint, template):
        request = {
            "image": f"{template['image']}:{template['tag']}",
            "disk": template["recommended_disk_space"],
            "onstart": "/bin/bash",
            "args": ["-c", template["onstart"]],
        }
        super().__init__(sim, id, offer, request, sim.faults.for_new_instance())
        self.endpoint, self.template = endpoint, template
        self.state, self.report, self.calls = "LOADING", {}, []
        # The grant of each session that was made, by its id.
        self._grants = {}
        self._idle = []
        self._port, self._plain_port = _free_ports(2)
        self._trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._trust.load_verify_locations(cadata=sim.authority.root)

        folder = self.home.parent
        (site,) = self.python.parents[1].glob("lib/*/site-packages")
        shutil.copy(STANDINS / "worker_container.py", site / "_worker_container.py")
        confine = f"__import__('_worker_container').confine({str(folder)!r})"
        (site / "worker.pth").write_text(f"import os; 'MASTER_TOKEN' in os.environ and {confine}\n")
        (folder / "front.pem").write_text(sim.authority.key_and_certificate())
        self.front = Front(self._forward, sim.bugs, folder / "front.pem")
        self.url = self.front.url
        sim.in_background(self.front.serve_forever, 0.05)

    def _variables(self):
        return {
            **super()._variables(),
            "MASTER_TOKEN": f"master-{self.api_key}",
            "WORKER_PORT": str(self._port),
            "WORKER_HTTP_PORT": str(self._plain_port),
            f"VAST_TCP_PORT_{self._port}": self.url.rpartition(":")[2],
        }

    def row(self):
        row = super().row()
        if row["actual_status"] == "running" and "-p 3000:3000" in self.template["env"]:
            port = self.url.rpartition(":")[2]
            row["ports"] = {"3000/tcp": [{"HostIp": "0.0.0.0", "HostPort": port}]}
        return row

    def reported(self, status):
        self.report = status
        if status["error_msg"]:
            self.state = "ERROR"
        elif status["loadtime"] > 0 and self.state == "LOADING":
            self.state = "IDLE"

    def post(self, path, body):
        """To the real Worker, past the front."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = http.client.HTTPSConnection(LOOPBACK, self._port, context=self._trust)
        try:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.status, response.read().decode()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return answer

    def _forward(self, request):
        self.calls.append(request)
        fault = self._sim.strikes("worker", request.path)
        if fault == "reset":
            return replies.reset()
        if isinstance(fault, Reply):
            return fault
        try:
            status, text = self.post(request.path, request.body)
        except (OSError, http.client.HTTPException):
            return replies.reset()
        if request.path == "/session/create" and status == 201:
            self._grants[json.loads(text)["session_id"]] = request.body["auth_data"]
        return replies.reset() if fault == "lost" else Reply(text, status)

    def sessions(self):
        """What the real Worker says of each session that it holds."""
        found = []
        for session, grant in list(self._grants.items()) if not self._closed else ():
            with contextlib.suppress(OSError, http.client.HTTPException):
                about = {"session_id": session, "session_auth": grant}
                status, text = self.post("/session/get", about)
                if status == 200:
                    found.append(json.loads(text))
                else:
                    self._grants.pop(session, None)
        return found

    def end_sessions(self):
        for session in self.sessions():
            about = {"session_id": session["session_id"], "session_auth": session["auth_data"]}
            self.post("/session/end", about)

    def close(self):
        closed = self._closed
        super().close()
        if not closed:
            self.front.stop()
            for connection in self._idle:
                connection.close()
