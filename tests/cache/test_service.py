import json
from types import SimpleNamespace

import pytest

from pytest_remotegpu import values
from pytest_remotegpu.cache.service import CacheService
from pytest_remotegpu.cache.store import Store
from pytest_remotegpu.core.fleet.machine import End, EndReason, Machine
from pytest_remotegpu.core.model import Offer
from pytest_remotegpu.engine.caching import Caching
from pytest_remotegpu.errors import ProtocolError

KEY = "a" * 16
ENTRY = f"{KEY}-{KEY}"
BEGIN = {"ask": "begin", "entry": ENTRY, "size": 3, "digest": KEY, "parents": [], "replaces": False}
PUT = {"ask": "put", "data": "YWJj"}


def machines(count, **offer):
    return [Machine(n, n, Offer("1", "host", "A10", **offer), "", 0, 70) for n in range(count)]


def ok(service, machine, request):
    return service.answer(machine, json.dumps(request).encode())[0].get("ok")


@pytest.fixture
def service(tmp_path):
    return CacheService(Store(tmp_path / "v1/scope"), lambda machine, size: True)


@pytest.mark.parametrize(
    "request_",
    [
        [],
        {"ask": "other"},
        {"ask": "find"},
        {"ask": "find", "prefix": "*"},
        {"ask": "discard", "entry": ".."},
        {"ask": "get", "entry": ENTRY, "pack": "../x", "offset": 0, "size": 1},
        {"ask": "get", "entry": ENTRY, "pack": "a" * 24, "offset": 0, "size": 1 << 30},
        {**BEGIN, "parents": ["../x"]},
        {"ask": "put", "data": "YWJjZA=="},
        {"ask": "put", "data": "?"},
        {"ask": "report", "compiled": 1, "saved": 1, "setbacks": ["\x1b[2J"]},
    ],
)
def test_a_bad_request_costs_the_machine(service, request_):
    (machine,) = machines(1)
    assert ok(service, machine, BEGIN)
    with pytest.raises(ProtocolError):
        ok(service, machine, request_)


def test_the_same_files_come_from_one_machine_unless_it_is_lost(service, tmp_path):
    first, second, third = machines(3)
    assert ok(service, first, BEGIN)
    assert not ok(service, second, BEGIN)
    first.end = End(EndReason.REPLACED)
    assert ok(service, second, BEGIN)
    assert ok(service, second, PUT)
    assert not ok(service, third, BEGIN)
    service.close()
    assert [path.read_bytes() for path in tmp_path.glob("v1/*/*/*.pack")] == [b"abc"]
    assert not list(tmp_path.glob("v1/drafts/*"))


def test_who_builds(service):
    first, second, third, large = machines(4)

    def may_build(machine, cores=8):
        return ok(service, machine, {"ask": "claim", "key": KEY, "cores": cores})

    assert [may_build(each) for each in (first, second, third)] == [True, False, False]
    first.end = End(EndReason.REPLACED)
    assert [may_build(each) for each in (second, third)] == [True, False]
    assert [may_build(large, 16), may_build(large, 17), may_build(third)] == [False, True, False]
    ok(service, large, {"ask": "release"})
    assert may_build(third)


def test_a_store_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "v1").touch()
    service = CacheService(Store(tmp_path / "v1/scope"), lambda machine, size: True)
    assert not ok(service, *machines(1), BEGIN)
    (notice,) = service.close()
    assert "The cache on this computer could not be used" in notice.text


@pytest.mark.parametrize(("seconds", "advice"), [([40, 50], []), ([70, 50], ["about 2m00s"])])
def test_a_long_time_compiling_names_the_setting(seconds, advice):
    service = CacheService(None, lambda machine, size: True)
    for machine, compiled in zip(machines(2), seconds, strict=True):
        ok(service, machine, {"ask": "report", "compiled": compiled, "saved": 0, "setbacks": []})
    for notice, words in zip(service.close(), advice, strict=True):
        assert words in notice.text
        assert "--remote-gpu-cache=compile,build" in notice.text


@pytest.mark.parametrize(
    ("budget", "spare", "now", "is_taken"),
    [(50, 5, 0, True), (30, 5, 0, False), (50, 3, 0, False), (50, 5, 90, False)],
)
def test_traffic_stays_within_the_budget_and_the_timeout(tmp_path, budget, spare, now, is_taken):
    limits = SimpleNamespace(budget=budget)
    fleet = SimpleNamespace(limits=limits, deadline=100, money_to_spare=lambda now: spare)
    caching = Caching(tmp_path / "v1/scope", fleet, lambda: now, lambda call: call())
    # A dollar a byte.
    (machine,) = machines(1, usd_per_gb=1e9)
    answers = [caching.ask(machine, json.dumps(each).encode()).result()[0] for each in (BEGIN, PUT)]
    assert answers == [{"ok": True}, {"ok": is_taken}]
    assert machine.offer.transfer_usd == 4 * is_taken


def test_the_setting():
    given = ["Compile, build", "data/", "~/a/../b", "./data", "none"]
    assert values.caches(given) == ("compile", "build", "./data", "~/b")
    for bad in ("compiel", "~/", "/", "../", "./", "$HOME/weights"):
        with pytest.raises(ValueError, match="such as ~/weights"):
            values.caches(bad)
