"""One test process, from its collection to its exit: its queue, its results, and its death."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import signal
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ...protocol import events, runner
from ...protocol.events import Report
from ...protocol.ids import digest, to_ranges
from ...protocol.runner import describe_exit
from .process import SHUTDOWN_S, ForkServer, TestProcess

if TYPE_CHECKING:
    from .timeouts import ImportWatch
    from .worker import Worker

# How long a process gets to exit once pytest has returned, or once it is interrupted.
_GRACE_S = 10
_FOR_EVER = 1e8
_QUICK_TEST_S = 0.03
_LONGEST_BATCH = 200
_PLAIN_PASS = [
    (when, "passed", {"when", "outcome", "ms"}) for when in ("setup", "call", "teardown")
]


class Session:
    def __init__(
        self, worker: Worker, server: ForkServer, order: runner.Order, alone: int, name: str
    ) -> None:
        """Returns once the process has collected, or has failed to. `name` is its file, if any."""
        self.name = name
        self.supervisor = supervisor = worker.supervisor
        self.journal = supervisor.journal
        self.worker = worker.index
        self.order = order
        self.alone = alone
        # The tests that have no result yet, in order.
        self.pending: OrderedDict[int, None] = OrderedDict()
        # The first few of those, which the process has been told of. They cannot be stolen.
        self.batch: deque[int] = deque()
        # What it was given at first; None until then. A loop of the project's own runs only these.
        self.assigned: list[int] | None = None
        self.is_last = self.is_asking = self.has_asked = self.was_quick = self.is_over = False
        # When the running test began; None while none runs.
        self.since: float | None = None
        self.has_run = self.has_failed = self.is_corrupted = self.gpu_is_there = False
        self.finished: runner.Finished | None = None
        self.status: events.Status | None = None
        self.left_out: list[int] = []
        # The collector in whose code it died.
        self.culprit = ""
        is_search = order["file"] and not name
        show = supervisor.show_output if supervisor.job["stream"] and not is_search else None
        self.process = TestProcess(server, order, show)
        self.watch: ImportWatch | None = None
        self.receive: Callable[..., runner.Message | None] = self.process.receive
        if supervisor.job["debugger"]:
            from .debugger import DebuggerRelay

            self.relay = DebuggerRelay(self)
            self.receive = self.relay.receive
        self.collected = self._collect()

    # Collecting.

    def _collect(self) -> runner.Collected:
        process, job = self.process, self.supervisor.job
        watch = None
        if job["test_timeout"]:
            from .timeouts import ImportWatch

            self.watch = watch = ImportWatch(process, job["test_timeout"])
        name = ""
        hang = None
        while not (self.supervisor.stopped or hang):
            message = self.receive(0.2)
            if not message:
                if process.code is not None:
                    break
                hang = watch.check() if watch else None
            elif message["t"] == "collected":
                return message
            elif message["t"] == "collecting":
                name = message["name"]
                if watch:
                    watch.reset()
            elif message["t"] == "finished":
                self.finished = message
                break
        reports = []
        if not self.finished:
            self.culprit = name or "."
            crash = self._crash_report("collect", self.name or name, *hang or ())
            crash["nodeid"] = self.name or self.culprit
            reports.append(crash)
            process.kill_all()
        listing = events.Listing(count=0, deselected=0, header=[], notes=[])
        return runner.Collected(
            t="collected",
            digest=digest([name, str(len(reports))]),
            rows=[],
            listing=listing,
            reports=reports,
            warnings=[],
            waits=False,
        )

    def has_taken_preloaded(self) -> bool:
        """Whether it has collected, and has by then imported all that its server had preloaded."""
        marker = os.path.join(self.process.scratch, runner.ALL_TAKEN)
        return self.collected["waits"] and os.path.exists(marker)

    def _crash_report(self, when: str, path: str, what: str = "", stack: str = "") -> Report:
        what = what or describe_exit(self.process.code or 0)
        return Report(
            when=when,
            outcome="failed",
            traceback=f"The test process {what}.\n\n{stack}{self.process.last_words()}\n",
            crash=[path, 0, f"the test process {what}"],
        )

    # Running.

    def add(self, tests: list[int], last: bool) -> None:
        self.pending.update(dict.fromkeys(tests))
        self.is_last = last

    def release(self) -> list[int]:
        # The first test stays in any case, so that every process gets something done.
        spare = itertools.islice(self.pending, max(1, len(self.batch)), None)
        tests = list(spare) if self.has_asked else []
        for index in tests:
            del self.pending[index]
        self.is_last &= not tests
        return tests

    def advance(self, wake: int) -> None:
        """Feed the process, and wait for its next message or for a command."""
        self._feed()
        if self.is_over:
            return
        process = self.process
        if len(self.batch) > 10 and not process.received:
            # Results are cheaper in batches, but the process must not run dry meanwhile.
            time.sleep(min(len(self.batch), 100) / 1e4)
        message = self.receive(self._time_left(), wake)
        if not message:
            if process.code is not None or self._time_left() <= 0:
                self._died()
        elif message["t"] == "result":
            self._result(message)
        elif message["t"] == "next":
            self._next(message)
        elif message["t"] == "started":
            self._started(message["i"])
        elif message["t"] == "ending":
            self.close()
        else:
            raise RuntimeError(f"unexpected message {message['t']}")

    def _time_left(self) -> float:
        limit = self.supervisor.job["test_timeout"]
        return self.since + limit - time.monotonic() if self.since and limit else _FOR_EVER

    def _feed(self) -> None:
        count = len(self.pending)
        if self.assigned is None and count:
            self.assigned, self.since = list(self.pending), time.monotonic()
            self.process.send(runner.Begin(tests=to_ranges(self.assigned)))
        elif not (self.is_asking or self.assigned is None):
            pass
        elif count > 1 or (count and self.is_last):
            # Quick tests would mostly wait for us. Three quarters stay free to be stolen.
            size = 2 + min(count // 4, _LONGEST_BATCH) * self.was_quick
            self.batch = deque(itertools.islice(self.pending, size))
            ends = self.is_last and len(self.batch) == count
            self.is_asking, self.since = False, time.monotonic()
            self.process.send([*self.batch, *[None] * ends])
        elif self.is_last:
            self.close()
        else:
            self.supervisor.needs_answer.set()

    def _next(self, message: runner.Next) -> None:
        # pytest has been told of the batch's next test, and of no other.
        self.batch = deque(itertools.islice(self.batch, 1))
        self.is_asking = self.has_asked = True
        self.since = None
        if message["new_file"]:
            self.gpu_is_there = False
            self.supervisor.machine.health.routine()

    def _started(self, index: int) -> None:
        self.since = time.monotonic()
        if index in self.pending:
            self.pending.move_to_end(index, last=False)

    def _result(self, message: runner.Result, fatal: bool = False) -> None:
        supervisor, now = self.supervisor, time.monotonic()
        index, reports = message["i"], message["reports"]
        self.was_quick = now < (self.since or 0) + _QUICK_TEST_S
        self.since = now if message.get("more") else None
        self.is_corrupted |= "corrupted" in message
        if fatal or self.is_corrupted:
            # No test is blamed for a GPU that has dropped out.
            supervisor.machine.health.recheck(True)
        elif "gpu_used" not in message:
            self.check_gpu(reports)
        if "gpu_used" in message:
            supervisor.note_gpu_use()
        if index not in self.pending:
            return  # The project's own loop has run another worker's test, or one test twice.
        del self.pending[index]
        if self.batch:
            self.batch.popleft()
        measures = message["measures"]
        if not self.has_run:
            self.has_run = measures["cold"] = True
        shape = [(each["when"], each["outcome"], {*each}) for each in reports]
        if shape == _PLAIN_PASS and not (message["warnings"] or "numbers" in message):
            ms = [each["ms"] for each in reports]
            self.journal.append(events.Passed(t="pass", w=self.worker, i=index, ms=ms, **measures))
            return
        self.has_failed |= any(each["outcome"] == "failed" for each in reports)
        event = cast(events.Result, {"t": "result", "w": self.worker, "i": index, **measures})
        if "numbers" in message:
            event["numbers"] = message["numbers"]
        if "oom" in message and self.order["shared"] and not self.alone:
            event["crowded"] = True
        if fatal or self.is_corrupted:
            event["fatal"] = True
        supervisor.send_ahead(self.worker, "reports", reports)
        supervisor.send_ahead(self.worker, "warnings", message["warnings"])
        self.journal.append(event)

    def check_gpu(self, reports: list[Report]) -> None:
        """Without a GPU, tests skip or fail in all sorts of ways."""
        others = [each for each in reports if each["outcome"] != "passed"]
        names_it = any(
            re.search("(?i)cuda|gpu|nvml", r["crash"][2]) for r in others if "crash" in r
        )
        if names_it or (others and not self.gpu_is_there):
            self.supervisor.machine.health.recheck(names_it)
            self.gpu_is_there = True

    def _died(self) -> None:
        """The process has died, or is past `test-timeout`. Its next test takes the blame."""
        process, began = self.process, self.since or time.monotonic()
        if not self.pending:
            self.close()
            return
        hang: tuple[str, ...] = ()
        if self.supervisor.job["test_timeout"] and process.code is None:
            from .timeouts import describe_hang

            hang = describe_hang(process, self.supervisor.job["test_timeout"])
        elif process.code == -signal.SIGTERM:
            time.sleep(SHUTDOWN_S)
        crash = self._crash_report("call", "", *hang)
        crash["ms"] = round((time.monotonic() - began) * 1000)
        process.kill_all()
        self._release()
        if not self.supervisor.stopped:
            setup, teardown = (
                Report(when=when, outcome="passed") for when in ("setup", "teardown")
            )
            index, reports = next(iter(self.pending)), [setup, crash, teardown]
            self._result(
                runner.Result(t="result", i=index, reports=reports, warnings=[], measures={}), True
            )

    # Ending.

    def interrupt(self) -> None:
        """End the running test as Ctrl-C would, so that its fixtures are torn down."""
        is_cut_short = bool(self.pending and (self.since or self.is_asking))
        if self.since and self.pending:
            self.process.signal(signal.SIGINT)
        self.close(is_cut_short)

    def close(self, is_cut_short: bool = False) -> None:
        """Let the process end, and report what it has to say last."""
        if self.is_over:
            return
        process, limit = self.process, self.supervisor.job["test_timeout"]
        process.end_input()
        # The project's hooks may take long at the end of a session, and may yet fail it.
        is_idle = self.assigned is None and self.collected["waits"]
        patience = _GRACE_S if is_cut_short or is_idle else 6 * _GRACE_S + (limit or _FOR_EVER)
        while not self.finished and (message := self.receive(patience)):
            if message["t"] == "finished":
                self.finished = message
        # Nothing is lost by not waiting for the threads of a process that ran no test.
        process.receive(_GRACE_S if self.finished and self.has_run else 1)
        if not (is_cut_short or self.is_corrupted or self.culprit):
            self._report_ending(is_idle)
        self._release()

    def _release(self) -> None:
        self.is_over = True
        self.process.release()
        if self.supervisor.job["debugger"]:
            self.relay.leave()
        for action in self.supervisor.after_process:
            action(self)
        shutil.rmtree(self.process.scratch, ignore_errors=True)

    def _report_ending(self, is_idle: bool) -> None:
        process, last, name = self.process, self.finished, self.name
        if last:
            self._note_status(last, is_idle)
            # An idle process speaks for the run only if no other has anything to run.
            listing = self.collected["listing"]
            is_empty = listing["count"] == listing["deselected"] or self.collected["reports"]
            if self.assigned is not None or (is_empty and not self.order["file"]):
                self._send_summary(last)
        if self.assigned is None:
            return
        if last and process.code is None:
            self.supervisor.warn(
                f"The test process{name and ' of '}{name} was still alive {_GRACE_S} s after its "
                "last test, and was killed. Its results stand."
            )
        elif not last or process.code != last["code"] % 256:
            what = "hung" if process.code is None else describe_exit(process.code)
            text = f"The test process {what} after its last test.\n\n{process.last_words()}".strip()
            code = max(1, process.code or 0)
            self.journal.append(events.BadExit(t="bad_exit", file=name, text=text, code=code))
        if not (self.has_asked or (last and last["stop"])):
            self.left_out = [index for index in self.assigned if index in self.pending]

    def _send_summary(self, last: runner.Finished) -> None:
        process, text = self.process, last["summary"]
        if self.collected["waits"] and not process.on_output:
            text = process.output.decode(errors="replace") + text
        properties, warnings = last["properties"], last["warnings"]
        if text.strip() or properties or warnings:
            self.supervisor.send_ahead(self.worker, "properties", properties)
            self.supervisor.send_ahead(self.worker, "warnings", warnings)
            event = events.Summary(t="summary", w=self.worker, text=text)
            self.journal.append(self.journal.fit(event))
        for note in last["notes"]:
            self.supervisor.warn(note)

    def _note_status(self, last: runner.Finished, is_idle: bool) -> None:
        stop, implied = last["stop"], last["implied"]
        if stop and not stop["text"]:
            stop["text"] = self.process.last_words()
        if stop and self.pending:
            # Not the running test: a project's own loop may take them in any order.
            stop["before"] = min(self.pending)
        if self.has_run and not (stop or self.has_failed or self.collected["reports"]):
            implied = 0  # Whatever else has failed there is in none of our results.
        self.status = self.journal.fit(
            events.Status(code=last["code"], implied=implied, idle=is_idle, stop=stop)
        )
