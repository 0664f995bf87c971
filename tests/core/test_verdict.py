"""The exit code, as a table."""

import itertools

import pytest

from pytest_remotegpu.core.sessions import Sessions, combined_code
from pytest_remotegpu.core.verdict import Outcome, exit_code

INCOMPLETE, FAILURES = {"is_incomplete": True}, {"has_new_failures": True}


@pytest.mark.parametrize(
    ("implied", "facts", "code"),
    [
        *((code, {}, code) for code in (0, 2, 4, 5, 6)),
        (1, FAILURES, 1),
        # What did not run is an error, but no failure of the project's.
        (1, INCOMPLETE, 3),
        (0, INCOMPLETE, 3),
        (5, INCOMPLETE, 3),
        (1, INCOMPLETE | FAILURES, 1),
        (2, INCOMPLETE, 2),
        # A hook has set the code.
        (0, {"session_code": 7}, 7),
        (1, FAILURES | {"session_code": 0}, 0),
        (5, {"session_code": 0}, 0),
        (1, INCOMPLETE | FAILURES | {"session_code": 0}, 3),
        # A process has died after its last test.
        (1, {"crash_code": 3}, 3),
        (1, {"crash_code": 1, "session_code": 0}, 1),
        # A signal, or a refused key.
        (1, INCOMPLETE | FAILURES | {"stop_code": 2}, 2),
        (0, {"stop_code": 4, "session_code": 0}, 4),
        # A machine may still be billing.
        (0, {"has_loose_ends": True}, 3),
        (5, {"has_loose_ends": True}, 3),
        (1, FAILURES | {"has_loose_ends": True}, 1),
    ],
)
def test_the_table(implied, facts, code):
    assert exit_code(Outcome(implied, **facts)) == code


def test_nothing_makes_an_incomplete_or_leaking_run_green():
    codes, flags = (0, 1, 2, 3, 4, 5, 6), (False, True)
    for facts in itertools.product(codes, (None, 2, 4), (None, *codes), (0, 1), *[flags] * 3):
        outcome = Outcome(*facts)
        is_unsound = outcome.is_incomplete or outcome.has_loose_ends or outcome.crash_code
        assert exit_code(outcome) or not is_unsound, outcome


def status(code, implied, idle=False, **stop):
    stop = {"reason": "exit", "text": "", "at_end": False, **stop} if stop else None
    return {"code": code, "implied": implied, "idle": idle, "stop": stop}


def sessions(*ends):
    """Each end is whether that session reported a failure ("fatal" for a crash), and its status."""
    found = Sessions()
    for worker, (failed, end) in enumerate(ends):
        if failed:
            found.failed(worker, failed == "fatal")
        found.ended(worker, end)
    return found.code()


@pytest.mark.parametrize(
    ("ends", "implied", "code"),
    [
        ([(False, status(0, 0)), (True, status(1, 1))], 1, None),
        ([(False, status(0, 0)), (False, status(7, 0))], 0, 7),
        ([(True, status(0, 1)), (False, status(0, 0))], 1, 0),
        # Another session's failure stands, and so does that of a session which never ended.
        ([(True, status(0, 1)), (True, status(1, 1))], 1, None),
        ([(True, status(0, 1)), (True, None)], 1, None),
        ([("fatal", None), (True, status(0, 1))], 1, None),
        # A process that was given no test speaks only if none was.
        ([(False, status(1, 0, idle=True)), (False, status(0, 0))], 0, None),
        ([(False, status(0, 5, idle=True))], 5, 0),
        ([(False, status(0, 5, idle=True))], 2, None),
        # `pytest.exit`.
        ([(False, status(0, 0, before=3)), (True, status(1, 1))], 1, 0),
        ([(False, status(3, 3, at_end=True)), (False, status(0, 0))], 0, 3),
        ([(False, status(0, 0, text="no GPU")), (True, status(1, 1))], 1, None),
    ],
)
def test_what_the_sessions_say(ends, implied, code):
    assert sessions(*ends).given(implied) == code


def test_one_model_of_a_matrix_cannot_excuse_another():
    lenient, strict = sessions((True, status(0, 1))), sessions((True, status(1, 1)))
    assert combined_code([lenient, lenient], 1) == 0
    assert combined_code([lenient, strict], 1) is None
