"""What the simulators of batch services share: routes, faults, and jobs that really run."""

import datetime
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_remotegpu.testing import Backend
from tests.simulators import processes
from tests.simulators.vast.replies import Refusal, Reply
from tests.simulators.vast.server import Handler, Server


def timestamp(seconds):
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass
class Fault:
    call: str
    reply: Reply
    times: float
    # The call takes effect all the same.
    after_effect: bool


class Cut(str):
    """The last that a stream sends before its connection breaks."""


class ServiceHandler(Handler):
    """Adds a proxy, through the service's `forward`, and replies that are streams of events."""

    def do_POST(self):
        if not self.path.startswith("/proxy/"):
            self.serve()
            return
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, content = self.server.service.forward(self.path[7:], self.headers, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def send(self, reply):
        if not isinstance(reply.body, Iterator):
            super().send(reply)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for text in reply.body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(text), text.encode()))
            if isinstance(text, Cut):
                self.close_connection = True
                return
        self.wfile.write(b"0\r\n\r\n")


class Service(Backend):
    """Use it in a `with` block. Leaving it ends every process, but changes no job's state."""

    # Each call's name, which is that of its method; then its verb and the pattern of its path.
    routes = ()

    def __init__(self, folder, image):
        self.folder, self.image = Path(folder).absolute(), image
        self.jobs, self.others, self.requests = [], [], []
        # What becomes of the next jobs, in order; after those, `usual_fate`.
        self.fates, self.usual_fate = [], "run"
        self.closing = threading.Event()
        self._faults, self._bugs, self._threads = [], [], []
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = Server(0, self._answer, self._bugs)
        self._server.RequestHandlerClass = ServiceHandler
        self._server.service = self
        self.url = self._server.url
        self.in_background(self._server.serve_forever, 0.05)
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.stop()
        for thread in self._threads:
            thread.join()
        # A client would retry the 500 and hide the failure.
        if self._bugs:
            raise RuntimeError("the simulator itself failed") from self._bugs[0]

    def billing(self):
        return [job.id for job in self.jobs if job.ended_at is None]

    def foreign(self):
        return [job.id for job in self.others if job.ended_at is None]

    def hold_boot(self):
        self.usual_fate = "wait"

    def lose_next_create(self):
        self.fail("create", None, after_effect=True)

    def fail(self, call, status, body="", times=1, headers=(), after_effect=False):
        """Answer so instead. A `status` of None resets the connection."""
        self._faults.append(Fault(call, Reply(body, status, dict(headers)), times, after_effect))

    def calls(self, name):
        return [request for request in self.requests if request.call == name]

    def in_background(self, function, *args):
        def run():
            try:
                function(*args)
            except Exception as bug:
                self._bugs.append(bug)

        self._threads.append(processes.in_background(run))

    def add(self, job):
        job.fate = self.fates.pop(0) if self.fates else self.usual_fate
        self.jobs.append(job)
        self.in_background(job.live)

    def find(self, id):
        for job in (*self.jobs, *self.others):
            if job.id == id:
                return job
        raise Refusal(self.error(404, "Not found"))

    def require(self, condition, message, status=400):
        if not condition:
            raise Refusal(self.error(status, message))

    def _answer(self, request):
        for name, verb, pattern in self.routes:
            if verb == request.method and (found := re.fullmatch(pattern, request.path)):
                request.call = name
                break
        else:
            return self.error(404, "No such route")
        self.requests.append(request)
        with self._lock:
            fault = next((f for f in self._faults if f.call == name and f.times > 0), None)
            if fault:
                fault.times -= 1
        if fault and not fault.after_effect:
            return fault.reply
        try:
            self.authorize(request)
            reply = getattr(self, name)(request, *found.groups())
        except Refusal as refusal:
            reply = refusal.reply
        return fault.reply if fault else reply


class Job:
    """A subclass's `run` follows its `fate`, and starts the `container` if it gets so far."""

    def __init__(self, service, id, body, state):
        self.service, self.id, self.body, self.state = service, id, body, state
        self.created_at, self.started_at, self.ended_at = time.time(), None, None
        self.fate = self.container = None
        self.message = ""
        self._lock = threading.Lock()

    def live(self):
        try:
            self.run()
        finally:
            if self.container:
                self.container.stop()

    def enter(self, state):
        with self._lock:
            if self.ended_at is None:
                self.state = state

    def end(self, state, message=""):
        """Returns False if it had ended already."""
        with self._lock:
            if self.ended_at is not None:
                return False
            self.state, self.message, self.ended_at = state, message, time.time()
        return True

    def ticks(self):
        """Go on for as long as this job and its simulator do."""
        while self.ended_at is None and not self.service.closing.wait(0.02):
            yield time.time()
