"""Provider `nvidia` against its simulator."""

import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_remotegpu.core.fleet.labels import LONGEST_TEXT, Label
from pytest_remotegpu.core.model import Instance, LinkLost, Status
from pytest_remotegpu.errors import (
    KeyRefused,
    NoOffers,
    OfferTaken,
    ProviderError,
    RentingRefused,
    UsageError,
)
from pytest_remotegpu.links.logs import LogsLink
from pytest_remotegpu.protocol.frames import encode_frame
from pytest_remotegpu.providers.nvidia.chunks import LONGEST_LINE, Chunks
from pytest_remotegpu.providers.tags import label_of, tags_of
from pytest_remotegpu.testing import ProviderContract
from tests.e2e.suites import passing
from tests.e2e.test_vast_logs import midway
from tests.harness import wait_until
from tests.providers.batch import aim, checked_offers, listed, load, rent
from tests.simulators.nvidia import NvidiaSimulator, duration

SLEEP = "import time; time.sleep(600)"


@pytest.fixture
def backend(project, image, monkeypatch):
    with NvidiaSimulator(project.base / "nvidia", image) as simulator:
        aim(simulator, "nvidia", project, monkeypatch)
        yield simulator
        project.close()


@pytest.fixture
def queued(backend):
    """Its tasks never start."""
    backend.hold_boot()
    return backend


def failure(provider, instance):
    def failed():
        found = listed(provider, instance)
        return found.status in (Status.FAILED, Status.BAD_IMAGE) and found

    return wait_until(failed)


class TestNvidia(ProviderContract):
    provider_name = "nvidia"
    options_when_killed = ("--remote-gpu-lease=3s",)


def test_the_request_has_limits_and_no_account_key(queued):
    rent(load(filter=["backend=GFN", "Clusters = a, b"]), seconds=1200, loader=SLEEP)
    body = queued.calls("create")[0].body
    assert 1100 < duration(body["maxRuntimeDuration"]) <= 1200
    assert duration(body["maxQueuedDuration"]) == 600
    assert body["terminationGracePeriodDuration"] == "PT1S"
    assert body["secrets"] == [{"name": "NGC_API_KEY", "value": queued.results_key}]
    assert body["gpuSpecification"] == {
        "gpu": "H100",
        "instanceType": "GPU.H100_1x",
        "backend": "GFN",
        "clusters": ["a", "b"],
    }
    assert queued.api_key not in json.dumps(body)


@pytest.mark.parametrize("seconds", [3, 3600, 30 * 3600])
def test_any_time_limit_is_accepted(queued, seconds):
    rent(load(filter=["backend=GFN"]), seconds=seconds, loader=SLEEP)
    assert queued.calls("create")[0].status == 200


@pytest.mark.parametrize(("account", "root"), [(None, "/v1"), ("acme", "/v2/orgs/acme")])
def test_the_account_chooses_the_root(queued, account, root):
    load(account=account).check_access()
    assert {request.path.partition("/nvct/tasks")[0] for request in queued.requests} == {root}


@pytest.mark.parametrize(
    ("settings", "offer"),
    [
        ({"rate": "$3.50"}, ("H100", 1, 80, 3.5)),
        ({"instance_type": "OCI.GPU.A100_80GB_8x", "type": "A100"}, ("A100_80GB", 8, 80, 0)),
        ({"instance_type": "gl40_1.br20_2xlarge", "type": "L40"}, ("L40", 1, 48, 0)),
        ({"instance_type": "GPU.H100_1x, GPU.L40_1x", "type": "l40"}, ("L40", 1, 48, 0)),
        ({"instance_type": "GPU.Z900_1x"}, ("Z900", 1, 0, 0)),
    ],
)
def test_offers(queued, settings, offer):
    first = checked_offers(**settings)[0]
    assert (first.gpu, first.count, first.vram_gb, first.price_per_hour) == offer


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"instance_type": ","}, UsageError, "the kind of machine"),
        ({"instance_type": "gl40_1.br20_2xlarge"}, UsageError, "Set `type`"),
        ({"budget": "5"}, UsageError, "--remote-gpu-budget cannot be kept. Set `rate`"),
        ({"max_price": "5"}, UsageError, "Set `rate`"),
        ({"ram": "64"}, UsageError, "`instance-type` that has enough"),
        ({"filter": ["verified=true"]}, UsageError, "backend=NAME"),
        ({"account": "../other"}, UsageError, "organisation"),
        ({"rate": "3", "max_price": "2"}, NoOffers, "max-price=2"),
        ({"count": "2"}, NoOffers, "count=2"),
    ],
)
def test_settings_that_cannot_work(queued, settings, error, words):
    with pytest.raises(error, match=words):
        checked_offers(**settings)


