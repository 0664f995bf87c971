"""`attach` on a stored run of three tests: whole, cut short, and damaged."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.core import outputs
from pytest_remotegpu.engine.events import Ended
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.frontend.detached import journal
from pytest_remotegpu.frontend.detached.attached import Playback
from pytest_remotegpu.paths import state_folder
from pytest_remotegpu.state import detached
from pytest_remotegpu.state.detached import RunFolder, Submission, find_detached, new_folder
from tests.harness import SCRIPTS

SAMPLE = Path(__file__).parents[1] / "data/detached-v1"
TESTS = [f"test_k.py::test_{name}" for name in ("ok", "skip", "known")]


@pytest.fixture
def stored():
    folder = RunFolder("0123456789ab")
    shutil.copytree(SAMPLE, folder.path)
    return folder


@pytest.fixture
def attach(project, stored):
    def run():
        report = f"--report={project.base}/run0/report.json"
        command = (SCRIPTS / "remotegpu", "attach", "0123", report)
        env = {"XDG_STATE_HOME": str(state_folder().parent)}
        return project.spawn(*command, outputs=True, env=env).finish()

    return run


def test_version_1_opens(attach):
    result = attach()
    assert (result.code, list(result.outcomes), len(result.cases)) == (0, TESTS, 3), result
    assert "1 passed, 1 skipped, 1 xfailed, 1 warning" in result.output


def test_wherever_the_journal_stops_each_test_has_one_result(stored):
    whole = stored.journal.read_bytes()
    for end in range(0, len(whole), 97):
        stored.journal.write_bytes(whole[:end])
        playback, names = Playback(stored, ["test_k.py"]), []
        while not isinstance(event := playback.next_event(0), Ended):
            names += [event.item.nodeid] if isinstance(event, outputs.TestDone) else []
        names += [getattr(each.what, "nodeid", each.what) for each in event.not_run]
        assert names in (TESTS, ["test_k.py"])
        assert bool(event.stop) == (b'["Ended"' not in whole[:end].rpartition(b"\n")[0])


def test_a_run_that_was_killed_after_its_last_test_has_not_passed(attach, stored):
    stored.journal.write_bytes(stored.journal.read_bytes().partition(b'["Finished"')[0])
    result = attach()
    assert (result.code, result.report["exit_code"], list(result.outcomes)) == (3, 3, TESTS), result
    assert "did not finish" in result.output


def test_a_damaged_journal_gives_no_results(attach, stored):
    stored.journal.write_bytes(
        stored.journal.read_bytes().replace(b'"outcome": "skipped"', b'"x": 1')
    )
    result = attach()
    assert (result.code, "is damaged" in result.output) == (4, True), result
    assert not (result.folder / "junit.xml").exists()


def test_a_later_version_is_refused(stored):
    path = stored.path / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(UsageError, match="later version"):
        find_detached("0123", Path())


def test_nothing_is_written_after_a_failed_write():
    folder = new_folder()
    folder.journal.symlink_to("/dev/full")
    writer = journal.Writer(folder, lambda data: data)
    writer.write(journal.Reported())
    assert writer._file.closed
    writer.write(journal.Finished(0))


def submitted(root, started):
    folder = new_folder()
    folder.submit(Submission(started, Path(root), Path(root)))
    return folder


def test_the_default_is_the_nearest_projects_latest():
    runs = [submitted(*each) for each in [("/a", 1), ("/a", 3), ("/a/b", 2), ("/c", 4)]]
    assert [find_detached(None, Path(here))[0].id for here in ("/a/tests", "/a/b")] == [
        runs[1].id,
        runs[2].id,
    ]
    with pytest.raises(UsageError, match="no detached run"):
        find_detached(None, Path("/"))
    with pytest.raises(UsageError, match="not a run's id"):
        find_detached("../runs", Path("/a"))


def test_cancel_names_the_projects_other_runs_that_go_on(capsys):
    earlier, latest, foreign = submitted("/a", 1), submitted("/a", 2), submitted("/b", 3)
    with earlier.lock(), foreign.lock():
        assert main(["cancel", latest.id]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"Run {latest.id} had ended already.",
        f"Run {earlier.id} of this project goes on. `remotegpu cancel {earlier.id}` ends it.",
    ]
    assert not earlier.is_cancelled()


def test_old_runs_are_deleted_unless_they_are_alive(monkeypatch):
    monkeypatch.setattr(detached, "_RUNS_KEPT", 2)
    alive = submitted("/a", 0)
    with alive.lock():
        last = [submitted("/a", number) for number in range(5)][-1]
        assert (alive.is_submitted(), last.is_submitted()) == (True, True)
        assert len(list(alive.path.parent.iterdir())) <= 3
