"""The pytest plugin of a test process: it lists the tests, then runs those that it is told to.

Its loop is pytest's own, except that the tests come from the daemon. It is registered before any
other plugin, so their `pytest_runtestloop` and the conftests' come first, as in plain pytest.
"""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Generator
from json import loads  # These are bound now, out of reach of a test's mocks.
from os import getpid
from time import monotonic, process_time
from typing import Any

import pytest

from ...protocol import runner
from ...protocol.events import EarlyStop, Measures, StopReason
from ...protocol.ids import digest, file_of, from_ranges
from ...protocol.journal import dump
from ...protocol.spec import Job
from . import compat
from .cuda import GpuWatch
from .markers import read_marker, ties_of
from .memory import MemoryWatch
from .observer import Observer
from .options import Overrides
from .recorder import Recorder
from .serialize import benchmark_numbers, has_outcome, item_row, text_of
from .xdist import XdistWorker

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True
_LEAST_CPU_MS = 50
# For how long it goes from one plain pass to the next without asking.
_BATCH_S = 0.1


class _Untouched(int):
    """An exit status that no hook has set, not even to the same number."""

    def __or__(self, other: int) -> int:
        return int(self) | other if other else self


class Runner:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.recorder = Recorder(job)
        self.gpu = GpuWatch()
        self.overrides = Overrides(job)
        self.xdist = XdistWorker(job)
        self.observer = Observer(self)
        self.plugins: list[object] = [self.overrides, self.xdist, self.recorder]
        # Features add to these. Each may change the message before it is sent.
        self.on_collected: list[Callable[[runner.Collected], None]] = []
        self.finished = runner.Finished(
            t="finished",
            code=0,
            implied=0,
            stop=None,
            summary="",
            properties=[],
            warnings=[],
            notes=[],
        )
        self.pid = self.results = 0
        self.items: list[pytest.Item] = []
        self.session: pytest.Session | None = None
        # What the loop was shown as `session.items`. None until the tests are listed.
        self.shown: list[pytest.Item] | None = None
        self.assigned: list[pytest.Item] = []
        self.is_last_teardown = self.loop_ended = False
        self.failures_seen: int | None = None

    def begin(self, order: runner.Order, control: int) -> None:
        """Called in the new process, just after the fork."""
        self.pid, self.order = getpid(), order
        self.input = os.fdopen(control, "rb", closefd=False)
        self.output = os.fdopen(control, "wb", closefd=False)
        self.collecting = ""
        self.xdist.begin(order)

    def run(self, *plugins: object) -> None:
        job, last = self.job, self.finished
        script = os.path.join(os.path.dirname(sys.executable), "pytest")
        if job["cwd_on_path"] or not os.path.isfile(script):
            script = os.path.join(pytest.__path__[0], "__main__.py")
        # As in plain pytest. Process pools load that file, and Hypothesis draws on its constants.
        sys.argv, sys.modules["__main__"].__file__ = [script, *job["args"]], script
        self.overrides.add_location()
        try:
            code = int(pytest.main(job["args"][:], [*self.plugins, self, *plugins]))
        except SystemExit as error:
            code = error.code if isinstance(error.code, int) else int(bool(error.code))
        except Exception:
            # As the interpreter would, had it been plain pytest.
            traceback.print_exc()
            code = 1
        last["code"] = code
        if self.shown is None:
            self.stop("usage" if code else "exit", "")
        last["summary"], last["warnings"] = self.recorder.summary, self.recorder.warnings
        sys.stdout.flush()
        self.send(last)
        if not self.assigned:
            # No result depends on how this process ends, and a full exit takes long.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        # An ordinary exit: exit handlers run and threads are joined, as after plain pytest.
        sys.exit(code)

    def send(self, message: runner.Message) -> None:
        if getpid() != self.pid:
            # A test has forked, and the copy has found its way back into pytest. In plain pytest
            # it would go on to the end of the session, and the parent may check how it exits.
            stop = self.finished["stop"]
            os._exit(2 if stop else int(bool(not self.session or self.session.testsfailed)))
        self.output.write(dump(message) + b"\n")
        self.output.flush()

    def stop(self, reason: StopReason, text: str) -> None:
        at_end = reason == "exit" and self.is_last_teardown
        self.finished["stop"] = self.finished["stop"] or EarlyStop(
            reason=reason, text=text, at_end=at_end
        )

    # Collecting.

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "remote_gpu")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config, self.session = session.config, session
        compat.name_captured_stderr(config, self.order["scratch"] + "/stderr")
        # Its file would never be read, but `record_testsuite_property` needs the plugin.
        if junit := compat.junit_plugin(config):
            config.pluginmanager.unregister(junit)

    def announce(self, name: str) -> None:
        if name != self.collecting:
            self.collecting = name
            self.send(runner.Collecting(t="collecting", name=name))

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        self.announce(file_of(collector.nodeid))
        if error := self.order["broken"].get(collector.nodeid):
            return pytest.CollectReport(collector.nodeid, "failed", error, [])
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        self.announce("")

    def list_tests(self, items: list[pytest.Item], waits: bool) -> None:
        recorder, job = self.recorder, self.job
        self.items, self.shown = items[:], []
        reports = recorder.take_collect_reports()
        ids = [text_of(item.nodeid) for item in items]
        key = digest([*ids, *(report["outcome"] + report["nodeid"] for report in reports)])
        rows = None
        if key != self.order["known"]:
            ties = ties_of(items, job["dist"])
            rows = [item_row(item, ties.get(item), job["collect_only"]) for item in items]
        message = runner.Collected(
            t="collected",
            digest=key,
            rows=rows,
            listing=recorder.listing,
            reports=reports,
            warnings=recorder.take_warnings(),
            waits=waits,
        )
        for change in self.on_collected:
            change(message)
        self.send(message)

    # Running.

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtestloop")
    def pytest_wait_for_tests(self, session: pytest.Session) -> Generator[None, Any, Any]:
        config, option = session.config, session.config.option
        self.list_tests(session.items, True)
        # A failure that may be tried again must not end the session's fixtures.
        if self.job["reruns"] or self.order["shared"]:
            option.maxfail = 0
        if line := self.input.readline():
            begin: runner.Begin = loads(line)
            self.assigned = [self.items[index] for index in from_ranges(begin["tests"])]
        is_stopped = session.testsfailed and not option.continue_on_collection_errors
        loops = [
            hook
            for hook in config.hook.pytest_runtestloop.get_hookimpls()
            if not (hook.wrapper or hook.hookwrapper)
        ]
        # Any loop but ours would run all that it is shown.
        if len(loops) > 2 if self.assigned else not (is_stopped or option.collectonly):
            session.items[:] = self.assigned
        self.shown = session.items[:]
        config.pluginmanager.register(self.observer)
        try:
            result = yield
        finally:
            self.observer.flush()
        self.loop_ended = True
        return result

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.items != self.shown:
            # Another plugin has chosen other tests since, so pytest's own loop runs them.
            ours = set(self.assigned)
            session.items[:] = [item for item in session.items if item in ours]
        elif self.assigned:
            session.items[:] = self.items
            session.config.pluginmanager.unregister(self.observer)
            memory, file = MemoryWatch(self.order["memory"]), None
            with self.xdist.worker_input(session.config):
                upcoming: pytest.Item | None = self.assigned[0]
                while upcoming:
                    self.send(runner.Next(t="next", new_file=file != upcoming.path))
                    file = upcoming.path
                    upcoming = self.run_batch(session, loads(self.input.readline() or "[]"), memory)
            self.failures_seen = session.testsfailed
            return True
        return None

    def run_batch(
        self, session: pytest.Session, batch: runner.Batch, memory: MemoryWatch
    ) -> pytest.Item | None:
        """Returns the test that pytest has been told is next, or None if this process is done."""
        until, nextitem = monotonic() + _BATCH_S, None
        for place in range(1, len(batch)):
            index, following = batch[place - 1] or 0, batch[place]
            item, nextitem = self.items[index], None if following is None else self.items[following]
            if nextitem and memory.is_short(item, nextitem, self.job["dist"]):
                nextitem = None
            result = self.run_test(index, item, nextitem)
            if "corrupted" in result:
                nextitem = None
            is_plain = all(report["outcome"] == "passed" for report in result["reports"])
            has_stopped = session.shouldfail or session.shouldstop
            has_time = place + 1 < len(batch) and monotonic() < until
            result["more"] = more = bool(nextitem and is_plain and has_time and not has_stopped)
            self.send(result)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
            if not more:
                break
        return nextitem

    def run_test(
        self, index: int, item: pytest.Item, nextitem: pytest.Item | None
    ) -> runner.Result:
        benchmarks = compat.benchmarks(item.config)
        measured, began = len(benchmarks), process_time()
        self.gpu.before_test()
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except BaseException:
            # pytest keeps the outcome of a test whose teardown ends the session.
            result = self.result(index)
            if has_outcome(result["reports"]):
                self.is_last_teardown = not nextitem
                self.send(result)
            raise
        cpu_ms = int((process_time() - began) * 1000)
        result = self.result(index)
        if cpu_ms >= _LEAST_CPU_MS:
            result["measures"]["cpu"] = cpu_ms
        if numbers := benchmark_numbers(benchmarks[measured:]):
            result["numbers"] = numbers
        self.gpu.after_test(result)
        return result

    def result(self, index: int, nodeid: str | None = None) -> runner.Result:
        self.results += 1
        reports, warnings = self.recorder.take_reports(nodeid), self.recorder.take_warnings()
        return runner.Result(
            t="result", i=index, reports=reports, warnings=warnings, measures=Measures()
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        read_marker(item)

    # Ending.

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error = excinfo.value
        if isinstance(error, pytest.exit.Exception):
            self.stop("exit", text_of(error.msg))
        else:
            self.stop("interrupt", text_of(error) or "KeyboardInterrupt")

    def pytest_internalerror(self, excrepr: object) -> None:
        self.stop("internal", text_of(excrepr))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(
        self, session: pytest.Session, exitstatus: int
    ) -> Generator[None, Any, Any]:
        config, last = session.config, self.finished
        last["implied"] = int(exitstatus)
        if self.loop_ended:
            last["implied"] = 1 if self.recorder.has_failed else 0 if session.testscollected else 5
        elif exitstatus == pytest.ExitCode.USAGE_ERROR:
            self.stop("usage", "")
        else:
            self.stop("fail", text_of(session.shouldfail or "pytest has stopped"))
        if self.shown is None:
            self.list_tests([], False)
        else:
            self.send(runner.Ending(t="ending"))
        # These would write what only the controller's pytest keeps.
        for name in ("lfplugin", "nfplugin"):
            if plugin := config.pluginmanager.get_plugin(name):
                config.pluginmanager.unregister(plugin)
        if self.results < len(self.items) and not last["stop"] and not config.option.collectonly:
            self.xdist.mark()
        if self.job["has_baseline"]:
            session.exitstatus = _Untouched(exitstatus)
        try:
            return (yield)
        finally:
            # A baseline excuses failed tests, but not a hook that fails the session as well.
            is_set = type(session.exitstatus) is not _Untouched and session.exitstatus
            has_added = session.testsfailed > (self.failures_seen or session.testsfailed)
            if self.job["has_baseline"] and self.loop_ended and (is_set or has_added):
                last["implied"] = 0
            if junit := compat.junit_plugin(config):
                last["properties"] = [[*map(text_of, pair)] for pair in junit.global_properties]
                compat.forget_junit_plugin(config)
