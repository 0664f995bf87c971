"""Folders of several machines, against the real store and service."""

import contextlib
import json
import os

import pytest

from pytest_remotegpu.agent.cache import channel as pacing
from pytest_remotegpu.agent.cache.areas import Area, digest
from pytest_remotegpu.agent.cache.channel import Channel, Pace, TooSlow
from pytest_remotegpu.agent.cache.clock import CompileClock
from pytest_remotegpu.agent.cache.folder import CachedFolder, list_files
from pytest_remotegpu.cache.service import CacheService
from pytest_remotegpu.cache.store import Store
from tests.cache.test_service import machines

TOOLS = digest("tools")


class DirectChannel(Channel):
    def __init__(self, store):
        self.moved = 0
        self.service, (self._machine,) = CacheService(Store(store), self._count), machines(1)

    def _count(self, machine, size):
        self.moved += size
        return True

    def ask(self, request):
        return self.service.answer(self._machine, json.dumps(request).encode())


class Visit:
    """One machine's run: the folder is fetched at once, and `leave` stores it."""

    def __init__(self, base, has=(), tools=TOOLS, **area):
        home = base / f"machine{len(list(base.glob('machine*')))}"
        home.mkdir()
        self.path, self.channel, self._tools = home / "folder", DirectChannel(base / "v1/s"), tools
        self._write(dict(has))
        self.clock = CompileClock(1000)
        self.clock.stopped.set()
        area = Area("name", self.path, digest(), **area)
        self.folder = CachedFolder(area, self.channel, self.clock, str(home), lambda: False)
        self.folder.fetch()
        self.folder.unpack(tools)

    def _write(self, files):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)

    @property
    def files(self):
        return {name: (self.path / name).read_bytes() for name in list_files(self.path)}

    def leave(self, files=()):
        self._write(dict(files))
        self.folder.save(self._tools, [], hurries=False)


def packs(base):
    return list(base.glob("v1/s/*/*.pack"))


def test_the_work_of_several_machines_adds_up(tmp_path):
    first, second = Visit(tmp_path), Visit(tmp_path)
    first.leave({"a": b"1", "gone": b""})
    second.leave({"deep/b": b"2"})
    third = Visit(tmp_path)
    (third.path / "gone").unlink()
    third.leave({"a": b"3"})
    assert Visit(tmp_path).files == {"a": b"3", "deep/b": b"2"}


def test_only_what_is_missing_moves(tmp_path):
    large = os.urandom(300_000)
    Visit(tmp_path).leave({"large": large, "own": b"stored", "small": b"1"})
    again = Visit(tmp_path, has={"large": large, "own": b"the host's"})
    assert again.files == {"large": large, "own": b"the host's", "small": b"1"}
    again.leave({"new": b"2"})
    assert again.channel.moved < 2000


def test_links_inside_travel_and_locks_do_not(tmp_path):
    first = Visit(tmp_path, has={"blobs/1": b"x", "../outside": b"private"})
    (first.path / "model").symlink_to("blobs/1")
    (first.path / "out").symlink_to("../outside")
    left = ("a/lock", "b.lock", ".locks/c", "locks/d", "e.incomplete", "tmp.pid_1_x/f", "token")
    first.leave({**dict.fromkeys(left, b""), "uv.lock": bytes(1000)})
    second = Visit(tmp_path)
    assert second.files.keys() == {"blobs/1", "model", "uv.lock"}
    assert os.readlink(second.path / "model") == "blobs/1"


def test_other_tools_get_their_own_entry(tmp_path):
    Visit(tmp_path, variable="V").leave({"kernel": b"old"})
    newer = Visit(tmp_path, tools=digest("newer"), variable="V")
    assert newer.files == {}
    newer.leave({"kernel": b"new"})
    assert Visit(tmp_path, variable="V").files == {"kernel": b"old"}


def test_an_index_never_meets_another_machines_files(tmp_path):
    def visit(**options):
        return Visit(tmp_path, variable="V", is_indivisible=True, **options)

    visit().leave({"f.nbi": b"int", "f.1.nbc": b"int"})
    first, second = visit(), visit()
    first.leave({"f.nbi": b"int float", "f.2.nbc": b"float"})
    with pytest.raises(pacing.Refused):
        second.leave({"f.nbi": b"int bool", "f.2.nbc": b"bool"})
    assert visit().files == {"f.nbi": b"int float", "f.1.nbc": b"int", "f.2.nbc": b"float"}
    assert visit(has={"f.nbi": b"bool"}).files == {"f.nbi": b"bool"}


def test_many_packs_become_one(tmp_path):
    for number in range(18):
        Visit(tmp_path).leave({str(number): b"x"})
    assert len(packs(tmp_path)) == 2
    assert len(Visit(tmp_path).files) == 18


def test_triton_finds_its_files_at_another_path(tmp_path):
    group = json.dumps({"child_paths": {"k.cubin": "/elsewhere/A/k.cubin"}}).encode()
    Visit(tmp_path, variable="V").leave({"A/__grp__k.json": group, "half.so": bytes(99)})
    second = Visit(tmp_path, variable="V")
    (moved,) = second.files.values()
    assert json.loads(moved) == {"child_paths": {"k.cubin": str(second.path / "A/k.cubin")}}
    second.leave()
    assert len(packs(tmp_path)) == 1


def test_damage_anywhere_gives_all_the_files_or_none(tmp_path):
    files = {"a": b"first", "b": b"second"}
    Visit(tmp_path).leave(files)
    (pack,) = packs(tmp_path)
    sound = pack.read_bytes()
    flipped = (sound[:n] + bytes([sound[n] ^ 16]) + sound[n + 1 :] for n in range(0, len(sound), 5))
    for damaged in (*flipped, sound[:-1], sound[:5], b""):
        pack.parent.mkdir(exist_ok=True)
        pack.write_bytes(damaged)
        visit = Visit(tmp_path)
        is_noticed = any("damaged" in each.text for each in visit.channel.service.close())
        assert visit.files == ({} if is_noticed else files)


@pytest.mark.parametrize(
    ("worth", "is_awaited", "gives_up"), [(60, True, True), (120, True, False), (60, False, False)]
)
def test_a_transfer_must_pay(monkeypatch, worth, is_awaited, gives_up):
    times = iter([0, 0, 10])
    with monkeypatch.context() as patch:
        patch.setattr(pacing, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
        pace = Pace(lambda: is_awaited)
        pace.expect(1000, worth)
        with pytest.raises(TooSlow) if gives_up else contextlib.nullcontext():
            pace.moved(100)


def test_only_files_that_are_read_again_count_as_saved(tmp_path):
    first = Visit(tmp_path, variable="V")
    first.clock.costs = lambda written: {"used": 200, "unused": 30}
    first.leave({"used": b"1", "unused": b"2"})
    second = Visit(tmp_path, variable="V")
    assert second.folder.seconds_saved() == 0
    if os.statvfs(tmp_path).f_flag & os.ST_NOATIME:
        pytest.skip("this disk records no reads")
    (second.path / "used").read_bytes()
    report = {"ask": "report", "compiled": 0, "setbacks": []}
    second.channel.ask({**report, "saved": round(second.folder.seconds_saved())})
    assert "The cache saved about 3m20s of compiling" in second.channel.service.close()[0].text
