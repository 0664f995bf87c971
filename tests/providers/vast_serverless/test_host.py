"""The host's rules that take too long, or a broken machine, to be seen on a real worker."""

from types import SimpleNamespace

import pytest

from pytest_remotegpu.agent.boot.packets import hash_token
from pytest_remotegpu.providers.vast_serverless.onworker import cleaning, host

pytestmark = pytest.mark.machines


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """A host with a clock that the test sets, before a Worker that has the session "a"."""
    worker = SimpleNamespace(now=0.0, sessions={"a": SimpleNamespace(auth_data={})}, errors=[])
    worker.backend_errored = worker.errors.append
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: worker.now))
    monkeypatch.setattr(host, "_post", lambda *request: worker.sessions.clear())
    # These would take the children of the test process.
    monkeypatch.setattr(cleaning, "_kill_descendants", lambda: None)
    monkeypatch.setattr(host, "reap_orphans", lambda: None)
    program = SimpleNamespace(poll=lambda: None)
    monkeypatch.setattr(
        host, "subprocess", SimpleNamespace(Popen=lambda *a, **k: program, DEVNULL=0)
    )
    monkeypatch.setenv("WORKER_PORT", "3000")
    worker.host = host.Host(hash_token("token"), cleaning.Cleaner(str(tmp_path), []))
    worker.host.backend = worker
    return worker


def start(worker, session):
    request = {"token": "token", "session": session, "label": "", "seconds": 100, "command": []}
    return worker.host.answer("/start", request)[0]


def open_at(worker, *times):
    found = []
    for worker.now in times:
        worker.host.end_overdue()
        found.append(bool(worker.sessions))
    return found


def test_a_session_that_nobody_starts_is_ended(worker):
    assert open_at(worker, 0, 29, 31) == [True, True, False]


def test_a_program_that_hangs_ends_with_its_run(worker):
    assert start(worker, "a") == 200
    assert open_at(worker, 0, 99, 101) == [True, True, False]


def test_a_worker_that_cannot_be_cleaned_takes_no_more_sessions(worker, monkeypatch):
    def fail():
        raise OSError("a process stays")

    start(worker, "a")
    monkeypatch.setattr(cleaning, "_kill_descendants", fail)
    worker.sessions = {"b": None}
    assert (start(worker, "b"), worker.errors) == (503, ["remotegpu: a process stays"])


def test_files_of_a_session_do_not_outlast_a_restart(worker, tmp_path):
    shared, folder = tmp_path / "tmp", str(tmp_path / "worker")
    shared.mkdir()
    (shared / "the image's").touch()
    cleaning.Cleaner(folder, [str(shared)])
    (shared / "link").symlink_to(tmp_path)
    (shared / "locked").mkdir(0)
    (tmp_path / "worker" / "sessions" / "old").mkdir()
    cleaning.Cleaner(folder, [str(shared)]).clean()
    assert [path.name for path in shared.iterdir()] == ["the image's"]
    assert not any((tmp_path / "worker" / "sessions").iterdir())
