"""One worker: runs test processes one after another, and journals what they do."""

from __future__ import annotations

import re
import signal
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ...protocol.ids import NO_FILE, digest, is_many_files, match_ids, to_ranges
from ...protocol.journal import Record, batches
from .process import TestProcess, describe_exit

if TYPE_CHECKING:
    from .supervisor import Supervisor

EXIT_GRACE_S = 10
_PLAIN_PASS = [("setup", "passed", 3), ("call", "passed", 3), ("teardown", "passed", 3)]


class Worker:
    def __init__(self, boss: Supervisor, index: int) -> None:
        self.boss = boss
        self.journal = boss.journal
        self.index = index
        self.server = boss.server
        self.process: TestProcess | None = None
        self.file = ""
        self.rows: list[Any] = []
        self.has_run = self.testing = self.has_errors = self.gpu_is_there = False
        # The cards of an order that has the machine to itself; 0 for any other.
        self.alone = 0
        # For whoever runs failed tests again, by file: each position, and whether it was crowded.
        self.failed: dict[str, dict[int, bool]] = {}
        # Positions not yet promised to the process; `give_up` takes from it on another thread.
        self.queue: deque[int] = deque()
        self.lock = threading.Lock()
        # Positions that the process may go on to by itself, and whether it is doing so.
        self.ahead: deque[int] = deque()
        self.running_ahead = self.was_quick = False
        self.splittable = False
        # By file: its latest collection here, and the positions in it that have a result.
        self.ids: dict[str, list[str]] = {}
        self.done: dict[str, set[int]] = {}
        self.failed_before: dict[str, list[int]] = {}

    def start(self, file: str, files: list[str], lf: str) -> Record | None:
        """Start a process on `files`, and return its collection, or None if it ended first."""
        self.close()
        others = self.boss.other_files if is_many_files(file) else []
        paths = [self.boss.path_of(name) for name in (*others, *files) if name != NO_FILE]
        order = {
            "paths": paths,
            "others": paths[: len(others)],
            "loose": NO_FILE in files,
            "lf": lf,
            "hooked": self.boss.hooked,
            "env": self.boss.variables_for(self),
        }
        show = self.boss.show_output if self.boss.job["stream"] and file else None
        self.process = TestProcess(self.server, order, show)
        self.file, self.has_run, self.gpu_is_there = file, False, False
        message = self.process.receive()
        if message and message["t"] == "collected":
            return message
        if message and message["t"] == "aborted":
            # One file's collection cannot speak for a suite that has not run.
            self.boss.abort({**message, "code": message.get("code") or None} if file else message)
        elif message:
            self.process.receive(2)
            text = self.process.last_words()
            self.boss.abort({"reason": "usage", "text": text, "code": message["code"]})
        return None

    def crash_report(self, when: str, what: str = "", stack: str = "") -> Record:
        assert self.process
        what = what or describe_exit(self.process.code or 0)
        return {
            "when": when,
            "outcome": "failed",
            "traceback": f"The test process {what}.\n\n{stack}{self.process.last_words()}\n",
            "crash": [self.file, 0, f"the test process {what}"],
        }

    def open(self, file: str, known_digest: str | None) -> bool:
        """Collect a file in a fresh process, which then waits for tests to run."""
        began = time.monotonic()
        found = self.start(file, self.boss.files_in(file), self.boss.lf_mode)
        if not found:
            if self.boss.stopped:
                return False
            report = {**self.crash_report("collect"), "nodeid": file}
            found = {"rows": [], "reports": [report], "warnings": [], "count": 0, "deselected": 0}
        self.suspect_gpu(found["reports"])
        self.rows = found["rows"]
        self.has_errors = any(each["outcome"] == "failed" for each in found["reports"])
        ids = [row[0] for row in self.rows]
        if ids != self.ids.get(file, ids):
            moved = match_ids(self.ids[file], ids)
            self.done[file] = {moved[each] for each in self.done[file] if each in moved}
            with self.lock:
                self.queue = deque(moved[each] for each in self.queue if each in moved)
        self.ids[file] = ids
        self.done.setdefault(file, set())
        self.failed_before[file] = found.get("failed_before", [])
        fields: Record = {"w": self.index, "file": file, "digest": digest(ids)}
        if fields["digest"] != known_digest:
            for rows in batches(self.rows):
                self.journal.append("tests", w=self.index, rows=rows)
            self.send_ahead(found)
            fields.update(
                listed=True,
                count=found["count"],
                deselected=found["deselected"],
                failed_before=to_ranges(self.failed_before[file]),
            )
        self.journal.append("collected", ms=round((time.monotonic() - began) * 1000), **fields)
        return bool(ids)

    def send_ahead(self, message: Record) -> None:
        """Journal the reports and warnings that belong to this worker's next record."""
        for key in ("reports", "warnings"):
            for values in batches([self.journal.fit(each) for each in message.get(key, ())]):
                self.journal.append(key, w=self.index, values=values)

    def collect(self, file: str) -> None:
        self.open(file, None)
        self.rest()

    def rest(self) -> None:
        if not is_many_files(self.file):
            self.close()

    def is_open(self, file: str) -> bool:
        return bool(self.process and self.process.code is None and self.file == file)

    def run(self, positions: list[int]) -> None:
        """Run tests of the open file. After a crash, the rest run in a fresh process."""
        file = self.file
        with self.lock:
            self.queue = deque(positions)
            self.splittable = True
        self.boss.machine.health.routine()
        self.was_quick = False
        self.journal.append("started", w=self.index)
        while self.queue and not self.boss.stopped:
            if not self.is_open(file):
                before = self.ids[file]
                if not self.open(file, digest(before)):
                    break
                self.splittable = before == self.ids[file]
            current = self.take()
            while current is not None and not self.boss.stopped:
                # pytest must know the next test to tell which fixtures to tear down.
                following = self.take()
                sound = self.run_test(current, following)
                while self.ahead and not self.running_ahead:
                    with self.lock:
                        self.queue.appendleft(self.ahead.pop())
                if not sound:
                    with self.lock:
                        # Positions may mean other tests in the next process.
                        self.splittable = False
                        if following is not None:
                            self.queue.appendleft(following)
                    break
                current = following
        with self.lock:
            self.queue.clear()
        self.rest()

    def take(self) -> int | None:
        with self.lock:
            waiting = self.ahead or self.queue
            return waiting.popleft() if waiting else None

    def run_test(self, position: int, following: int | None) -> bool:
        """Run one test, and return whether its process may run another."""
        assert self.process
        boss, began, cold = self.boss, time.monotonic(), not self.has_run
        self.has_run = self.testing = True
        if not self.running_ahead:
            # Quick tests would spend most of their time waiting for us. Most stay free to be moved.
            with self.lock:
                count = min(len(self.queue) // 4, 200) if self.was_quick else 0
                self.ahead.extend(self.queue.popleft() for _ in range(count))
            self.process.send([position, following, *self.ahead])
        elif not self.process.received and len(self.ahead) > 10:
            # Results are cheaper in batches, but the process must not run dry meanwhile.
            time.sleep(min(len(self.ahead), 100) / 1e4)
        message = self.process.receive(boss.job["test_timeout"] or 1e8)
        self.testing = self.running_ahead = bool(
            message and message.get("more") and not boss.stopped
        )
        self.was_quick = time.monotonic() < began + 0.03
        if message and message["t"] == "aborted":
            boss.abort(message)
        if boss.stopped:
            return False
        survived = bool(message and message["t"] == "result")
        if not message or not survived:
            message = self.end_dead_test(message is None, began)
        reports, sound = message["reports"], survived and "spoilt" not in message
        if not sound:
            if survived:
                self.close(False)
            boss.machine.health.recheck(True)
        elif "used" not in message:
            self.suspect_gpu(reports)
        if "used" in message:
            boss.note_gpu_use()
        failures = sum(each["outcome"] == "failed" for each in reports)
        crowded = bool(message.get("oom") and boss.job["shared"] and not self.alone)
        fields: Record = {key: message[key] for key in ("mb", "cpu", "numbers") if key in message}
        fields.update(w=self.index, p=position, **{"cold": True} if cold else {})
        shape = [(each["when"], each["outcome"], len(each)) for each in reports]
        if shape == _PLAIN_PASS and not message["warnings"] and "numbers" not in fields:
            self.journal.append("pass", ms=[each["ms"] for each in reports], **fields)
        else:
            self.send_ahead(message)
            self.journal.append("result", crowded=crowded, **fields)
        self.done[self.file].add(position)
        if failures and (crowded or boss.job["reruns"]):
            self.failed.setdefault(self.file, {})[position] = crowded
        else:
            boss.count_failures(failures)
        return sound

    def end_dead_test(self, silent: bool, began: float) -> Record:
        """The reports of a test whose process has died, or is past `test-timeout`."""
        process, limit = self.process, self.boss.job["test_timeout"]
        assert process
        spent = {"ms": round((time.monotonic() - began) * 1000)}
        if silent and process.code is None:
            crash = self.crash_report(
                "call", f"hit the test-timeout of {limit:g} s", process.stack()
            )
        else:
            process.receive(EXIT_GRACE_S)
            if process.code == -signal.SIGTERM:
                time.sleep(2)  # If the whole machine is being shut down, the test is not to blame.
            crash = self.crash_report("call")
        self.boss.coverage_lost(self.file)
        process.kill_all()
        process.release()
        self.process = None
        around = [{"when": when, "outcome": "passed"} for when in ("setup", "teardown")]
        return {"reports": [around[0], {**crash, **spent}, around[1]], "warnings": []}

    def suspect_gpu(self, reports: list[Record]) -> None:
        """Without a GPU, tests skip or fail in all sorts of ways."""
        others = [each for each in reports if each["outcome"] != "passed"]
        names_it = any(re.search("(?i)cuda|gpu|nvml", r.get("crash", "   ")[2]) for r in others)
        if names_it or (others and not self.gpu_is_there):
            self.boss.machine.health.recheck(names_it)
            self.gpu_is_there = True

    def close(self, sound: bool = True) -> int:
        """Let the process end, journal what it has to say last, and return pytest's code."""
        process = self.process
        if not process:
            return 0
        process.end_orders()
        last: Record = {}
        while True:
            # Nothing is lost by not waiting for the threads of a process that ran no test.
            message = process.receive(1 if last and not self.has_run else EXIT_GRACE_S)
            if not message:
                break
            if message["t"] == "aborted":
                self.boss.abort(message)
            elif message["t"] == "finished":
                last = message
        self.boss.add_coverage(last.get("coverage", {}))
        if self.file and not last:
            self.boss.coverage_lost(self.file)
        if self.has_run and sound:
            self.report_ending(process, last)
        process.release()
        self.process = None
        return int(last.get("code", 5))

    def report_ending(self, process: TestProcess, last: Record) -> None:
        closing = {key: last[key] for key in ("summary", "properties", "warnings") if last.get(key)}
        if closing:
            self.journal.append("closing", **self.journal.fit(closing))
        if "hint" in last:
            self.boss.warn(last["hint"])
        if self.boss.stopped:
            return
        if process.code is None:
            self.boss.warn(
                f"The process of {self.file} was still alive {EXIT_GRACE_S} s after its last "
                "test, and was killed. Its results stand."
            )
        elif not last or process.code not in (0, last.get("usual_code")):
            text = f"The test process {describe_exit(process.code)} after its last test."
            self.journal.append(
                "bad_exit",
                file=self.file,
                text=f"{text}\n\n{process.last_words()}".strip(),
                code=process.code if process.code > 0 else 1,
            )
