"""Whatever a machine sends is either refused or safe to replay."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_remotegpu.core import decode
from pytest_remotegpu.core.decode import Validator
from pytest_remotegpu.errors import ProtocolError
from pytest_remotegpu.frontend.reporting.reports import warning_message
from pytest_remotegpu.frontend.run.runreport import outcome_of
from pytest_remotegpu.text import Masker, make_safe
from tests.fuzz import COLLECTED, fuzz, part


def read(*records, artifact_bytes=10_000):
    validator = Validator("/home/me/project", Masker(["hush"]), artifact_bytes)
    return [validator.read(json.dumps(record).encode()) for record in records][-1]


def result(*reports, warnings=()):
    return read(
        {"t": "machine", "root": "/root/project", "gpus": []},
        part("reports", *reports),
        part("warnings", *warnings),
        {"t": "result", "w": 0, "i": 0},
    )


def test_a_failure_cannot_pose_as_expected():
    call, _ = result({"when": "call", "outcome": "failed", "wasxfail": "", "node": 1}).reports
    assert (call.outcome, call.wasxfail) == ("failed", None)


@pytest.mark.parametrize(
    "reports",
    [
        [],
        [{"when": "setup", "outcome": "passed"}],
        [{"when": "call", "outcome": "rerun"}],
        [{"when": "call", "outcome": "passed", "subtest": "x"}],
    ],
)
def test_a_result_without_a_verdict_is_a_failure(reports):
    made = result(*reports).reports
    assert (outcome_of(made), made[-1].when) == ("failed", "teardown")


@pytest.mark.parametrize(
    "fields",
    [
        {"outcome": "splendid"},
        {"ms": "slow"},
        {"ms": float("nan")},
        {"ms": -1},
        {"sections": [["title"]]},
        {"traceback": {"reprcrash": {}}},
        {"properties": [["name", {"nested": []}]]},
    ],
)
def test_an_odd_report_fails_its_test_and_costs_no_machine(fields):
    call, _ = result({"when": "call", "outcome": "passed", **fields}).reports
    assert (call.outcome, call.message[:25]) == ("failed", "Its report cannot be read")


@pytest.mark.parametrize(
    "records",
    [
        [{"t": "no such kind"}],
        [{"t": "result", "w": 0}],
        [part("rows", [0, 5]), COLLECTED],
    ],
)
def test_a_broken_stream_is_refused(records):
    with pytest.raises(ProtocolError):
        read(*records)


def test_a_listing_may_refer_to_the_one_before():
    first = part("rows", ["a::x", 1], ["a::y[1]", 2], ["a::z", 3])
    second = read(first, COLLECTED, part("rows", [0, 1], ["a::y[2]", 2], [2, 3]), COLLECTED)
    assert [item.nodeid for item in second.listing.items] == ["a::x", "a::y[2]", "a::z"]


@pytest.mark.parametrize(
    ("nodeid", "shown"),
    [
        ("::test_a", "::test_a"),
        ("::TestA::test_b[1]", "::TestA::test_b[1]"),
        ("::error::x", ": :error::x"),
        (" ::Warning title=a::x", " : :Warning title=a::x"),
        ("::add-mask::x", ": :add-mask::x"),
    ],
)
def test_an_id_is_changed_only_if_a_runner_would_obey_it(nodeid, shown):
    assert read(part("rows", [nodeid, 1]), COLLECTED).listing.items[0].nodeid == shown


def test_text_is_masked_localised_and_defused():
    text = "/root/project/a.py hush \x1b[2J \x1b[31mred\r::error::x"
    call, _ = result({"when": "call", "outcome": "failed", "traceback": text}).reports
    assert call.traceback == "/home/me/project/a.py *** \\x1b[2J \x1b[31mred\n: :error::x"


def test_a_secret_that_pytest_has_shortened():
    mask = Masker(["hf_ABCDEFGHIJKLMNOPQRSTUVWXYZ"])
    assert mask("assert 'hf_ABCDEFG...TUVWXYZ' == 'h...Z'") == "assert '***...***' == 'h...Z'"


def test_a_warning_cannot_make_us_read_a_file():
    fields = {"message": "", "category": "W", "path": __file__, "line": 1, "source": ""}
    (warned,) = result(warnings=[{**fields, "when": "runtest", "nodeid": ""}]).warnings
    assert warning_message(warned).line == ""


@pytest.mark.parametrize("path", ["/etc/passwd", "../x", "a/../../x", "a//b", "a\0b", ""])
def test_an_artifact_cannot_leave_its_folder(path):
    with pytest.raises(ProtocolError):
        read({"t": "artifact", "path": path, "offset": 0, "data": ""})


@pytest.mark.parametrize(
    "body",
    [b"[" * 200_000, b'{"t":"note","text":"' + b"x" * (9 << 20) + b'"}', b"[" + b"[]," * 2_000_000],
    ids=["deep", "long", "wide"],
)
def test_limits_on_one_record(body):
    with pytest.raises(ProtocolError):
        Validator("/", str, 0).read(body)


@pytest.mark.parametrize("before", ["", '"', "\\", '\\"'])
def test_only_brackets_outside_a_text_count_towards_the_limit(before):
    note = {"t": "note", "text": before + "[" * 1_100_000}
    assert read(note).text == note["text"]
    with pytest.raises(ProtocolError, match="too many parts"):
        read({"t": "note", "text": before, "more": [[]] * 1_100_000, "last": ""})


def test_limits_on_a_whole_journal(monkeypatch):
    monkeypatch.setattr(decode, "JOURNAL_BYTES", 10_000)
    with pytest.raises(ProtocolError, match="MB of records"):
        read(*[{"t": "hello"}] * 200)
    with pytest.raises(ProtocolError, match="artifacts past"):
        read(*[{"t": "artifact", "path": "a", "offset": 0, "data": ""}] * 3)
    with pytest.raises(ProtocolError, match="too many"):
        read({"t": "released", "w": 0, "tests": [[0, 2_000_000]] * 2})


@settings(max_examples=500)
@given(st.text(st.sampled_from(":# [\n\r\t\x1b\x9b\x85\u2028\xa0m0\ud800") | st.characters()))
def test_safe_text_holds_no_command_and_no_control(text):
    safe = make_safe(text)
    safe.encode()
    assert "##[" not in safe
    assert not any(line.lstrip().startswith("::") for line in safe.splitlines())
    assert not set(safe) & set("\r\x07\x9b\x00")
    assert make_safe(safe) == safe


def test_a_short_fuzzing_run():
    accepted, refused = fuzz(seed=0, rounds=3000)
    assert min(accepted, refused) > 100
