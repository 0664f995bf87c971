"""One worker: a thread that obeys its commands, with at most one test process at a time."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import TYPE_CHECKING

from ...protocol.commands import Collect, WorkerCommand
from ...protocol.events import Ended, Released
from ...protocol.ids import from_ranges, to_ranges
from ...protocol.runner import FileOrder, Order
from ..setup.resources import usable_memory
from .session import Session

if TYPE_CHECKING:
    from .supervisor import Supervisor


class Worker:
    def __init__(self, supervisor: Supervisor, index: int) -> None:
        self.supervisor = supervisor
        self.index = index
        self.session: Session | None = None
        # An event in place of a command asks it to end its process, and is then set.
        self._inbox: deque[WorkerCommand | threading.Event | None] = deque()
        # Readable while the inbox is not empty, so that one `select` waits for it and the process.
        self.wake, self._bell = os.pipe()
        supervisor.repeat(self._step)

    def post(self, command: WorkerCommand | threading.Event | None) -> None:
        self._inbox.append(command)
        os.write(self._bell, b".")

    def finish(self) -> threading.Event:
        done = threading.Event()
        self.post(done)
        return done

    def _step(self) -> None:
        session = self.session
        try:
            if session and self.supervisor.stopped:
                session.interrupt()
            elif session and not self._inbox:
                session.advance(self.wake)
            else:
                os.read(self.wake, 1)
                self._obey(self._inbox.popleft())
        except Exception:
            self.session = None
            raise
        if self.session and self.session.is_over:
            self._report_end(self.session)

    def _obey(self, command: WorkerCommand | threading.Event | None) -> None:
        session = self.session
        if isinstance(command, threading.Event):
            try:
                if session:
                    session.interrupt()
                    self._report_end(session)
            finally:
                command.set()
        elif not command or self.supervisor.stopped:
            pass
        elif command["do"] == "collect":
            self._collect(command)
        elif not session:
            pass  # Its process has ended meanwhile, and the controller will hear of that.
        elif command["do"] == "steal":
            tests = to_ranges(session.release())
            self.supervisor.answer(Released(t="released", w=self.index, tests=tests))
        elif command["digest"] == session.collected["digest"]:
            session.add(from_ranges(command["tests"]), command["last"])

    def _collect(self, command: Collect) -> None:
        supervisor = self.supervisor
        isolation = supervisor.isolation
        session = isolation.open(self, command) if isolation else self._open_suite(command)
        self.session = session
        if supervisor.stopped:
            return
        session.check_gpu(session.collected["reports"])
        supervisor.report_collection(
            self.index, command["file"], session.collected, command["known"]
        )
        if isolation and command["only"] and isolation.keep_waiting(self, session):
            self._report_end(session)
        elif command["only"] or not session.collected["waits"]:
            session.close()

    def _open_suite(self, command: Collect) -> Session:
        supervisor = self.supervisor
        if supervisor.restarts and (session := supervisor.restarts.open(self, command)):
            return session
        while True:
            session = Session(
                self, supervisor.server, self.order(command, None), command["alone"], ""
            )
            culprit = session.culprit
            if (
                culprit in ("", ".", *session.order["broken"])
                or not supervisor.job["despite_errors"]
            ):
                return session
            # The next process reports that file's error without importing it.
            supervisor.broken[culprit] = session.collected["reports"][0]["traceback"]
            session.close()

    def order(self, command: Collect, file: FileOrder | None) -> Order:
        supervisor = self.supervisor
        job, machine = supervisor.job, supervisor.machine
        count = len(machine.worker_variables)
        variables = {**machine.worker_variables[self.index], "REMOTE_GPU_WORKER": str(self.index)}
        if command["alone"] > 1:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join([*machine.health.gpus][: command["alone"]])
        return Order(
            scratch="",
            temp=supervisor.temp,
            env=variables,
            known=command["known"],
            broken=dict(supervisor.broken),
            worker=job["shard"] * count + self.index,
            workers=max(job["shards"], job["shard"] + 1) * count,
            shared=machine.shared,
            memory=usable_memory() // count,
            file=file,
        )

    def _report_end(self, session: Session) -> None:
        isolation = self.supervisor.isolation
        status = isolation.status_of(session) if isolation else session.status
        left_out = to_ranges(session.left_out)
        self.supervisor.answer(Ended(t="ended", w=self.index, status=status, left_out=left_out))
        self.session = None
