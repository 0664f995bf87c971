import os
import time

import pytest

from pytest_remotegpu.cache import store as module
from pytest_remotegpu.cache.store import Store, scope_folder


@pytest.fixture
def store(tmp_path):
    return Store(scope_folder("vast", tmp_path))


def add(store, entry, data=b"x", parents=(), replacing=False):
    (draft := store.new_draft()).write_bytes(data)
    store.add(entry, draft, replacing, parents)


def test_providers_and_projects_are_kept_apart(store, tmp_path):
    add(store, "a")
    assert store.find("a")
    assert not Store(scope_folder("ssh", tmp_path)).find("a")
    assert not Store(scope_folder("vast", tmp_path / "other")).find("a")


def test_a_pack_is_dropped_if_another_run_has_removed_what_it_adds_to(store):
    add(store, "a")
    parents = list(store.find("a")[1])
    store.discard("a")
    add(store, "a", parents=parents)
    assert not store.find("a")


def test_joining_packs_spares_the_one_that_another_run_has_added(store):
    add(store, "a", b"1")
    parents = list(store.find("a")[1])
    add(store, "a", b"2", parents)
    add(store, "a", b"3", parents, replacing=True)
    assert [store.read("a", pack, 0, 9) for pack in sorted(store.find("a")[1])] == [b"2", b"3"]


def test_an_entry_expires_however_often_it_is_used(store, monkeypatch):
    add(store, "a")
    for days, is_there in ((29, True), (31, False)):
        now = time.time_ns() / 1e9 + days * 86400
        monkeypatch.setattr(module.time, "time", lambda now=now: now)
        store.prune()
        assert bool(store.find("a")) == is_there


def test_past_the_limit_the_least_recently_used_goes_in_any_project(store, tmp_path, monkeypatch):
    folder = scope_folder("ssh", tmp_path)
    other = Store(folder)
    for name in ("old", "used"):
        add(other, name, bytes(10))
        os.utime(folder / name, (0, time.time() - 100))
    add(store, "new", bytes(10))
    other.find("used")
    monkeypatch.setattr(module, "MAX_STORE_BYTES", 25)
    store.prune()
    assert (other.find("old"), bool(other.find("used")), bool(store.find("new"))) == (None, 1, 1)
