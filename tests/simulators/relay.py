"""A TCP relay on 127.0.0.1 that breaks the way networks do."""

import contextlib
import socket
import struct
import threading

from tests.simulators.processes import in_background

LOOPBACK = "127.0.0.1"


def reset_on_close(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _bind(port):
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind((LOOPBACK, port))
    return bound


class Relay:
    """Forwards `port` to `target_port`. While the target is None or down, it hangs up."""

    host = LOOPBACK

    def __init__(self, target_port=None):
        self.target_port = target_port
        self.connections = 0
        self._links = set()
        self._bytes_until_cut = None
        self._lock = threading.RLock()
        self._listener = None
        # Never listens. It keeps the port ours while connections are being refused.
        self._reservation = _bind(0)
        self.port = self._reservation.getsockname()[1]
        self.refuse(False)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def cut(self):
        """Reset the current connections."""
        with self._lock:
            for link in self._links:
                link.cut()

    def freeze(self):
        """Silence the current connections, with no end of file on either side."""
        with self._lock:
            for link in self._links:
                link.frozen = True

    def cut_after(self, nbytes):
        """Reset, once, the connection that carries the `nbytes`th byte from now, either way."""
        with self._lock:
            self._bytes_until_cut = nbytes

    def refuse(self, refusing=True):
        """Refuse new connections, or take them again. Current ones are left alone."""
        with self._lock:
            if refusing and self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)
                self._listener = None
            elif not refusing and not self._listener and self._reservation:
                self._listener = _bind(self.port)
                self._listener.listen(64)
                in_background(self._accept, self._listener)

    def stop(self):
        with self._lock:
            self.refuse()
            self.cut()
            if self._reservation:
                self._reservation.close()
                self._reservation = None

    def _accept(self, listener):
        with listener, contextlib.suppress(OSError):
            while True:
                in_background(self._serve, listener.accept()[0])

    def _serve(self, client):
        with client, socket.socket() as server:
            link = _Link(client, server, self._allowance)
            with self._lock:
                self.connections += 1
                port = self.target_port
                if not (port and self._reservation) or server.connect_ex((LOOPBACK, port)):
                    return
                self._links.add(link)
            link.run()
            with self._lock:
                self._links.remove(link)

    def _allowance(self, size):
        """How many of `size` bytes may pass, and whether the cut comes after them."""
        with self._lock:
            left = self._bytes_until_cut
            if left is None:
                return size, False
            self._bytes_until_cut = left - size if left > size else None
            return min(size, left), left <= size


class _Link:
    def __init__(self, client, server, allowance):
        self.frozen = False
        self._ends = (client, server)
        self._allowance = allowance
        self._was_cut = threading.Event()
        for end in self._ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Lets a send to a peer that reads nothing notice a cut.
            end.settimeout(0.2)

    def run(self):
        answers = in_background(self._pump, *reversed(self._ends))
        self._pump(*self._ends)
        answers.join()

    def cut(self):
        self._was_cut.set()
        for end in self._ends:
            with contextlib.suppress(OSError):
                reset_on_close(end)
                end.shutdown(socket.SHUT_RD)  # Wakes our reader; the peer sees nothing of it.

    def _pump(self, source, sink):
        try:
            while data := self._patiently(source.recv, 65536):
                size, then_cut = self._allowance(len(data))
                data = data[:size]
                while data:
                    data = data[self._patiently(sink.send, data) :]
                if then_cut:
                    raise ConnectionAbortedError
            self._patiently(sink.shutdown, socket.SHUT_WR)
        except OSError:
            if self.frozen:
                self._was_cut.wait()
            self.cut()

    def _patiently(self, operation, argument):
        while not (self.frozen or self._was_cut.is_set()):
            with contextlib.suppress(TimeoutError):
                return operation(argument)
        raise ConnectionAbortedError
