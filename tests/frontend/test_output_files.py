"""Parts of an output file are merged, or else kept aside. They are a stranger's."""

import base64
import json
import zlib
from types import SimpleNamespace

import pytest

from pytest_remotegpu.core.model import Variant
from pytest_remotegpu.core.outputs import Origin
from pytest_remotegpu.core.records import Began, Written
from pytest_remotegpu.errors import ProtocolError
from pytest_remotegpu.frontend.outputs.output_files import OutputFiles
from pytest_remotegpu.job.output_files import Format, OutputFile
from pytest_remotegpu.protocol import events
from tests.core.test_decode import read
from tests.fuzz import part

RESULT = "0" * 36 + "-result.json"


def written(content, worker=0, **more):
    files = content if isinstance(content, dict) else {".": content}
    return Written(worker, 0, None if content is None else files, **more)


def benchmarks(*names):
    return json.dumps({"benchmarks": [{"name": n, "fullname": n} for n in names]}).encode()


@pytest.fixture
def deliver(project):
    def run(kind, *records, name="out", models=(), **more):
        """Returns the warnings. Each record comes from m0, or from the machine of its model."""
        cleanups = []
        config = SimpleNamespace(
            pluginmanager=pytest.PytestPluginManager(),
            option=SimpleNamespace(collectonly=False),
            invocation_params=SimpleNamespace(dir=project.path),
            add_cleanup=cleanups.append,
        )
        files = OutputFiles(config)
        files.expect([OutputFile("--to", name, project.path / name, kind, **more)], project.path)
        for number, record in enumerate(records):
            origin = Origin(f"m{number}", "", Variant(models[number]), 0) if models else None
            files.take(origin or Origin("m0", "", Variant(), 0), record)
        warnings = files.deliver({"a": 0, "b": 1, "c": 2})
        for cleanup in cleanups:
            cleanup()
        return "".join(warnings)

    return run


def names_in(path):
    return [each["fullname"] for each in json.loads(path.read_text())["benchmarks"]]


def test_benchmarks_come_once_each_and_in_order(project, deliver):
    parts = (written(benchmarks("c", "a")), written({}), written(benchmarks("b", "c")))
    assert not deliver(Format.BENCHMARKS, *parts)
    assert names_in(project.path / "out") == ["a", "b", "c"]


def test_benchmarks_of_a_matrix_are_told_apart(project, deliver):
    assert not deliver(Format.BENCHMARKS, *[written(benchmarks("a"))] * 2, models=["T4", "L4"])
    assert names_in(project.path / "out") == ["a [T4]", "a [L4]"]


def test_a_feature_that_was_split_is_joined(project, deliver):
    parts = (json.dumps([{"uri": "f", "elements": [{"line": n}]}]).encode() for n in (9, 2))
    assert not deliver(Format.CUCUMBER, *map(written, parts))
    merged = json.loads((project.path / "out").read_text())
    assert merged == [{"uri": "f", "elements": [{"line": 2}, {"line": 9}]}]


def test_an_idle_process_counts_only_if_no_test_ran(project, deliver):
    idle = written(b"idle", idle=True)
    assert not deliver(Format.LOG, idle, idle)
    assert not deliver(Format.LOG, idle, written(b", ran"), appends=True)
    assert (project.path / "out").read_text() == "idle, ran"


@pytest.mark.parametrize("cleans", [False, True])
def test_a_folder_is_emptied_only_if_asked(project, deliver, cleans):
    project.write({"out/old": ""})
    assert not deliver(Format.ALLURE, written({RESULT: b"{}"}), cleans=cleans)
    assert {p.name for p in (project.path / "out").iterdir()} == {RESULT, *["old"] * (not cleans)}


@pytest.mark.parametrize(
    ("kind", "records", "words"),
    [
        (Format.LOG, [Began(0), Began(1), written(b"x")], "m0 ended without sending a part"),
        (Format.LOG, [Began(0), Began(0), written(b"x")], "m0 restarted"),
        (Format.LOG, [written(b"x"), written(None)], "past the size limit"),
        (Format.LOG, [written({"a": b""})], "a folder in its place"),
        (Format.UNKNOWN, [written(b"1"), written(b"1")], "2 processes wrote it"),
        (Format.UNKNOWN, [written({}, crashed=True), written(b"1")], "died"),
        (Format.HASHES, [written(b'{"a": "1"}'), written(b'{"a": "2"}')], "disagree on a"),
        (Format.HASHES, [written(b"import os")], "not JSON"),
        (Format.HASHES, [written(b"[" * 100_000)], "nested too deeply"),
        (Format.BENCHMARKS, [written(b'{"benchmarks": [1]}')], "not in the plugin's format"),
        (Format.CUCUMBER, [written(b'[{"uri": [], "elements": []}]')], "not in the plugin's"),
        (Format.ALLURE, [written({RESULT: b"", "conftest.py": b""})], "conftest.py is not one"),
        (Format.ALLURE, [written({"0" * 36 + "-attachment.py": b""})], "is not one"),
        (Format.IMAGES, [written({"../../../../../x.png": b""})], "is not one"),
    ],
)
def test_what_is_not_complete_is_kept_aside(project, deliver, kind, records, words):
    assert words in deliver(kind, *records)
    files = [p for p in project.base.rglob("*") if p.is_file() and p.name != ".gitignore"]
    assert files
    assert all(p.is_relative_to(project.path / "remote-gpu-artifacts/parts/out") for p in files)
    assert not any(path.suffix == ".py" for path in files)


def test_a_tracked_file_is_left_alone_if_the_new_one_is_not_complete(project, deliver):
    project.write({"out": "{}"})
    project.commit()
    assert "was not written" in deliver(Format.HASHES, Began(0))
    assert (project.path / "out").read_text() == "{}"


@pytest.mark.parametrize("name", ["link.json", "linked/a.json"])
def test_nothing_is_written_through_a_link(project, deliver, name):
    (target := project.base / "home/a.json").write_text("mine")
    (project.path / "link.json").symlink_to(target)
    (project.path / "linked").symlink_to(target.parent)
    assert "its path is a link" in deliver(Format.UNKNOWN, written(b"theirs"), name=name)
    assert target.read_text() == "mine"


def test_no_doctest_is_written(project, deliver):
    assert "doctest" in deliver(Format.UNKNOWN, written(b">>> 1"), name="test_log.txt")
    assert not any(path.is_file() for path in project.path.rglob("test*.txt"))


def unpacked(content):
    chunk = base64.b64encode(zlib.compress(content)).decode()
    event = {"t": "written", "w": 0, "n": 0, "idle": False, "crashed": False}
    return read(part("chunks", chunk), event).files


def test_a_part_is_unpacked_within_the_limit(monkeypatch):
    monkeypatch.setattr(events, "MOST_WRITTEN_BYTES", 100)
    assert unpacked(b'{"a": 1, "b": 2}\nx\ny') == {"a": b"x", "b": b"\ny"}
    for content in (b'{"a": 100}\n' + bytes(100), b'{"a": 2}\nx', b'{"a": -1}\n', b"[]\n"):
        with pytest.raises(ProtocolError):
            unpacked(content)
