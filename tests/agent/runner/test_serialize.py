import json

import pytest

from pytest_remotegpu.agent.runner.serialize import (
    UNREADABLE,
    final_reports,
    has_outcome,
    report_data,
)

JOB = {"colour": False, "reporters": {}}


def data(when="call", outcome="passed", longrepr=None, **more):
    report = pytest.TestReport("a.py::test", ("a.py", 0, "test"), {}, outcome, longrepr, when)
    vars(report).update(more)
    return report_data(report, JOB, None)


def phases(*outcomes):
    return [*map(data, ("setup", "call", "teardown"), outcomes)]


class Unprintable:
    def __str__(self):
        raise ValueError


def test_any_property_becomes_json():
    values = [1, 0.5, True, float("nan"), 1 << 80, b"x", Unprintable()]
    sent = data("teardown", user_properties=[("k", value) for value in values])["properties"]
    assert [value for _, value in json.loads(json.dumps(sent, allow_nan=False))] == [
        *(1, 0.5, True, "nan", str(1 << 80), "b'x'", "<unprintable Unprintable>")
    ]


def test_a_report_that_cannot_be_read_is_a_failure():
    report = data(sections=7)
    assert (report["outcome"], report["message"].partition(":")[0]) == ("failed", UNREADABLE)


@pytest.mark.parametrize("duration", [-5, 1e12, None, float("nan")])
def test_a_mocked_clock_gives_no_duration(duration):
    assert data(duration=duration)["ms"] == 0


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        (["passed"], False),
        (["skipped"], True),
        (["passed", "passed"], True),
        (["passed", "a plugin's word for a retry"], False),
    ],
)
def test_whether_reports_amount_to_a_result(outcomes, expected):
    assert has_outcome(phases(*outcomes)) is expected


def test_of_a_retried_attempt_only_its_failure_is_sent():
    reports = phases("passed", "rerun") + phases("passed", "passed", "passed")
    outcomes = [report["outcome"] for report in final_reports(reports, False)]
    assert outcomes == ["rerun", "passed", "passed", "passed"]


def test_output_is_sent_once_and_only_if_it_will_be_shown():
    early, late = ["stdout setup", "a"], ["stdout call", "b"]

    def sent(outcome):
        reports = [data("setup", sections=[early]), data("call", outcome, sections=[early, late])]
        return [(r.get("repeats"), r.get("sections")) for r in final_reports(reports, False)]

    assert sent("failed") == [(None, [early]), (1, [late])]
    assert sent("passed") == [(None, None)] * 2
