"""The pytest plugin of a test process: it lists tests, then runs those that it is told to."""

from __future__ import annotations

import atexit
import io
import os
import pkgutil
import sys
import types
from collections.abc import Generator
from json import loads  # These are bound now, out of reach of a test's mocks.
from os import getpid
from time import monotonic, process_time
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from ...protocol.journal import Record, dump
from ...protocol.requirements import MARKER, read_marker
from .cuda import GpuWatch, may_fork
from .file_filter import Scope
from .options import Overrides
from .serialize import final_reports, item_row, report_data, text_of, warning_data

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True
_LEAST_CPU_MS = 50
# For how long a process goes from one plain pass to the next without being told to.
_UNTOLD_S = 0.1
_LOCAL_HEADER = ("=", "rootdir:", "configfile:", "testpaths:", "cachedir:")


class RemoteSession:
    def __init__(self, job: Record) -> None:
        self.job = job
        self.scope = Scope(job)
        self.pid = 0
        self.has_run = False
        self.reports: list[Record] = []
        self.warnings: list[Record] = []
        self.closing: Record = {}
        self.status: Any = None
        self.collected = self.deselected = 0
        self.any_failed = False
        self.terminal: Any = None
        self.junit: Any = None
        self.muted = io.StringIO()
        self.gpu = GpuWatch()

    def begin(self, order: Record, control: int) -> None:
        self.pid, self.scratch = getpid(), order["scratch"]
        self.orders = os.fdopen(control, "rb", closefd=False)
        self.replies = os.fdopen(control, "wb", closefd=False)
        self.scope.narrow_to(order)

    def run(self, *plugins: object) -> None:
        job = self.job
        args = ["-o", f"cache_dir={job['home']}/cache"] * job["cache"] + job["args"]
        sys.argv = [os.path.join(os.path.dirname(sys.executable), "pytest"), *job["args"]]
        code = int(pytest.main(args, [Overrides(job), self.scope, self, *plugins]))
        self.send("finished", code=code, warnings=self.warnings, **self.closing)
        if not self.has_run:
            # No result depends on how this process ends, and a full exit takes long.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        # An ordinary exit: exit handlers run and threads are joined, as after plain pytest.
        sys.exit(code)

    def send(self, kind: str, **fields: object) -> None:
        if getpid() != self.pid:
            os._exit(not self.pid)  # A test forked, and the copy found its way back into pytest.
        self.replies.write(dump({"t": kind, **fields}) + b"\n")
        self.replies.flush()

    def send_progress(self, kind: str, **fields: object) -> None:
        self.any_failed |= any(report["outcome"] == "failed" for report in self.reports)
        self.send(kind, reports=self.reports, warnings=self.warnings, **fields)
        self.reports, self.warnings = [], []

    def take_muted(self) -> str:
        text = self.muted.getvalue()
        self.muted.seek(0)
        self.muted.truncate()
        return text

    def write_to(self, file: Any) -> Generator[None, Any, Any]:
        """The body of a hook wrapper during which pytest's terminal writes to `file`."""
        if not self.terminal:
            return (yield)
        before, self.terminal._file = self.terminal._file, file
        try:
            return (yield)
        finally:
            self.terminal._file = before

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", MARKER)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if reporter:
            # The reporter stays loaded, because subtests and plugins depend on it.
            self.terminal = reporter._tw
            self.screen, self.terminal._file = self.terminal._file, self.muted
        # The controller stops at `--maxfail` collection errors; it needs to see them all.
        self.maxfail, config.option.maxfail = config.option.maxfail, 0
        self.keep_captured_stderr(config)
        # Each would write a file for every process that nobody reads.
        self.junit = config.stash.get(xml_key, None)
        for plugin in filter(None, [self.junit, config.pluginmanager.get_plugin("nfplugin")]):
            config.pluginmanager.unregister(plugin)

    def keep_captured_stderr(self, config: pytest.Config) -> None:
        """Give pytest's capture file a name, so that the supervisor can read it after a crash."""
        capture = getattr(config.pluginmanager.get_plugin("capturemanager"), "_global_capturing", 0)
        if config.option.__dict__.get("capture") == "fd" and capture:
            with open(os.path.join(self.scratch, "stderr"), "w+b") as named:
                os.dup2(named.fileno(), capture.err.tmpfile.fileno(), inheritable=False)  # type: ignore[union-attr]

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        lines = self.take_muted().splitlines()
        self.header = [line for line in lines if not line.startswith(_LOCAL_HEADER)]
        try:
            return (yield)
        except pytest.UsageError:
            # "Not found" may be the consequence of an error in that file.
            for report in self.reports:
                print(report.get("traceback", ""), file=sys.stderr)
            raise

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collected += self.scope.count_own(report.result)
        if not report.passed:
            self.reports.append(report_data(report, self.job["colour"]))

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += self.scope.count_own(items)

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        self.warnings.append(warning_data(warning_message, when, nodeid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items, option = session.items, session.config.option
        # A failure that may be tried again must not end the session's fixtures.
        option.maxfail = 0 if self.job["reruns"] or self.job["shared"] else self.maxfail
        self.send_progress(
            "collected",
            rows=[item_row(item, self.job["collect_only"]) for item in items],
            count=self.collected,
            deselected=self.deselected,
            found=self.scope.found,
            header=self.header,
            # These conftests act on the whole session, so every process must load them.
            hooked=self.scope.folders_with_hooks(session.config, "collection_modifyitems"),
            quiet=may_fork(),
            sets_up=self.scope.folders_with_hooks(
                session.config, "sessionstart", "sessionfinish", "unconfigure"
            ),
            failed_before=[
                position
                for position, item in enumerate(items)
                if self.scope.last_failed and self.scope.failed_before(item)
            ],
            failed_at_top_level=self.scope.failed_at_top_level,
        )
        for line in self.orders:
            positions, until = loads(line), monotonic() + _UNTOLD_S
            for index, following in enumerate(positions[1:], 2):
                nextitem = None if following is None else items[following]
                found = self.run_test(items[positions[index - 2]], nextitem)
                usual = all(each["outcome"] == "passed" for each in self.reports)
                more = usual and index < len(positions) and monotonic() < until
                found["more"] = more and not ("spoilt" in found or session.shouldfail)
                self.send_progress("result", **found)
                if session.shouldstop:
                    raise session.Interrupted(session.shouldstop)
                if session.shouldfail and not 0 < (option.maxfail or 0) <= session.testsfailed:
                    self.send("aborted", reason="fail", text=text_of(session.shouldfail), code=1)
                if not found["more"]:
                    break
        return True

    def run_test(self, item: pytest.Item, nextitem: pytest.Item | None) -> Record:
        """Leaves its reports in `self.reports`, and returns what was measured."""
        self.has_run = True
        benchmarks = getattr(getattr(item.config, "_benchmarksession", 0), "benchmarks", [])
        measured, began = len(benchmarks), process_time()
        self.gpu.before_test()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        cpu_ms = int((process_time() - began) * 1000)
        self.take_muted()
        self.reports = final_reports(self.reports, self.job["passed_output"])
        found = self.gpu.after_test(self.reports)
        if cpu_ms >= _LEAST_CPU_MS:
            found["cpu"] = cpu_ms
        for benchmark in filter(None, benchmarks[measured:]):
            found["numbers"] = [
                [f"benchmark {name} (s)", getattr(benchmark.stats, name)]
                for name in ("min", "median", "mean")
            ]
        return found

    # What is written during a test's phases (live logs, `--setup-show`) is for the user to see.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, Any]:
        return (yield from self.write_to(self.terminal and self.screen))

    pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_refuse_bad_marker(self, item: pytest.Item) -> None:
        read_marker(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        self.status = yield
        return self.status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        # Only after the reporter has seen it does a test with a failed subtest count as failed.
        result = yield from self.write_to(self.muted)
        self.reports.append(report_data(report, self.job["colour"], self.status))
        return result

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo and call.excinfo.value
        package, name = getattr(error, "obj", None), getattr(error, "name", None)
        if isinstance(error, AttributeError) and isinstance(package, types.ModuleType):
            modules = pkgutil.iter_modules(package.__dict__.get("__path__", []))
            if self.job["isolate"] == "file" and any(name == each.name for each in modules):
                self.closing["hint"] = (
                    f"A test uses {package.__name__}.{name} without importing it. If another file "
                    "did that for it, add the import, or set isolate=none."
                )

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error = excinfo.value
        if isinstance(error, pytest.exit.Exception):
            self.send("aborted", reason="exit", text=text_of(error.msg), code=error.returncode)
        else:
            self.send("aborted", reason="interrupt", text=text_of(error) or "KeyboardInterrupt")

    def pytest_internalerror(self, excrepr: object) -> None:
        self.send("aborted", reason="internal", text=text_of(excrepr))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(self) -> Generator[None, Any, Any]:
        self.take_muted()
        result = yield
        self.closing["summary"] = self.take_muted()
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.closing["usual_code"] = 1 if self.any_failed else 0 if session.items else 5
        if self.junit:
            self.closing["properties"] = self.junit.global_properties
            del session.config.stash[xml_key]
        controller = getattr(session.config.pluginmanager.get_plugin("_cov"), "cov_controller", 0)
        if controller:
            data = controller.cov.get_data()  # type: ignore[union-attr]
            self.closing["coverage"] = {
                path: (data.arcs if data.has_arcs() else data.lines)(path) or []
                for path in data.measured_files()
            }
