"""The transition table, and the words that run reports store."""

import re
from pathlib import Path

import pytest

from pytest_remotegpu.core.fleet import machine as module
from pytest_remotegpu.core.fleet.machine import TRANSITIONS, End, EndReason, Machine, Phase, State
from pytest_remotegpu.core.fleet.machine import Trigger as T
from pytest_remotegpu.core.model import Offer


def reachable(start, without=()):
    seen, pending = {start}, [start]
    while pending:
        steps = TRANSITIONS[pending.pop()]
        new = {state for trigger, state in steps.items() if trigger not in without} - seen
        seen |= new
        pending += new
    return seen


def test_every_state_is_used_explained_and_can_end():
    assert reachable(State.CREATING) == set(State)
    for state in State:
        assert re.search(rf"^    {state.name}  +[A-Z]", module.__doc__, re.MULTILINE)
        assert State.GONE in reachable(state)


def test_a_machine_that_exists_is_gone_only_after_a_destroy_and_a_listing():
    assert State.GONE not in reachable(State.UP, without={T.DESTROY})
    assert State.GONE not in reachable(State.UP, without={T.ABSENT})


def test_a_trigger_that_the_table_lacks_is_an_error_and_changes_nothing():
    machine = Machine(3, 0, Offer("o", "h", "GPU"), "", 0, 0)
    machine.fire(T.FOUND)
    with pytest.raises(RuntimeError, match="m3 cannot take REFUSED while UP"):
        machine.fire(T.REFUSED)
    assert machine.state is State.UP


def test_only_the_table_changes_a_state():
    core = Path(module.__file__).parents[1]
    assigning = re.compile(r"\.state(, [\w.]+)* = ")
    files = [path.name for path in core.rglob("*.py") if assigning.search(path.read_text())]
    assert files == ["machine.py"]


def test_the_words_of_version_1_reports_are_kept():
    ends = "finished,kept,stopped,not needed,outpaced,replaced,duplicate,out of budget,lost"
    assert {reason.value for reason in EndReason} >= {*ends.split(","), "not rented"}
    phases = "renting queued pulling connecting starting uploading cloning installing building"
    phases += " checking collecting testing ending"
    assert {phase.value for phase in Phase} >= set(phases.split())
    assert str(End(EndReason.LOST, "no sign of life")) == "lost: no sign of life"


@pytest.mark.parametrize("reason", EndReason)
@pytest.mark.parametrize("detail", ["", "kept: lost"])
def test_an_end_reason_is_read_back_from_a_report(reason, detail):
    assert EndReason.from_report(str(End(reason, detail))) is reason


@pytest.mark.parametrize("fate", [None, "", "a reason from a later version"])
def test_a_report_may_have_no_known_reason(fate):
    assert EndReason.from_report(fate) is None