def test_an_unknown_instance_type(queued):
    with pytest.raises(RentingRefused, match=r"Invalid GPU or instance type.*`instance-type`"):
        rent(load(instance_type="GPU.H100_3x"), loader=SLEEP)


def test_at_the_cap_a_launch_waits_for_one_of_our_own(queued):
    queued.most_live, provider = 1, load()
    first = rent(provider, loader=SLEEP)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(rent, provider, 1, loader=SLEEP)
        wait_until(lambda: len(queued.calls("create")) > 5 or second.done())
        provider.destroy([first.id])
        assert [second.result().id] == queued.billing()
        third = pool.submit(rent, provider, 2, loader=SLEEP)
        provider.renting_stopped.set()
        assert isinstance(third.exception(), OfferTaken)


def test_at_the_cap_nothing_waits_for_other_peoples_tasks(queued):
    queued.most_live = 1
    queued.add_foreign(1)
    with pytest.raises(RentingRefused, match="no more live tasks"):
        rent(load(), loader=SLEEP)


def test_queued_until_the_limit_is_no_capacity(queued):
    provider = load()
    instance = rent(provider, loader=SLEEP)
    assert listed(provider, instance).status is Status.QUEUED
    queued.jobs[0].created_at -= 601 + 180
    assert "had no capacity for GPU.H100_1x" in failure(provider, instance).detail
    assert provider.instances() == []
    provider.destroy([instance.id])
    assert listed(provider, instance) is None


@pytest.mark.parametrize(
    ("fate", "status", "words"),
    [
        ("exit_at_once", Status.FAILED, "exited before it was complete; The task container has"),
        ("never_reports", Status.FAILED, "is not ready; No progress file"),
        ("bad_image", Status.BAD_IMAGE, "manifest unknown; Back-off pulling image"),
    ],
)
def test_an_errored_task_says_why(backend, fate, status, words):
    backend.fates, provider = [fate], load()
    backend.ready_within = 0 if fate == "never_reports" else 300
    found = failure(provider, rent(provider, loader=SLEEP))
    assert (found.status, words in found.detail) == (status, True), found


def test_an_agent_that_cannot_start_ends_its_task(backend):
    provider = load()
    found = failure(provider, rent(provider, loader="exit('manifest unknown to this Python')"))
    assert found.status is Status.FAILED
    assert found.detail.endswith("manifest unknown to this Python")


def test_a_silent_agent_has_a_heartbeat_and_completes_in_time(backend):
    rent(load(), loader=SLEEP)
    (task,) = backend.jobs
    beats = set()
    wait_until(lambda: beats.add(task.updated_at) or len(beats - {None}) > 1)
    assert (len(task.results), task.percent) == (1, 1)
    (task.home / "remotegpu/lease").write_text("+0")
    wait_until(lambda: not backend.billing())
    assert (task.state, task.percent) == ("COMPLETED", 100)


def test_the_registry_gets_no_output_and_loses_its_model_with_the_task(backend, monkeypatch):
    monkeypatch.setenv("NGC_CLI_TEAM", "ci")
    backend.models["acme/ci/llama"], provider = {}, load()
    instance = rent(provider, loader=f"print('private words', flush=True); {SLEEP}")
    wait_until(lambda: "private words" in provider.read_log(instance.id))
    assert "private" not in str(backend.models[f"acme/ci/{instance.label}"])
    provider.destroy([instance.id])
    assert list(backend.models) == ["acme/ci/llama"]


def test_only_a_model_named_after_its_task_is_deleted(queued):
    provider = load()
    instance = rent(provider, loader=SLEEP)
    queued.jobs[0].body["resultsLocation"] = "acme/remotegpu-theirs"
    provider.destroy([instance.id])
    assert (queued.billing(), queued.calls("delete_model")) == ([], [])


def test_apt_is_set_up_for_a_container_without_capabilities(backend):
    provider = load()
    show = "import os; print(open(os.environ['APT_CONFIG']).read(), flush=True)"
    instance = rent(provider, loader=f"{show}; {SLEEP}")
    config = wait_until(lambda: provider.read_log(instance.id))
    assert 'APT::Sandbox::User "root";' in config
    folders = re.findall(r'Dir::\S+ "(.*)";', config)
    assert [Path(folder, "partial").is_dir() for folder in folders] == [True, True]


