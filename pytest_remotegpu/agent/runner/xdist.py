"""Tells plugins and fixtures that this process sees a part of the run, as pytest-xdist would.

There is no xdist controller here. So `config.workerinput` exists only while tests are collected or
run: in `pytest_configure` and at the session's start and end, code that leaves its work to "the
controller" must still do it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ...protocol.runner import Order
from ...protocol.spec import Job

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True
_VARIABLE = "PYTEST_XDIST_WORKER"


class XdistWorker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.hidden = ""

    def begin(self, order: Order) -> None:
        self.order, self.name = order, f"gw{order['worker']}"
        self.is_one_of_several = order["workers"] > 1
        if self.is_one_of_several:
            self.mark()

    def mark(self) -> None:
        """Also for a lone process that turns out to have run only some of its tests.

        syrupy, for one, would otherwise delete the snapshots of the others as unused.
        """
        os.environ[_VARIABLE] = self.name
        os.environ[_VARIABLE + "_COUNT"] = str(self.order["workers"])
        os.environ["PYTEST_XDIST_TESTRUNUID"] = self.job["run_id"]

    @contextlib.contextmanager
    def worker_input(self, config: Any) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            if self.is_one_of_several:
                facts = {
                    "workerid": self.name,
                    "workercount": self.order["workers"],
                    "testrunuid": self.job["run_id"],
                    "mainargv": self.job["args"],
                }
                patch.setattr(config, "workerinput", facts, raising=False)
                patch.setattr(config, "workeroutput", {}, raising=False)
            yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        # Each process empties its base folder when it starts. Fixtures share files in its parent.
        base = getattr(config.option, "basetemp", None)
        if self.is_one_of_several or (base and self.order["file"]):
            os.makedirs(base or self.order["temp"], 0o700, exist_ok=True)
            config.option.basetemp = f"{base or self.order['temp']}/{self.name}-{os.getpid()}"
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if self.is_one_of_several and not hasattr(config.option, "numprocesses"):
            config.pluginmanager.register(_Fixtures(self))
        # pytest-benchmark is configured after us, and would stop measuring.
        if hasattr(config.option, "benchmark_disable"):
            self.hidden = os.environ.pop(_VARIABLE, "")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, Any, Any]:
        if self.hidden:
            os.environ[_VARIABLE] = self.hidden
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        with self.worker_input(session.config):
            return (yield)


class _Fixtures:
    """pytest-xdist's two, where it is not installed."""

    def __init__(self, worker: XdistWorker) -> None:
        self.worker = worker

    @pytest.fixture(scope="session")
    def worker_id(self) -> str:
        return self.worker.name

    @pytest.fixture(scope="session")
    def testrun_uid(self) -> str:
        return self.worker.job["run_id"]
