"""Gets the machine ready and oversees its workers, on any link."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import queue
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from ...protocol import events, runner
from ...protocol.commands import Command
from ...protocol.items import Row, abbreviate_rows
from ...protocol.journal import Journal, batches, dump
from ...protocol.spec import Job, JobSpec
from ..setup.prepare import Machine
from ..setup.shell import SetupError
from .process import ForkServer
from .worker import Worker

if TYPE_CHECKING:
    from ..cache.channel import Channel
    from .debugger import DebuggerRelay
    from .isolation import FileIsolation
    from .restarts import Restarts
    from .session import Session

_FALLOC_FL_KEEP_SIZE = 1
_JOURNAL_RESERVE = 16 << 20


class Supervisor:
    job: Job
    machine: Machine
    server: ForkServer
    cache_channel: Channel

    def __init__(self, home: str, journal: Journal) -> None:
        self.home = home
        self.journal = journal
        self.workers: list[Worker] = []
        self.isolation: FileIsolation | None = None
        self.restarts: Restarts | None = None
        self._servers: list[ForkServer] = []
        # One for each stay of a process in the debugger.
        self.debuggers: list[DebuggerRelay] = []
        self.stopped = self.gpu_used = False
        # Set when the journal has an event that the controller must answer.
        self.needs_answer = threading.Event()
        # Features add to these: what to do when a process has ended, and before the end.
        self.after_process: list[Callable[[Session], None]] = []
        self.before_end: list[Callable[[], None]] = []
        # Collectors that have killed a process, each with its error.
        self.broken: dict[str, str] = {}
        # The digest of the last listing that was journaled, by scope, and the whole suite's rows.
        self.listed: dict[str | None, str] = {}
        self._rows: list[Row] = []
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.repeat(lambda: self._chores.get()())
        threading.Thread(target=self._watch_disk, daemon=True).start()

    def repeat(self, step: Callable[[], None]) -> None:
        """Call `step` for ever on a thread of its own, and report whatever it raises."""

        def work() -> None:
            while True:
                try:
                    step()
                except SetupError as error:
                    self.fail(*error.args)
                except Exception:
                    self.fail("agent", traceback.format_exc(), True)

        threading.Thread(target=work, daemon=True).start()

    def _watch_disk(self) -> None:
        """A full disk breaks pytest and the agent in many ways, few of which would say why."""
        # With blocks of its own, the journal can still take the news.
        with contextlib.suppress(AttributeError, OSError), open(self.journal.path, "ab") as file:
            sizes = map(ctypes.c_long, (0, _JOURNAL_RESERVE))
            ctypes.CDLL(None).fallocate(file.fileno(), _FALLOC_FL_KEEP_SIZE, *sizes)
        try:
            while True:
                time.sleep(1)
                with tempfile.TemporaryFile(dir=self.home) as probe:
                    probe.write(bytes(9999))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.fail("agent", str(error), False)

    def obey(self, command: Command) -> None:
        """Never blocks, since the caller also delivers the lease."""
        if command["do"] == "start":
            job = command["job"]
            self._chores.put(lambda: self.start(job))
        elif command["do"] == "stop":
            self.stop()
        elif command["do"] == "finish":
            self._chores.put(self.finish)
        elif command["do"] == "collect" or command["do"] == "run" or command["do"] == "steal":
            self.workers[command["w"]].post(command)
        elif command["do"] == "typed" and self.job["debugger"]:
            self.debuggers[command["n"]].typed(command["n"], command["line"])
        else:
            self.fail("agent", f"unknown command {command['do']}", True)

    def start(self, spec: JobSpec) -> None:
        source = spec["source"]
        root = source.get("path") or os.path.join(self.home, "project", source["name"])
        self.job = job = cast(Job, {**spec, "home": self.home, "root": os.path.realpath(root)})
        self.journal.output_left = job["output_limit"]
        self.machine = machine = Machine(job, self.journal)
        if job["caches"]:
            from ..cache.caches import Caches

            Caches(self, job["caches"]).prepare_machine()
        else:
            machine.prepare()
        # No longer than plain pytest's folder, since a socket's path has only 108 bytes.
        variables = machine.environment
        temp_root = variables.get("PYTEST_DEBUG_TEMPROOT") or variables.get("TMPDIR")
        self.temp = os.path.join(temp_root or tempfile.gettempdir(), os.urandom(4).hex())
        self._seed_cache()
        if job["watch_files"]:
            from .sync_back import ChangeSender

            self.before_end.append(ChangeSender(self).send)
        self.server = self.new_server(job["preload"], machine.postponed)
        self._add_features()
        self.workers = [Worker(self, index) for index in range(len(machine.worker_variables))]
        # While the server loads pytest.
        header = machine.summary()
        machine.health.check_project(machine.python)
        self.journal.append(events.Phase(t="phase", name="collecting"))
        ready = events.Ready(
            t="ready", workers=len(self.workers), header=header, skipped_files=0, status=None
        )
        if job["isolate"] == "file" and self.isolation:
            self.isolation.discover(ready)
        self.answer(self.journal.fit(ready))

    def new_server(
        self, preload: list[str], meanwhile: Iterable[Callable[[], None]] = ()
    ) -> ForkServer:
        job, machine = self.job.copy(), self.machine
        job["preload"] = preload
        server = ForkServer(job, machine.python, machine.environment, meanwhile)
        self._servers.append(server)
        return server

    def _add_features(self) -> None:
        job = self.job
        if job["isolate"] == "file":
            from .isolation import FileIsolation

            self.isolation = FileIsolation(self)
        if job["preload_after_crash"]:
            from .restarts import Restarts

            self.restarts = Restarts(self)
        if job["coverage"]:
            from .coverage import CoverageSender

            self.after_process.append(CoverageSender(self).add)
        if job["output_files"]:
            from .output_files import OutputSender

            self.after_process.append(OutputSender(self).send)
        if job["artifacts"]:
            from .artifacts import send_artifacts

            self.before_end.append(lambda: send_artifacts(self))

    def _seed_cache(self) -> None:
        """pytest then applies `--lf` and `--ff` itself. The processes never write this file."""
        folder = self.home + "/cache/v/cache"
        os.makedirs(folder, exist_ok=True)
        with open(folder + "/lastfailed", "wb") as file:
            file.write(dump(dict.fromkeys(self.job["lastfailed"], True)))

    def stop(self) -> None:
        self.stopped = True
        for worker in self.workers:
            worker.post(None)

    def finish(self) -> None:
        for done in [worker.finish() for worker in self.workers]:
            done.wait()
        if self.workers:
            for action in self.before_end:
                action()
            shutil.rmtree(self.temp, ignore_errors=True)
        self.answer(events.Marker(t="end"))

    def end_servers(self) -> None:
        if self.workers:
            for server in self._servers:
                server.close()
            shutil.rmtree(self.temp, ignore_errors=True)

    def has_quick_tests(self) -> bool:
        return any(w.session and len(w.session.batch) > 2 for w in self.workers)

    # What goes into the journal.

    def answer(self, event: events.Event) -> None:
        self.journal.append(event)
        self.needs_answer.set()

    def send_ahead(self, worker: int, kind: events.PartKind, values: list[Any]) -> None:
        if kind in ("reports", "warnings", "properties"):
            values = [self.journal.fit(value) for value in values]
        for batch in batches(values):
            self.journal.append(events.Part(t="part", w=worker, of=kind, values=batch))

    def report_collection(
        self, worker: int, file: str | None, found: runner.Collected, known: str | None
    ) -> None:
        event = events.Collected(
            t="collected", w=worker, file=file, digest=found["digest"], ends=not found["waits"]
        )
        # Each listing refers to the one before, so no other worker's may come between.
        with self.journal.changed:
            rows = found["rows"]
            if rows is not None and found["digest"] not in (known, self.listed.get(file)):
                self.listed[file] = found["digest"]
                self.send_ahead(worker, "rows", rows if file else abbreviate_rows(rows, self._rows))
                self._rows = self._rows if file else rows
                self.send_ahead(worker, "reports", found["reports"])
                self.send_ahead(worker, "warnings", found["warnings"])
                event["listing"] = self.journal.fit(found["listing"])
            self.answer(event)

    def note_gpu_use(self) -> None:
        if not self.gpu_used:
            self.gpu_used = True
            self.journal.append(events.Marker(t="gpu_used"))

    def show_output(self, text: str) -> None:
        if self.journal.output_left > 0:
            self.journal.append(events.Text(t="output", text=self.journal.fit(text)))
            if self.journal.output_left <= 0:
                self.warn("This machine's output is past the size limit; the rest is cut.")

    def warn(self, text: str) -> None:
        self.journal.append(events.Text(t="note", text=text))

    def fail(self, step: str, text: str, blames_host: bool) -> None:
        self.stop()
        text = self.journal.fit(text)
        self.answer(events.Failed(t="failed", step=step, text=text, host=blames_host))
