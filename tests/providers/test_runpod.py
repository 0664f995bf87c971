"""Provider `runpod` against its simulator: its requests, and each fault that it must get over."""

import itertools
import json
import random
import re
import time
import urllib.error
import urllib.request
import zlib

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.core.model import Status
from pytest_remotegpu.errors import (
    KeyRefused,
    NoOffers,
    OfferTaken,
    ProviderError,
    RentingRefused,
    SoldOut,
    UsageError,
)
from pytest_remotegpu.protocol.frames import encode_frame
from pytest_remotegpu.providers import Launch
from pytest_remotegpu.providers.runpod import logs
from pytest_remotegpu.testing import ProviderContract
from tests.e2e.keeping import KEEP, interrupt_then_reuse
from tests.e2e.suites import passing
from tests.harness import gate, reached, wait_until
from tests.providers.batch import aim, checked_offers, listed, load, rent
from tests.simulators.runpod import RunpodSimulator

PAGE = b"<html><body>A timeout occurred</body></html>"


@pytest.fixture
def backend(project, image, monkeypatch):
    with RunpodSimulator(project.base / "runpod", image) as simulator:
        aim(simulator, "runpod", project, monkeypatch)
        project.environment["REMOTE_GPU_INSTALL"] = ""
        yield simulator
        project.close()


@pytest.fixture
def held(backend):
    """Its pods never start."""
    backend.hold_boot()
    return backend


class TestRunpod(ProviderContract):
    provider_name = "runpod"


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({}, ["L4", "A40", "RTX 4090", "H100 SXM"]),
        ({"filter": ["cloud=community"]}, ["RTX 3070", "RTX 4090"]),
        ({"filter": ["Cloud = Any"], "type": "4090"}, ["RTX 4090", "RTX 4090"]),
        ({"filter": ["cloud=secure datacenter=eu-ro-1, EU-SE-1"]}, ["A40"]),
        ({"vram": "40", "max_price": "1"}, ["A40"]),
        ({"capability": "9.0"}, ["H100 SXM"]),
    ],
)
def test_offers(held, settings, gpus):
    offers = {offer.flavor: offer.gpu for offer in checked_offers(**settings)}
    assert list(offers.values()) == gpus


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"filter": ["inet_down>5"]}, UsageError, "RunPod has no filter 'inet_down>5'"),
        ({"image_login": "me:hush"}, UsageError, "the id of that credential"),
        ({"filter": ["cloud=community"], "count": "8"}, NoOffers, "meets count=8"),
    ],
)
def test_refused_before_renting(held, settings, error, words):
    with pytest.raises(error, match=words):
        checked_offers(**settings)


def test_the_request_follows_the_offer_and_holds_no_secret(held):
    provider = load(ram="50", cores="9", image_login="cm1x", filter=["datacenter=US-KS-2"])
    offer = checked_offers(count="2", type="4090")[0]
    instance = provider.launch(offer, Launch("name {{ RUNPOD_SECRET_a }}", 0, 0))
    body = held.calls("create")[0].body
    assert offer.price_per_hour == pytest.approx(2 * 0.44 + 32 * 0.10 / 720)
    assert body["gpu"] == {
        "id": "NVIDIA GeForce RTX 4090",
        "count": 2,
        "minCudaVersion": "12.8",
        "minRamPerGpu": 25,
        "minVcpuCountPerGpu": 5,
    }
    assert (body["registry"], body["dataCenterIds"], body["disk"]) == ("cm1x", ["US-KS-2"], 32)
    assert body["env"]["RUNPOD_POD_USER"] == "0"
    for unwanted in (held.key, provider.token(instance.label), "{{"):
        assert unwanted not in json.dumps(body)
    found = listed(provider, instance)
    assert (found.label, found.gpu, found.price_per_hour) == (instance.label, "RTX 4090", 0.88)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, SoldOut),
        (403, SoldOut),
        (401, KeyRefused),
        (402, RentingRefused),
        (422, RentingRefused),
        (429, OfferTaken),
        (500, ProviderError),
    ],
)
def test_a_refused_create(held, status, error):
    body = {"title": "No", "detail": "the reason", "errors": ["a field"]}
    held.fail("create", status, body, headers={"Retry-After": 3000})
    with pytest.raises(error, match="the reason: a field") as raised:
        rent(load())
    assert (type(raised.value), len(held.calls("create"))) == (error, 1)


def test_a_pod_that_costs_more_than_its_offer_is_given_up(held):
    held.surcharges["NVIDIA L4"] = 0.2
    provider = load()
    found = listed(provider, rent(provider))
    assert found.status is Status.FAILED
    assert found.detail == "L4 costs $0.590/h, not the $0.394/h offered"
    with pytest.raises(SoldOut):
        rent(provider, 1)
    assert len(held.jobs) == 1


