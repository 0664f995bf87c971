"""Gets the machine ready and oversees its workers, on any link. It never loads CUDA."""

from __future__ import annotations

import base64
import glob
import os
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ...protocol.ids import NO_FILE, is_many_files
from ...protocol.journal import Journal, Record, batches
from ..setup.prepare import Machine
from ..setup.shell import SetupError
from .process import ForkServer
from .worker import Worker


class Supervisor:
    """Each worker has a thread, which does what is put in its inbox."""

    machine: Machine
    kind_of_worker: Callable[[Any, int], Worker] = Worker

    def __init__(self, home: str, journal: Journal) -> None:
        self.home = home
        self.journal = journal
        self.job: Record = {}
        self.workers: list[Worker] = []
        self.inboxes: list[queue.Queue[Callable[[], object]]] = []
        self.paths: dict[str, str] = {}
        self.files: list[str] = []
        self.other_files: list[str] = []
        self.hooked: list[str] = []
        self.lf_mode = ""
        self.failures = 0
        self.stopped = self.gpu_used = False
        self.covered: dict[str, set[Any]] = {}
        self.add_inbox()

    def add_inbox(self) -> None:
        inbox: queue.Queue[Callable[[], object]] = queue.Queue()

        def work() -> None:
            while True:
                try:
                    inbox.get()()
                except SetupError as error:
                    self.fail(*error.args)
                except Exception:
                    self.fail("agent", traceback.format_exc(), True)
                inbox.task_done()

        self.inboxes.append(inbox)
        threading.Thread(target=work, daemon=True).start()

    def start(self, message: Record) -> None:
        source = message["job"]["source"]
        root = source.get("path") or os.path.join(self.home, "project", source["name"])
        job: Any = {**message["job"], "home": self.home, "root": os.path.realpath(root)}
        self.job = job
        self.journal.output_left = job["output_limit"]
        self.machine = machine = Machine(job, self.journal)
        machine.prepare()
        job["shared"] = machine.shared
        self.server = ForkServer(job, machine.python, machine.environment)
        for index in range(len(machine.seats)):
            self.workers.append(self.kind_of_worker(self, index))
            if index:
                self.add_inbox()
        # While the server loads pytest.
        summary = machine.summary()
        machine.health.check_project(machine.python)
        self.journal.append("phase", name="collecting")
        self.discover(summary)

    def discover(self, summary: list[str]) -> None:
        """Find the test files as pytest would, conftests and all, without importing them."""
        worker = self.workers[0]
        found = worker.start("", [NO_FILE], "")
        if not found:
            if not self.stopped:
                text = worker.crash_report("collect")["traceback"]
                self.abort({"reason": "internal", "text": text})
            return
        # No test ran here, so this is what the project's hooks make of "nothing collected".
        empty_code = worker.close()
        self.paths, self.hooked = found["found"], found["hooked"]
        self.files = list(self.paths)
        if self.job["lf"]:
            self.choose_last_failed(worker)
        for files in batches(self.files):
            self.journal.append("files", w=0, values=files)
        worker.send_ahead(found)
        self.journal.append(
            "discovered",
            workers=len(self.workers),
            header=self.journal.fit([*summary, *found["header"]]),
            empty_code=empty_code,
            skipped_files=len(self.paths) - len(self.files),
        )

    def choose_last_failed(self, worker: Worker) -> None:
        """`--lf` runs everything unless a known failure is among the selected tests."""
        failed = {nodeid.partition("::")[0] for nodeid in self.job["lastfailed"]}
        suspects = [
            file
            for file in self.files
            if any(file == each or file.startswith(each + "/") for each in failed)
        ]
        self.lf_mode = "" if failed else "only"
        for file in suspects:
            found = worker.start("", [file], "") or {}
            worker.close()
            if found.get("failed_before"):
                self.lf_mode = "only"
                if found["failed_at_top_level"]:
                    self.lf_mode, self.files = "prune", suspects
                    break

    def make_room(self, worker: Worker, alone: int, fresh: bool) -> None:
        """The others are idle by now, but with `isolate=none` their processes hold GPU memory."""
        if fresh or alone != worker.alone:
            worker.close()
        worker.alone = alone
        for other in self.workers if alone else ():
            if other is not worker:
                other.close()

    def variables_for(self, worker: Worker) -> dict[str, str]:
        variables = {**self.machine.seats[worker.index], "REMOTE_GPU_WORKER": str(worker.index)}
        if worker.alone > 1:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(
                [*self.machine.health.cards][: worker.alone]
            )
        return variables

    def note_gpu_use(self) -> None:
        if not self.gpu_used:
            self.gpu_used = True
            self.journal.append("gpu_used")

    def files_in(self, name: str) -> list[str]:
        return self.files if is_many_files(name) else [name]

    def path_of(self, file: str) -> str:
        default = os.path.join(self.job["root"], self.job["rootdir"], file)
        return self.paths.get(file) or os.path.normpath(default)

    def finish(self) -> None:
        for inbox in self.inboxes[1:]:
            inbox.join()
        for worker in self.workers:
            worker.close()
        self.send_artifacts()
        self.journal.append("end")

    def send_artifacts(self) -> None:
        folder = os.path.join(self.job.get("root", ""), self.job["cwd"])
        names: set[str] = set()
        for pattern in self.job["artifacts"]:
            for match in glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True):
                inside = (os.path.join(top, n) for top, _, files in os.walk(match) for n in files)
                names.update([match] if os.path.isfile(match) else filter(os.path.isfile, inside))
        room = self.job["artifact_limit"]
        since = self.machine.fresh_since if self.workers else 0
        # A kept machine still has what earlier runs have written.
        for path in sorted(n for n in names if os.path.getmtime(n) >= since):
            name = os.path.relpath(path, folder)
            # Each file counts for a disk block at least, which bounds their number too.
            size = os.path.getsize(path)
            if max(size, 4096) > room:
                self.warn(f"The artifact {name} was left behind: it is past the size limit.")
                continue
            room -= max(size, 4096)
            with open(path, "rb") as file:
                for offset in range(0, size or 1, 1 << 19):
                    data = base64.b64encode(file.read(min(1 << 19, size - offset))).decode()
                    self.journal.append("artifact", path=name, offset=offset, data=data)

    def add_coverage(self, measured: dict[str, list[Any]]) -> None:
        """Journal the lines or arcs that no earlier process of this machine has covered."""
        for path, points in measured.items():
            name = self.machine.source_name(path)
            if name is None:
                continue
            first = name not in self.covered
            known = self.covered.setdefault(name, set())
            new = {tuple(each) if isinstance(each, list) else (each,) for each in points} - known
            known |= new
            if new or first:
                self.journal.append("coverage", path=name, points=sorted(new))

    def coverage_lost(self, file: str) -> None:
        if self.job["coverage"]:
            self.warn(f"Coverage is too low: a process of {file} died before it saved its data.")

    def count_failures(self, count: int) -> None:
        self.failures += count
        if 0 < self.job["maxfail"] <= self.failures:
            self.stopped = True

    def show_output(self, text: str) -> None:
        if self.journal.output_left > 0:
            self.journal.append("output", text=self.journal.fit(text))
            if self.journal.output_left <= 0:
                self.warn("This machine's output is past the size limit; the rest is cut.")

    def warn(self, text: str) -> None:
        self.journal.append("note", text=text)

    def abort(self, message: Record) -> None:
        """pytest ended the session by itself, which ends the whole run."""
        if not self.stopped:
            self.stopped = True
            text = self.journal.fit(message["text"])
            self.journal.append(
                "aborted", reason=message["reason"], text=text, code=message.get("code")
            )

    def fail(self, step: str, text: str, blames_host: bool) -> None:
        self.stopped = True
        self.journal.append("failed", step=step, text=self.journal.fit(text), host=blames_host)
