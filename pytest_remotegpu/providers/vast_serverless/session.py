"""One session: from the router's queue, to a worker, to its end."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ...core.model import Status
from ...errors import KeyRefused, MachineGone, ProviderError
from ...text import one_line
from ..api import Row
from .endpoints import Endpoint
from .worker import Worker

# The Worker extends a session by this much on every request. So only our lease ends it in time.
_LIFETIME_S = 60


@dataclass(frozen=True)
class Request:
    """How this run gets a session, and what runs in it."""

    route: Callable[[int], Row]
    worker_at: Callable[[str], Worker]
    # Makes the request that starts the program in the session.
    start_body: Callable[[], Row]
    cancelled: threading.Event


class Session:
    def __init__(self, label: str, endpoint: Endpoint, request: Request | None = None) -> None:
        """Without a `request` it is another run's, and can only be listed and ended."""
        self.label, self.endpoint = label, endpoint
        # Vast's own id comes only with a worker. This one is the same in every process.
        self.id = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:10]
        self.status, self.detail = Status.STARTING, "waiting for a worker"
        self.gone = False
        # If `worker` is set and `name` is not, the answer to the create was lost.
        self.worker: Worker | None = None
        self.name: str | None = None
        self._request = request
        self._place = 0
        self._grant: Row = {}
        self._started = False
        self._lock = threading.RLock()

    def claim(self) -> None:
        """One try for a worker. After a ProviderError with `worker` set, a session may exist."""
        with self._lock:
            assert self._request
            if self.gone or self.worker or self._request.cancelled.is_set():
                return
            try:
                worker = self._routed(self._request)
            except KeyRefused:
                raise
            except ProviderError as error:
                self.detail = f"waiting for a worker ({one_line(str(error), 200)})"
                return
            if not self._request.cancelled.is_set():
                self._create(worker)

    def _routed(self, request: Request) -> Worker:
        grant = request.route(self._place)
        if not grant.get("url"):
            self._place = grant.get("request_idx") or self._place
            raise ProviderError(str(grant.get("status") or "none is ready"))
        self._grant, self._place = grant, 0
        worker = request.worker_at(str(grant["url"]))
        # Check that it answers, so that a dead worker is not mistaken for a lost create.
        worker.sessions()
        return worker

    def _create(self, worker: Worker) -> None:
        self.worker = worker
        payload = {
            "lifetime": _LIFETIME_S,
            "on_close_route": "/closed",
            "on_close_payload": {"label": self.label},
        }
        body = {"auth_data": self._grant, "session_id": None, "payload": payload}
        status, reply = worker.post("/session/create", body)
        if status == 429:
            self.worker, self.detail = None, "waiting for a worker (the last one was busy)"
        elif status == 201 and isinstance(reply.get("session_id"), str):
            self.found(worker, reply["session_id"])
        else:
            raise worker.failure(status, reply)

    def found(self, worker: Worker, name: str) -> None:
        self.worker, self.name = worker, name
        self.status, self.detail = Status.RUNNING, ""
        if self._request and not self._request.cancelled.is_set():
            with contextlib.suppress(ProviderError):  # The link tries again, and reports.
                self.start()

    def start(self) -> None:
        """Safe to repeat: a worker starts one program for a session."""
        assert self._request
        if not self._started:
            self._call("/start", label=self.label, **self._request.start_body())
            self._started = True

    def exchange(self, body: bytes) -> bytes:
        """The HTTP link's transport."""
        reply = self._call("/tunnel", body=base64.b64encode(body).decode())
        try:
            return base64.b64decode(reply["body"])
        except (KeyError, TypeError, ValueError):
            raise ProviderError("the worker's answer is damaged") from None

    def _call(self, path: str, **fields: object) -> Row:
        worker, name = self.worker, self.name
        if not (worker and name):
            raise ProviderError(self.detail)
        status, reply = worker.in_session(path, self._grant, name, **fields)
        if status == 410:
            raise MachineGone("its session has ended")
        if status != 200:
            raise worker.failure(status, reply)
        return reply

    def refresh(self) -> None:
        """Raises ProviderError if its worker does not answer."""
        with self._lock:
            if self.gone:
                return
            if self.worker:
                if name := self._name_on(self.worker):
                    self.found(self.worker, name)
                elif self.name:
                    self.gone = True
                else:
                    self.worker, self.status = None, Status.STARTING
            else:
                self.claim()

    def _name_on(self, worker: Worker) -> str | None:
        return next((held.name for held in worker.sessions() if held.label == self.label), None)

    def end(self) -> None:
        with self._lock:
            if self.worker and not self.gone:
                name = self.name or self._name_on(self.worker)
                if name and not self.worker.end(name):
                    raise ProviderError(f"the worker at {self.worker.url} keeps the session")
            self.gone = True
