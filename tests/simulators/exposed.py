"""A container whose port lies behind a provider's proxy, as the HTTP link needs."""

import http.client

from pytest_remotegpu.providers.container import PORT
from tests.simulators.processes import ProcessTree
from tests.simulators.vast.log_pipe import LogPipe

BAD_GATEWAY = (502, b"<html><body><h1>502 Bad Gateway</h1></body></html>")
# All simulated machines share one network, so the container's port is mapped to a free one.
PORT_MAP = """\
import os, socket
bind = socket.socket.bind
def mapped_bind(self, address):
    if address != ("0.0.0.0", {port}):
        return bind(self, address)
    bind(self, ("127.0.0.1", 0))
    with open({path!r} + ".draft", "w") as file:
        file.write(str(self.getsockname()[1]))
    os.replace(file.name, {path!r})
socket.socket.bind = mapped_bind
"""


class ExposedContainer:
    def __init__(self, image, folder, gpus=None, port=PORT, **options):
        self.container = image.container(folder, gpus, **options)
        self.home = self.container.home
        self._mapped = self.home.parent / "port"
        (site,) = self.container.python.parents[1].glob("lib/*/site-packages")
        (site / "_port_map.py").write_text(PORT_MAP.format(port=port, path=str(self._mapped)))
        (site / "port_map.pth").write_text("import _port_map\n")
        self._log = LogPipe(self.container.pid1 / "fd" / "1")
        self._first = None

    def start(self, argv, variables=()):
        """Returns the process tree. After `kill`, this is a restart with the disk kept."""
        env = {**self.container.env, **dict(variables)}
        self._first = ProcessTree(argv, env, self.home, self._log.writer)
        return self._first

    @property
    def alive(self):
        return bool(self._first and self._first.alive)

    @property
    def log(self):
        return self._log.text()

    def forward(self, body, headers=(), path="/"):
        """A POST as the proxy would make it: the status and the body of the reply."""
        try:
            if not self.alive:
                return BAD_GATEWAY
            connection = http.client.HTTPConnection("127.0.0.1", int(self._mapped.read_text()))
            try:
                connection.request("POST", path, body, dict(headers))
                response = connection.getresponse()
                return response.status, response.read()
            finally:
                connection.close()
        except (OSError, http.client.HTTPException):
            return BAD_GATEWAY

    def kill(self):
        self._mapped.unlink(missing_ok=True)
        if self._first:
            self._first.stop()

    def stop(self):
        """For good. The log can still be read."""
        self.kill()
        self._log.close()