@pytest.mark.parametrize(
    ("image_name", "sent"),
    [
        ("pytorch/pytorch:2.10.0", "docker.io/pytorch/pytorch:2.10.0"),
        ("python:3.12", "docker.io/library/python:3.12"),
        ("docker.io/python", "docker.io/library/python"),
        ("docker.io/me/ci", "docker.io/me/ci"),
        ("nvcr.io/nvidia/pytorch:25.01-py3", "nvcr.io/nvidia/pytorch:25.01-py3"),
    ],
)
def test_an_image_is_named_with_its_registry(queued, image_name, sent):
    rent(load(image=image_name), loader=SLEEP)
    assert queued.jobs[0].body["containerImage"] == sent


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("credentials", (), "Store a credential"), ("is_self_hosted", True, "self-hosted server")],
)
def test_an_account_that_cannot_work_refuses_the_first_create(queued, name, value, words):
    setattr(queued, name, value)
    with pytest.raises(RentingRefused, match=words):
        rent(load(), loader=SLEEP)
    assert not queued.jobs


def test_a_results_key_that_cannot_write_is_named(queued):
    queued.scopes[queued.results_key] = set()
    with pytest.raises(KeyRefused, match="NGC_RESULTS_KEY may not write acme/remotegpu-v1-"):
        rent(load(), loader=SLEEP)
    assert not queued.jobs


@pytest.mark.parametrize("scope", ["list_tasks", "task_details", "list_results", "cancel_task"])
def test_a_missing_scope_is_found_before_renting(queued, scope):
    queued.scopes[queued.api_key].remove(scope)
    with pytest.raises(KeyRefused, match=scope):
        load().check_access()


def test_the_machines_get_no_key_that_manages_tasks(queued, monkeypatch):
    assert set(load().secrets) == {queued.api_key, queued.results_key}
    queued.scopes[queued.results_key].add("list_tasks")
    with pytest.raises(KeyRefused, match="NGC_RESULTS_KEY may manage tasks"):
        load().check_access()
    monkeypatch.setenv("NGC_RESULTS_KEY", queued.api_key)
    with pytest.raises(UsageError, match="a second key"):
        checked_offers()


def test_a_dry_run_needs_no_key(queued, monkeypatch):
    for name in ("NGC_API_KEY", "NGC_RESULTS_KEY", "NGC_CLI_ORG"):
        monkeypatch.delenv(name)
    assert checked_offers(dry_run=True)


def test_a_server_that_drops_results_costs_one_task(project, backend):
    backend.copies = lambda name: 0
    project.write(passing(1))
    project.push()
    result = project.pytest("--remote-gpu", "--remote-gpu-shards=1")
    assert (result.code, len(backend.jobs), backend.billing()) == (3, 1, []), result
    assert "lists no results" in result.output


def test_a_poll_does_not_read_the_accounts_history(queued):
    provider = load()
    labels = [rent(provider, attempt, loader=SLEEP).label for attempt in range(2)]
    queued.fail("create", 400)
    with pytest.raises(RentingRefused):
        rent(provider, 2, loader=SLEEP)
    refused = queued.calls("create")[-1].body["name"]
    queued.add_foreign(2 * queued.page_size)
    assert [each.label for each in provider.instances([*labels, refused])] == labels
    assert (len(queued.calls("list")), len(queued.calls("get"))) == (0, 2)
    assert len(load().instances()) == 2 * queued.page_size + 2
    assert len(queued.calls("list")) == 3


@pytest.mark.parametrize("ending", ["CANCELED", "EXCEEDED_MAX_RUNTIME_DURATION"])
def test_no_test_is_to_blame_for_a_task_that_was_taken_away(queued, ending):
    provider = load()
    instance = rent(provider, loader=SLEEP)
    queued.jobs[0].end(ending)
    assert listed(provider, instance).status is Status.REVOKED


def test_a_cancel_that_races_the_end(queued):
    provider = load()
    ended, live = (rent(provider, attempt, loader=SLEEP) for attempt in range(2))
    queued.jobs[0].end("COMPLETED")
    provider.destroy([ended.id])
    assert (queued.calls("cancel")[0].status, listed(provider, ended)) == (400, None)
    queued.fail("cancel", 400, {"detail": "Not now"})
    with pytest.raises(ProviderError, match="Not now"):
        provider.destroy([live.id])
    assert listed(provider, live)


def test_results_reordered_repeated_missing_and_paged(queued):
    queued.page_size, provider = 10, load()
    instance = rent(provider, loader=SLEEP)
    numbers = [number for number in range(1, 26) if number not in (7, 9)]
    queued.jobs[0].results = [
        {
            "resultId": f"{n * 7 % 26}-{copy}",
            "name": f"j{n:06}_{uuid.uuid4()}",
            "metadata": {"lines": f"line {n}"},
        }
        for n in numbers
        for copy in range(2)
    ] + [{"resultId": "x", "name": "checkpoint", "metadata": None}]
    gap = "NVIDIA has no record of chunk 7, 9 of its output"
    assert provider.read_log(instance.id).splitlines() == [*(f"line {n}" for n in numbers), gap]
    queued.jobs[0].end("ERRORED")
    assert gap in listed(provider, instance).detail