def test_a_delete_outlasts_errors_and_reaches_page_two(held):
    held.add_foreign(held.page_size)
    provider = load()
    first, second = rent(provider), rent(provider, 1)
    assert listed(provider, second)
    held.fail("delete", 429, headers={"RateLimit": '"minute";r=0;t=0, "hour";r=9;t=999'})
    held.fail("delete", 502, "<html>", times=3, headers={"Retry-After": 0})
    with pytest.raises(ProviderError, match="HTTP 502"):
        provider.destroy([first.id, second.id])
    assert held.billing() == [first.id]
    assert main(["reap", "--all"]) == 0
    assert (held.billing(), len(held.foreign())) == ([], held.page_size)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"pods": [{}]},
        {"pods": [{"id": "a.b/"}]},
        {"pods": [], "pagination": {"hasNextPage": True}},
    ],
)
def test_a_broken_listing_is_never_an_empty_one(held, body):
    held.fail("list", 200, body)
    with pytest.raises(ProviderError):
        load().instances()


def test_the_default_user_agent_is_turned_away(held):
    headers = {"Authorization": f"Bearer {held.key}"}
    with pytest.raises(urllib.error.HTTPError, match="403") as raised:
        urllib.request.urlopen(urllib.request.Request(held.url + "/v2/pods", headers=headers))
    raised.value.close()
    assert load().instances() == []


