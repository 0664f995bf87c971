"""A pytest plugin that reports the tests which some loop other than ours runs."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ...protocol.runner import Started
from .serialize import has_outcome

if TYPE_CHECKING:
    from .plugin import Runner

# Hook wrappers would otherwise show in the user's tracebacks.
__tracebackhide__ = True


class Observer:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        # By id: the indices of the tests that have no result yet.
        self.waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        self.in_protocol = False

    def indices(self, nodeid: str) -> deque[int]:
        for index, item in enumerate(() if self.waiting else self.runner.items):
            self.waiting[item.nodeid].append(index)
        return self.waiting[nodeid]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if indices := self.indices(nodeid):
            self.runner.send(Started(t="started", i=indices[0]))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A plugin that retries a test finishes it several times within one protocol."""
        self.in_protocol = True
        result = yield
        self.in_protocol = False
        self.report(item.nodeid)
        return result

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if not self.in_protocol:
            self.report(nodeid)

    def report(self, nodeid: str) -> None:
        if indices := self.indices(nodeid):
            result = self.runner.result(indices[0], nodeid)
            if has_outcome(result["reports"]):
                indices.popleft()
                self.runner.send(result)

    def flush(self) -> None:
        for nodeid in dict(self.runner.recorder.reports):
            self.report(nodeid)
