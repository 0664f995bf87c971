"""Obeys the messages of a live link."""

from __future__ import annotations

import threading

from ...protocol.ids import from_ranges
from ...protocol.journal import Record
from .liveworker import LiveWorker
from .process import ForkServer
from .supervisor import Supervisor


class Dispatcher(Supervisor):
    """Each worker obeys its messages in order; `stop` and `yield` act at once."""

    kind_of_worker = LiveWorker
    workers: list[LiveWorker]  # type: ignore[assignment]

    preloads = False
    _plain: ForkServer | None = None
    _starting = threading.Lock()
    # Set when the journal has a record that the controller must answer.
    awaits_orders = threading.Event()

    def start(self, message: Record) -> None:
        self.preloads = bool(message["job"]["preload"])
        super().start({"job": {**message["job"], "live": True}})

    def plain_server(self) -> ForkServer:
        """One without preloaded modules, started when the first file needs it."""
        if not self.job["preload"]:
            return self.server
        with self._starting:
            job, machine = {**self.job, "preload": None}, self.machine
            self._plain = self._plain or ForkServer(job, machine.python, machine.environment)
            return self._plain

    def end_servers(self) -> None:
        for server in filter(None, [self.server, self._plain]) if self.workers else ():
            server.close()

    def obey(self, message: Record) -> None:
        action = message["do"]
        if action == "stop":
            self.stopped = True
            for worker in self.workers:
                worker.interrupt()
        elif action == "yield":
            self.workers[message["w"]].give_up(from_ranges(message["positions"]))
        elif action == "start":
            self.inboxes[0].put(lambda: self.start(message))
        elif action == "finish":
            self.inboxes[0].put(self.finish)
        else:
            self.inboxes[message["w"]].put(lambda: self.work(message))

    def work(self, message: Record) -> None:
        if self.stopped:
            return
        worker, file = self.workers[message["w"]], message["file"]
        self.make_room(worker, message.get("alone", 0), message.get("fresh", False))
        for each in self.workers if worker.alone else ():
            if each.waiting:
                each.close_all()
        if message["do"] == "collect":
            worker.collect(file)
        elif worker.is_open(file):
            worker.confirm()
        else:
            worker.open(file, message["digest"])
        if message["do"] == "run" and worker.is_open(file):
            worker.run(from_ranges(message.get("positions", [[0, len(worker.rows)]])))
        self.journal.append("idle", w=worker.index)
        self.awaits_orders.set()

    def finish(self) -> None:
        for worker, inbox in zip(self.workers[1:], self.inboxes[1:]):
            inbox.put(worker.close_all)
        for worker in self.workers[:1]:
            worker.close_all()
        super().finish()
