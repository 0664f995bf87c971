"""The progress lines of a log. tests/e2e/test_terminal.py has the table on a terminal."""

import pytest

from pytest_remotegpu.core.fleet.machine import Machine, Phase
from pytest_remotegpu.engine.events import Progress
from pytest_remotegpu.frontend.console.fleetview import phases_line, progress_line
from pytest_remotegpu.providers.base import Offer


def progress(machines=(), known=0, finished=0, is_collected=False):
    return Progress(
        started=0,
        now=10,
        deadline=70,
        budget=2,
        machines=machines,
        tests_known=known,
        tests_finished=finished,
        is_collected=is_collected,
        is_over=False,
        live=True,
    )


@pytest.mark.parametrize(
    ("known", "finished", "is_collected", "words"),
    [
        (0, 0, False, "no tests collected yet"),
        (3, 0, False, "collected 3 tests so far"),
        (5, 0, True, "5 tests to run"),
        (5, 2, True, "2/5 tests"),
    ],
)
def test_no_count_reads_as_a_result_before_there_is_one(known, finished, is_collected, words):
    assert progress_line(progress((), known, finished, is_collected)).startswith(f"{words}, ")


def test_the_last_line_of_an_install_is_shown():
    machines = [Machine(n, n, Offer("1", "host", "A10"), "label", 0, 70) for n in range(2)]
    machines[0].enter(Phase.UPLOADING, 1)
    machines[1].enter(Phase.INSTALLING, 1)
    machines[1].last_line = "Building kernels"
    assert phases_line(progress(machines)) == "m0 uploading, m1 installing; m1: Building kernels"