@pytest.mark.parametrize("quirk", [None, "log_replays", "numbers_log_events"])
def test_a_log_is_read_whole_and_once(held, monkeypatch, quirk):
    monkeypatch.setattr(logs, "_SILENCE_S", 1.0)
    provider = load()
    instance = rent(provider)
    assert provider.read_log(instance.id) == "pulling image"
    # In bursts of 50 that share a timestamp, and each line twice. Both breaks fall inside a burst.
    lines, start = [f"line {number // 2}" for number in range(300)], int(time.time()) - 100
    held.jobs[0].lines += [(start + 5 * (n // 50), line) for n, line in enumerate(lines)]
    held.log_breaks = [121, 75]
    if quirk:
        setattr(held, quirk, True)
    assert provider.read_log(instance.id).splitlines() == lines
    assert held.calls("logs")[-1].query["since"] > held.calls("logs")[0].query["since"]


def test_log_reads_share_the_rate_limit_and_never_delay_a_delete(held, monkeypatch):
    provider, pauses, sleep = load(), [], time.sleep
    instance = rent(provider)
    monkeypatch.setattr(time, "sleep", lambda s: pauses.append(s) if s > 1 else sleep(s))
    held.fail("logs", 429, headers={"RateLimit": '"minute";r=0;t=40'}, times=2)
    for _ in range(2):
        with pytest.raises(ProviderError, match="HTTP 429"):
            provider.read_log(instance.id)
    provider.destroy([instance.id])
    (pause,) = pauses
    assert 20 < pause <= 40


def test_a_gpu_whose_hosts_have_too_old_a_driver_is_not_offered(held):
    held.gpus[1]["cudaVersions"] = [{"version": "12.4", "available": True}]
    assert checked_offers()[0].gpu == "A40"
    assert checked_offers(cuda="12.4")[0].gpu == "L4"


@pytest.mark.parametrize(
    ("place", "status", "words"),
    [
        ("US-KS-2", Status.RUNNING, ""),
        ("EU-RO-1", Status.FAILED, "RunPod put it in EU-RO-1, not in US-KS-2"),
        (None, Status.STARTING, "has not said which data centre"),
    ],
)
def test_nothing_is_uploaded_to_a_pod_outside_the_wanted_data_centres(held, place, status, words):
    held.fates, provider = ["no_runtime"], load(filter=["datacenter=us-ks-2"])
    instance = rent(provider)
    held.jobs[0].data_center = place
    wait_until(lambda: held.jobs[0].state == "RUNNING")
    found = listed(provider, instance)
    assert (found.status, words in found.detail) == (status, True)


def test_a_gap_in_a_log_is_reported(held, capsys):
    instance = rent(load())
    held.jobs[0].lines += [(time.time(), "hello"), (time.time(), encode_frame(0, 1, b"later"))]
    assert main(["logs", instance.id]) == 0
    assert capsys.readouterr().out.startswith("hello\nPart of the journal is missing")


def test_a_stopped_pod_is_listed_as_taken_away(held):
    provider = load()
    instance = rent(provider)
    wait_until(lambda: held.jobs[0].state == "STARTING")
    held.jobs[0].enter("EXITED")
    assert listed(provider, instance).status is Status.REVOKED


def test_the_commands(held, monkeypatch, project, capsys):
    def run(*args):
        return main([*args, "--json"]), json.loads(capsys.readouterr().out)

    monkeypatch.chdir(project.path)
    held.add_foreign(1)
    cheapest = run("offers")[1][0]
    assert (cheapest["gpu"], cheapest["offers"], cheapest["vram_gb"]) == ("L4", 1, 24)
    code, checks = run("doctor")
    assert (code, [row["check"] for row in checks]) == (0, ["settings", "key", "offers"])
    instance = rent(load(), seconds=-5)
    (row,) = run("ps")[1]
    assert (row["id"], row["gpu"], row["run_state"]) == (instance.id, "L4", "expired")
    assert (run("reap")[0], held.billing(), len(held.foreign())) == (0, [], 1)
    for key, words in (("", "Set RUNPOD_API_KEY"), ("wrong-key", "refused the key")):
        monkeypatch.setenv("RUNPOD_API_KEY", key)
        assert main(["ps"]) == 4
        assert words in capsys.readouterr().err


def test_a_run_gets_past_no_capacity_a_lost_reply_and_a_bad_proxy(project, backend):
    data = random.Random(0).randbytes(1 << 20)
    (project.path / "data.bin").write_bytes(data)
    project.write(
        test_a=f"""
        import os, zlib
        def test_upload(): assert zlib.crc32(open("data.bin", "rb").read()) == {zlib.crc32(data)}
        def test_no_key(): assert [n for n in os.environ if "RUNPOD_API" in n] == []
        """
    )
    faults = itertools.cycle([524, None, None, 404, None, None, None, 502, None, None])
    backend.proxy = lambda answer: (status, PAGE) if (status := next(faults)) else answer
    backend.sold_out = {"NVIDIA L4", "NVIDIA A40"}
    create = backend.create

    def create_twice_and_fail(request):
        create(request), create(request)
        return backend.error(500, "Oops")

    backend.create, backend.fates = create_twice_and_fail, ["run", "wait"]
    result = project.pytest("--remote-gpu", "--remote-gpu-retries=0")
    assert (result.code, result.totals, backend.billing()) == (0, {"passed": 2}, []), result
    asked = [call.body["gpu"]["id"] for call in backend.calls("create")]
    assert asked == ["NVIDIA L4", "NVIDIA A40", "NVIDIA GeForce RTX 4090"]
    assert [pod.message for pod in backend.jobs] == ["the account"] * 2


def test_when_every_gpu_is_refused_the_reason_is_shown(project, held):
    project.write(passing(1))
    held.fail("create", 400, {"detail": "disk is too large"}, times=99)
    result = project.pytest("--remote-gpu")
    assert (result.code, len(held.calls("create"))) == (3, 4), result
    assert "disk is too large" in result.output


def test_pods_that_never_start_are_deleted(project, backend):
    project.write(passing(1))
    backend.fates = ["wait", "error", "no_runtime"]
    options = ("--remote-gpu-boot-timeout=4s", "--remote-gpu-retries=2")
    result = project.pytest("--remote-gpu", *options)
    assert (result.code, len(backend.jobs), backend.billing()) == (3, 3, []), result
    fates = [machine["fate"] for machine in result.report["machines"]]
    for fate, words in zip(
        fates, ("status: starting", "reports an error", "boot-timeout of 4s|HTTP 502"), strict=True
    ):
        assert re.search(words, fate), result


@pytest.mark.parametrize("fate", ["vanishes", "restarts", "restarts with its disk wiped"])
def test_a_lost_pod_repeats_no_finished_test(project, backend, fate):
    """A result that never came over the link is in the log, unless that has gone with the pod."""
    first, second, runs = (project.base / name for name in ("first", "second", "runs"))
    project.write(
        test_a=f"def test_a(): {gate(first)}; open({str(runs)!r}, 'a').write('a')\n"
        f"def test_b(): {gate(second)}"
    )
    run = project.start("--remote-gpu", "-v")
    run.wait_for(lambda: reached(first))
    pod = backend.jobs[0]
    if fate == "vanishes":
        first.touch()
        run.wait_for(lambda: "test_a PASSED" in run.output and reached(second))
        pod.end("TERMINATED")
    else:
        backend.proxy = lambda answer: (524, PAGE)
        first.touch()
        run.wait_for(lambda: "test_a PASSED" in run.output and reached(second))
        pod.restart(wipe="wiped" in fate)
        run.wait_for(lambda: pod.starts == 2)
        backend.proxy = lambda answer: answer
    run.wait_for(lambda: len(backend.jobs) == 2)
    second.touch()
    result = run.finish()
    assert (result.code, result.totals, backend.billing()) == (0, {"passed": 2}, []), result
    assert (runs.read_text(), reached(first), reached(second)) == ("a", 1, 2)
    assert ("vanished" if fate == "vanishes" else "container was restarted") in result.output


def test_a_kept_machine_is_reused_and_ends_itself(project, backend):
    interrupt_then_reuse(project)
    wait_until(lambda: not backend.billing())
    assert len(backend.jobs) == 1


@pytest.mark.slow
def test_a_pod_whose_key_is_refused_is_not_kept(project, backend):
    project.write(passing(1))
    backend.pod_key_may = set()
    result = project.pytest(*KEEP)
    assert (result.code, backend.billing()) == (0, []), result
    assert "cannot be kept: the provider's API answers it with HTTP 403" in result.output


@pytest.mark.slow
def test_the_first_runs_log_never_passes_for_the_second_runs_results(project, backend):
    project.write(test_a="def test_a(): pass")
    assert project.pytest(*KEEP).code == 0
    held = project.base / "held"
    project.write(test_a=f"def test_a():\n    {gate(held)}\n    assert False")
    run = project.start("--remote-gpu")
    run.wait_for(lambda: reached(held))
    assert project.remotegpu("reap", "--all").code == 0
    held.touch()
    result = run.finish()
    assert (result.code, result.totals) == (1, {"failed": 1}), result
    assert not backend.calls("logs")