def test_without_a_key(queued, monkeypatch):
    monkeypatch.delenv("NGC_API_KEY")
    with pytest.raises(KeyRefused, match="Set NGC_API_KEY"):
        load().check_access()
    assert not queued.requests


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_key_is_not_tried_again(queued, status):
    queued.fail("create", status, {"detail": "Missing scope"})
    with pytest.raises(KeyRefused, match=r"Missing scope.*launch_task"):
        rent(load(), loader=SLEEP)
    assert len(queued.requests) == 1


def test_a_key_that_cannot_read_results_stops_the_renting(queued):
    provider, events, lost = load(), [], threading.Event()
    instance = rent(provider, loader=SLEEP)
    queued.fail("results", 403, {"detail": "Missing scope"})
    link = LogsLink(0, None, lambda event: (events.append(event), lost.set()), provider)
    link.connect(Instance(instance.id, instance.label, Status.QUEUED))
    assert lost.wait(60)
    assert (type(events[0]), "list_results" in events[0].reason) == (LinkLost, True)
    with pytest.raises(KeyRefused):
        rent(provider, 1, loader=SLEEP)


def test_busy_and_failing_servers(queued):
    provider = load()
    queued.fail("create", 429, headers={"Retry-After": "0"})
    queued.fail("list", 503)
    assert listed(provider, rent(provider, loader=SLEEP))
    queued.fail("create", 500)
    with pytest.raises(ProviderError) as raised:
        rent(provider, 1, loader=SLEEP)
    assert type(raised.value) is ProviderError
    assert [request.status for request in queued.calls("create")] == [429, 200, 500]
    queued.fail("list", 200, {"detail": "Try later"})
    with pytest.raises(ProviderError, match="listing tasks failed"):
        provider.instances()


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=LONGEST_TEXT))
def test_any_label_survives_as_tags(text):
    label = str(Label("0123456789ab", 3, 1_800_000_000, text))
    tags = tags_of(label)
    assert label_of(tags) == label
    assert all(len(value) <= 100 and value.isascii() for value in tags.values())


@given(
    st.lists(st.integers(0, 200), min_size=1, max_size=8), st.sets(st.integers(0, 40), max_size=2)
)
def test_every_line_arrives_although_two_chunks_are_lost(bursts, lost):
    chunks, lines, sent = Chunks(), [], []
    for burst in bursts:
        lines += [encode_frame(0, len(lines) + n, bytes(273)) for n in range(burst)]
        for line in lines:
            chunks.add(line + "\n")
        sent.append(chunks.take(complete=False))
    sent += iter(lambda: chunks.take(complete=True), [])
    assert {x for n, chunk in enumerate(sent) if n not in lost for x in chunk} == set(lines)
    assert max(map(len, sent)) * (LONGEST_LINE + 2) <= 64_000


def test_two_shards_under_a_cap_of_one_with_results_lost_and_repeated(project, backend):
    backend.most_live = 1
    backend.copies = lambda name: (2, 0, 0, 1)[int(name[1:]) % 4]
    project.write(passing(4))
    project.push()
    result = project.pytest("--remote-gpu", "--remote-gpu-shards=2")
    assert (result.code, len(result.outcomes), len(backend.jobs)) == (0, 8, 2), result
    assert 400 in {request.status for request in backend.calls("create")}
    assert "only the timeout of 1h00m bounds the bill" in result.output
    assert "$0.00" not in result.output
    assert not backend.billing()


def test_the_runtime_limit_keeps_the_results_so_far(project, backend):
    midway(project)
    project.push()
    options = ("--remote-gpu-retries=0", "--remote-gpu-rate=6", "--remote-gpu-budget=1")
    run = project.start("--remote-gpu", "-v", *options)
    run.wait_for(lambda: "test_c PASSED" in run.output)
    (task,) = backend.jobs
    assert task.seconds("maxRuntimeDuration") * 6 / 3600 <= 1
    task.started_at -= 3600
    result = run.finish()
    assert (result.code, result.totals) == (3, {"passed": 3, "error": 2}), result
    assert "EXCEEDED_MAX_RUNTIME_DURATION" in result.cases[-1][2][0][1]
    assert result.report["cost_usd"] > 0
