"""The file that remembers hosts, and the search that looks past the cheapest hours."""

import argparse
import json
import threading
import time

import pytest
import responses

from pytest_remotegpu.core.fleet.machine import Machine, Phase
from pytest_remotegpu.core.model import Offer
from pytest_remotegpu.providers.vast import VastProvider
from pytest_remotegpu.settings import load_settings
from pytest_remotegpu.state.hosts import hosts_file, remember_hosts, with_history
from tests.e2e.suites import passing
from tests.harness import LOGS, NOWHERE
from tests.simulators.vast import make_offer

SEARCH = f"{NOWHERE}/api/v0/bundles/"


@pytest.fixture
def vast(monkeypatch):
    def make(url=NOWHERE, image="private.example/secret-project"):
        monkeypatch.setenv("VAST_URL", url)
        return VastProvider(load_settings(argparse.Namespace(), {"REMOTE_GPU_IMAGE": image}, None))

    return make


def offer(host):
    return Offer(host, host, "", start_s=25, pull_s=100)


def worked(host):
    now = time.time()
    facts = {"id": "1", "heard_at": now, "phases": {Phase.ENDING: now}}
    return Machine(0, 0, offer(host), "", now, now, **facts)


def holds_image(provider, *hosts):
    return [each.holds_image > 0.5 for each in with_history(list(map(offer, hosts)), provider)]


def test_the_next_run_prefers_the_host_that_worked_to_the_one_that_failed(project, sim):
    project.write(passing(1))
    project.push()
    sim.offers[:] = [make_offer(number, dph_base=0.05 + number / 100) for number in (1, 2, 3)]
    sim.inject("boot_error", variant="oci_runtime")
    assert project.pytest(*LOGS).code == 0
    lines = project.pytest(*LOGS, "--remote-gpu-dry-run").output.splitlines()
    assert [line.split("offer ")[1][0] for line in lines if " to boot" in line] == ["2", "3", "1"]


def test_a_host_is_remembered_for_its_account_and_image(vast, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    remember_hosts([worked("7")], vast())
    assert list((tmp_path / "cache/remotegpu").iterdir()) == [hosts_file()]
    assert json.loads(hosts_file().read_text())["version"] == 1
    assert "secret" not in hosts_file().read_text()
    assert holds_image(vast(), "7", "8") == [True, False]
    assert holds_image(vast(image="another"), "7") == [False]
    assert holds_image(vast(url=NOWHERE + "/other"), "7") == [False]


def test_damage_costs_only_the_damaged_lines(vast):
    provider = vast()
    remember_hosts([worked("1")], provider)
    line = hosts_file().read_bytes().strip()
    changes = [{"version": 2}, {"at": "noon"}, {"at": float("nan")}, {"outcome": []}]
    wrong = [json.dumps({**json.loads(line), "host": "2", **each}).encode() for each in changes]
    junk = [b"", b"\xff\x00", b"[]", b"null", b"{}", b"[" * 50_000]
    hosts_file().write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + line, *wrong, *junk, line[:30]]))
    remember_hosts([worked("3")], provider)
    assert holds_image(provider, "1", "2", "3") == [True, False, True]


def test_a_cache_that_cannot_be_written_is_done_without(vast):
    hosts_file().mkdir(parents=True)
    remember_hosts([worked("1")], vast())
    assert holds_image(vast(), "1") == [False]


def test_runs_at_once_lose_nothing_and_the_file_stays_small(vast):
    provider, hosts = vast(), [str(number) for number in range(3000)]
    runs = [
        threading.Thread(target=remember_hosts, args=([worked(host)], provider))
        for host in hosts[:20]
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, runs))
    assert all(holds_image(provider, *hosts[:20]))
    remember_hosts(list(map(worked, hosts)), provider)
    assert holds_image(provider, hosts[0], hosts[-1]) == [False, True]
    assert list(hosts_file().parent.iterdir()) == [hosts_file()]


@pytest.mark.parametrize("quota_is_left", [True, False])
def test_a_full_page_is_followed_by_a_search_for_quick_hosts(vast, quota_is_left):
    cheapest = [make_offer(n, dph_total=0.05 + n / 10_000, inet_down=200 + n) for n in range(1, 65)]
    quick = make_offer(99, dph_total=0.08, inet_down=2000)
    with responses.RequestsMock() as server:
        server.post(SEARCH, json={"offers": cheapest})
        if quota_is_left:
            server.post(SEARCH, json={"offers": [cheapest[-1], quick]})
        else:
            server.post(SEARCH, status=429, json={"error": "search_quota_exceeded"})
        offers = vast().offers()
        query = json.loads(server.calls[1].request.body)
    assert (len(offers), offers[0].id == "99") == (64 + quota_is_left, quota_is_left)
    assert (query["limit"], query["inet_down"]) == (32, {"gte": 243})
    assert query["dph_total"] == {"gte": cheapest[-1]["dph_total"], "lte": 0.2}
