"""Reading reports and JUnit files, merging the latter, and the durations that they give."""

import json
import os

import pytest
from junitparser import JUnitXml

from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.results.baseline import Baseline
from pytest_remotegpu.results.model import outcome_word
from pytest_remotegpu.results.reading import read_results
from pytest_remotegpu.state.durations import load_history, save_history
from tests.results.samples import command, entry, not_run, report, save

SUITE = """<testsuite name="pytest" tests="99">
<testcase classname="tests.test_a.TestB" name="test_é[a.b::c]" time="1.5"/>
<testcase classname="tests.test_a" name="bad" time="0.25">
<failure message="no">x</failure></testcase>
</testsuite>"""
JUNIT = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites>{SUITE}</testsuites>'


@pytest.mark.parametrize(
    "content",
    [
        SUITE,
        "\n \n" + JUNIT.replace("\n", "\r\n"),
        JUNIT.encode("utf-8-sig"),
        JUNIT.encode("utf-16"),
        JUNIT.replace("utf-8", "ISO-8859-1").encode("latin-1"),
        JUNIT.replace("<testsuites>", '<testsuites xmlns="urn:junit">'),
        JUNIT.replace('"1.5"', '"1,500"').replace(">x<", ">\x1b[31mx<"),
        f'<!DOCTYPE testsuites><testsuites><testsuite name="all">{SUITE}</testsuite></testsuites>',
        SUITE.replace("testsuite", "testsuites"),
        SUITE.replace("</testsuite>", '<testcase time="0.000"/></testsuite>'),
    ],
)
def test_junit_as_people_save_it(tmp_path, content):
    baseline = Baseline(save(tmp_path / "anything", content))
    assert [each["outcome"] for each in baseline.report["tests"]] == ["passed", "failed"]
    assert baseline.durations(["tests/test_a.py", "tests.py"]) == {
        "tests/test_a.py::TestB::test_é[a.b::c]": 1.5,
        "tests/test_a.py::bad": 0.25,
    }
    assert baseline.comparison(None).is_known(entry("bad", "failed"))


def test_what_junit_cases_mean(tmp_path):
    cases = """<testsuite>
    <testcase classname="a" name="t"><skipped type="pytest.xfail"/></testcase>
    <testcase classname="a" name="u" status="notrun" time="NaN"/>
    <testcase classname="a" name="v"><flakyFailure/></testcase>
    <testcase classname="a" name="w[a [b] [H100]">
      <error message='failed on setup with "not run: no offers"'/></testcase>
    <testcase classname="" name="b"><error message="collection failure"/></testcase>
    <testcase classname="ci.a" name="x [A100]"><failure/><properties>
      <property name="model" value="A100"/><property name="gpu" value="A100 SXM4"/>
    </properties></testcase></testsuite>"""
    baseline = Baseline(save(tmp_path / "junit.xml", cases))
    words = [outcome_word(each) for each in baseline.report["tests"]]
    assert words == ["xfailed", "skipped", "passed", "not run", "error", "failed"]
    assert baseline.report["tests"][3]["model"] == "H100"
    comparison = baseline.comparison("ci")
    assert comparison.is_known(entry("a.py::x", "failed", model="A100"))
    assert not comparison.is_known(entry("a.py::w[a [b]", "error"))
    assert not comparison.is_known(entry("b.py", "error"))


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (" \n", "is empty"),
        (JUNIT[:-30], "not well-formed"),
        ("<coverage/>", "holds <coverage>"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite>&b;</testsuite>', "entities"),
        ("<testsuite>" * 5000, "nested"),
        (b"PK\x03\x04", "archive"),
        ("[" * 100_000, "neither"),
        ('{"version": 1, "tests": [', "neither"),
        ('{"tests": []}', "not a run report"),
        ({"version": 3}, "upgrade"),
        ({"version": 1}, "tests is missing"),
        (report(entry("t", "great")), r"tests\[0\].outcome must be one of"),
        (report(entry("t"), entry("u", seconds="1")), r"tests\[1\].duration_s must be a number"),
        (report(entry("t", seconds=float("nan"))), "must be a number"),
        (report(job={"args": "-x"}), "job.args must be a list"),
        (report(machines=[{"id": "m0", "phases": {"a": None}}]), "phases.a must be a number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_refused(tmp_path, content, says):
    with pytest.raises(UsageError, match=says):
        Baseline(save(tmp_path / "file", content))


def test_a_folder_or_a_huge_file_is_refused_and_a_missing_one_is_a_notice(tmp_path):
    with pytest.raises(UsageError, match="directory"):
        Baseline(tmp_path)
    os.truncate(save(tmp_path / "huge", ""), 501 << 20)
    with pytest.raises(UsageError, match="larger than 500 MB"):
        Baseline(tmp_path / "huge")
    assert "every failure is new" in Baseline(tmp_path / "absent").notices[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_report_gives_durations_of_the_wanted_model(tmp_path, encoding):
    tests = entry("t", seconds=1, gpu="A100 SXM4"), entry("t", seconds=4), not_run("u")
    path = save(tmp_path / "report", json.dumps(report(*tests)).encode(encoding))
    assert Baseline(path).durations(["tests/test_a.py"], "a100") == {"tests/test_a.py::t": 1}
    assert Baseline(path).durations(["tests/test_b.py"]) == {}


def test_merging_shards_with_one_suite_name(tmp_path, capsys):
    other = SUITE.replace("test_a", "test_b").replace('<failure message="no">x</failure>', "")
    save(tmp_path / "a.xml", JUNIT)
    save(tmp_path / "b.xml", other.encode("utf-16"))
    output = tmp_path / "all.xml"
    for _ in range(2):
        code, said = command(capsys, "merge", tmp_path, tmp_path / "a.xml", "-o", output)
        assert (code, said) == (0, "Merged 2 files: tests=4, failures=1, errors=0\n")
    merged = JUnitXml.fromfile(str(output))
    assert [(suite.tests, suite.failures) for suite in merged] == [(2, 1), (2, 0)]
    assert merged.time == 3.5
    assert "several results" in command(capsys, "merge", output, tmp_path / "a.xml")[1]

    cut = save(tmp_path / "cut", JUNIT[:-30])
    assert command(capsys, "merge", tmp_path / "a.xml", cut, "-o", output)[0] == 4
    assert len(read_results(output)["tests"]) == 4


class Cache(dict):
    def set(self, key, value):
        self[key] = json.loads(json.dumps(value))


def test_history_is_kept_for_each_gpu_model():
    old = {"a.py::t": 9, "a.py::deleted": 9, "b.py::t": 9}
    cache = Cache({"remotegpu/history-vast": {"version": 1, "gpu": "T4", "durations": old}})
    assert load_history(cache, "vast").durations == old

    measured = [entry("a.py::t", seconds=1, gpu="A100 SXM4"), not_run("c.py::t")]
    save_history(cache, "vast", measured, whole_files={"a.py"})
    latest = load_history(cache, "vast")
    assert (latest.gpu, latest.durations) == ("A100 SXM4", {"a.py::t": 1, "b.py::t": 9})
    assert load_history(cache, "vast", "t4").durations == {"a.py::t": 9, "b.py::t": 9}

    save_history(cache, "vast", [entry("a.py::t", seconds=8, gpu="Tesla T4")], ())
    assert load_history(cache, "vast").durations == {"a.py::t": 8, "b.py::t": 9}
    assert load_history(cache, "vast", "A100").durations["a.py::t"] == 1
