"""One test process as the daemon sees it. A script stands in for the process."""

import json
import threading
from collections import deque
from types import SimpleNamespace

import pytest

from pytest_remotegpu.agent.daemon import session as module
from pytest_remotegpu.protocol.journal import Journal, decode_line

PASS = [{"when": when, "outcome": "passed", "ms": 0} for when in ("setup", "call", "teardown")]
COLLECTED = {
    "t": "collected",
    "digest": "d",
    "waits": True,
    "reports": [],
    "listing": {"count": 9, "deselected": 0},
}
NEXT = {"t": "next", "new_file": False}
FINISHED = {
    "t": "finished",
    "code": 0,
    "implied": 0,
    "stop": None,
    "summary": "",
    "properties": [],
    "warnings": [],
    "notes": [],
}


def result(index, reports=PASS, **more):
    return {"t": "result", "i": index, "reports": reports, "warnings": [], "measures": {}, **more}


class Script:
    """Says what is put into `received`. A number there is its exit code."""

    on_output, output = None, b""

    def __init__(self, scratch, messages):
        self.scratch, self.received = scratch, deque(messages)
        self.code, self.sent = None, []
        self.send = self.sent.append

    def receive(self, timeout, wake=None):
        message = self.received.popleft() if self.received else None
        if isinstance(message, int):
            self.code = message
            return None
        return message

    def last_words(self):
        return "its last words"

    def kill_all(self):
        pass

    end_input = release = kill_all


class Driver:
    def __init__(self, folder, monkeypatch, first):
        self.journal = Journal(str(folder / "journal"))
        self.process = Script(str(folder / "scratch"), first)
        self.parts = []
        supervisor = SimpleNamespace(
            journal=self.journal,
            job={"stream": False, "debugger": False, "test_timeout": None},
            machine=SimpleNamespace(health=SimpleNamespace(recheck=bool)),
            stopped=False,
            after_process=[],
            needs_answer=threading.Event(),
            send_ahead=lambda worker, kind, values: self.parts.extend(values),
        )
        monkeypatch.setattr(module, "TestProcess", lambda *_: self.process)
        worker = SimpleNamespace(supervisor=supervisor, index=0)
        self.session = module.Session(worker, None, {"file": None, "shared": False}, 0, "")

    def hear(self, *messages):
        self.process.received.extend(messages)
        while self.process.received and not self.session.is_over:
            self.session.advance(0)

    def feed(self):
        """Returns what the process was sent last."""
        self.session.advance(0)
        return self.process.sent[-1]

    @property
    def events(self):
        return [json.loads(decode_line(line)[1]) for line in self.journal.lines()]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    return Driver(tmp_path, monkeypatch, [COLLECTED])


def test_a_plain_pass_is_one_short_event(driver):
    driver.session.add([4], last=True)
    driver.hear(NEXT, result(4))
    assert driver.events == [{"t": "pass", "w": 0, "i": 4, "ms": [0, 0, 0], "cold": True}]
    assert driver.parts == []


def test_the_final_test_waits_until_it_is_known_to_be_the_last(driver):
    driver.session.add([4], last=False)
    driver.hear(NEXT)
    assert driver.feed() == {"tests": [[4, 5]]}
    driver.session.add([], last=True)
    assert driver.feed() == [4, None]


def test_only_what_pytest_does_not_know_of_can_be_stolen(driver):
    driver.session.add([*range(6)], last=True)
    assert driver.session.release() == []
    driver.hear(NEXT)
    assert driver.feed() == [0, 1]
    assert driver.session.release() == [2, 3, 4, 5]
    assert (list(driver.session.pending), driver.session.is_last) == ([0, 1], False)


@pytest.mark.parametrize(("code", "words"), [(-11, "killed by SIGSEGV"), (0, "exited with code 0")])
def test_a_death_fails_the_running_test_and_no_other(driver, code, words):
    driver.session.add([1, 2, 3], last=True)
    driver.hear(NEXT, result(1, more=True), code)
    assert [(e["t"], e["i"], e.get("fatal")) for e in driver.events] == [
        ("pass", 1, None),
        ("result", 2, True),
    ]
    (failure,) = (report for report in driver.parts if report["outcome"] == "failed")
    assert words in failure["traceback"]
    assert "its last words" in failure["traceback"]
    assert (driver.session.is_over, list(driver.session.pending)) == (True, [3])


def test_a_death_while_collecting_is_an_error_of_that_file(tmp_path, monkeypatch):
    driver = Driver(tmp_path, monkeypatch, [{"t": "collecting", "name": "test_a.py"}, -6])
    (report,) = driver.session.collected["reports"]
    assert (report["nodeid"], report["outcome"]) == ("test_a.py", "failed")
    assert not driver.session.collected["waits"]


def test_a_test_has_one_result_whatever_the_process_says(driver):
    driver.session.add([1, 2], last=True)
    driver.hear(NEXT, result(1), result(1), result(7))
    assert [event["i"] for event in driver.events] == [1]


@pytest.mark.parametrize(("code", "kinds"), [(0, ["pass"]), (-11, ["pass", "bad_exit"])])
def test_an_exit_other_than_pytests_is_reported(driver, code, kinds):
    driver.session.add([1], last=True)
    driver.hear(NEXT, result(1), {"t": "ending"}, FINISHED, code)
    assert [event["t"] for event in driver.events] == kinds


def test_an_unknown_message_is_an_error(driver):
    driver.session.add([1], last=True)
    with pytest.raises(RuntimeError, match="unexpected message novel"):
        driver.hear({"t": "novel"})
