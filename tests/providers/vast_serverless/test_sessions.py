"""The provider against real Workers, one fault at a time."""

import json
import ssl
import time

import pytest

from pytest_remotegpu.agent.daemon.lease import set_deadline
from pytest_remotegpu.cli import main
from pytest_remotegpu.core.model import Status
from pytest_remotegpu.errors import MachineGone, ProviderError
from pytest_remotegpu.providers.vast_serverless.worker import Worker, trusting
from tests.harness import wait_until
from tests.providers.vast_serverless.conftest import launch, listed, provider_with, running
from tests.simulators.vast.replies import Reply
from tests.simulators.vast_serverless.authority import Authority, sign_url

pytestmark = pytest.mark.machines


def holder(sim):
    (worker,) = [each for each in sim.workers() if each.sessions()]
    return worker


def programs_on(worker):
    return list((worker.home / "remotegpu-worker" / "sessions").iterdir())


def test_a_session_declares_its_cost_and_carries_no_key(warm):
    provider = provider_with(session_cost="250")
    instance = launch(provider)
    worker = holder(warm)
    assert (instance.status, worker.sessions()[0]["auth_data"]["cost"]) == (Status.RUNNING, 250)
    assert worker.report["max_perf"] == 100
    provider.destroy([instance.id])
    assert not warm.billing() + programs_on(worker)
    seen = json.dumps([[call.body, str(call.headers)] for call in worker.calls])
    urls = "".join(request.query_string for request in warm.requests)
    for key in (warm.api_key, warm.endpoints[0]["api_key"]):
        assert key not in seen + urls
    assert all(call.body["session_id"] for call in worker.calls if call.path == "/start")


def test_the_place_in_the_queue_is_kept(warm):
    for reply in ({}, {"request_idx": 41}, {}):
        warm.disturb("service", "route", Reply({"endpoint": "tests", "status": "busy", **reply}))
    provider = provider_with()
    instance = launch(provider)
    assert (instance.status, instance.detail) == (Status.STARTING, "waiting for a worker (busy)")
    running(provider, instance)
    assert [call.body["request_idx"] for call in warm.calls("route")] == [0, 0, 41, 41]


def test_a_session_that_is_given_up_while_waiting_is_never_made(warm):
    warm.disturb("service", "route", Reply({"endpoint": "tests", "status": "busy"}))
    provider = provider_with()
    instance = launch(provider)
    provider.destroy([instance.id])
    assert (listed(provider, instance), len(warm.calls("route")), warm.billing()) == (None, 1, [])


@pytest.mark.parametrize(
    ("path", "effect"), [("/session/create", Reply("", 429)), ("any", "reset")]
)
def test_a_busy_or_dead_worker_means_routing_again(warm, path, effect):
    warm.disturb("worker", path, effect)
    provider = provider_with()
    instance = launch(provider)
    assert instance.status is Status.STARTING
    running(provider, instance)
    assert (len(warm.calls("route")), len(warm.billing())) == (2, 1)


@pytest.mark.parametrize("effect", ["lost", "reset"])
def test_an_unclear_create_ends_in_one_session(warm, effect):
    warm.disturb("worker", "/session/create", effect)
    provider = provider_with()
    with pytest.raises(ProviderError, match="no answer from the worker"):
        launch(provider)
    running(provider, *provider.instances())
    assert (len(warm.billing()), len(programs_on(holder(warm)))) == (1, 1)


def test_a_start_whose_answer_is_lost_starts_one_program(warm):
    warm.disturb("worker", "/start", "lost")
    provider = provider_with()
    provider.connect(launch(provider), "", None)
    worker = holder(warm)
    assert [call.path for call in worker.calls].count("/start") == 2
    assert len(programs_on(worker)) == 1


def test_a_session_that_the_worker_has_ended(warm):
    provider = provider_with()
    instance = launch(provider)
    tunnel, worker = provider.connect(instance, "", None)[0], holder(warm)
    worker.end_sessions()
    assert not programs_on(worker)
    with pytest.raises(MachineGone):
        tunnel.transport(b"")
    assert not listed(provider, instance)


def test_hours_in_the_bank_do_not_keep_a_session(warm):
    provider = provider_with()
    instance = launch(provider)
    worker = holder(warm)
    (start,) = [call.body for call in worker.calls if call.path == "/start"]
    for _ in range(60):
        # The Worker adds a lifetime even for a request that it then refuses.
        worker.post("/start", {**start, "auth_data": {**start["auth_data"], "signature": ""}})
    (session,), (home,) = worker.sessions(), programs_on(worker)
    assert session["expiration"] > time.time() + 3600
    wait_until((home / "remotegpu").exists)
    set_deadline(str(home / "remotegpu"), str(time.time()))  # The last lease that it was given.
    wait_until(lambda: not listed(provider, instance))
    assert not warm.billing() + programs_on(worker)


def test_a_worker_wants_the_token(warm):
    provider = provider_with()
    launch(provider)
    worker = holder(warm)
    (session,) = worker.sessions()
    wrong = Worker(worker.url, "wrong", trusting(warm.authority.root))
    for path in ("/start", "/tunnel"):
        assert wrong.in_session(path, session["auth_data"], session["session_id"])[0] == 403
    with pytest.raises(ProviderError, match="403 wrong token"):
        wrong.end(session["session_id"])
    assert warm.billing() == [session["session_id"]]


def test_a_worker_must_have_vasts_certificate(warm):
    worker, token = warm.workers()[0], warm.templates[0]["desc"]
    assert not trusting(warm.authority.root).verify_flags & ssl.VERIFY_X509_STRICT
    by_name = worker.url.replace("127.0.0.1", "localhost")
    for url, root in ((worker.url, Authority().root), (by_name, warm.authority.root)):
        with pytest.raises(ProviderError, match="SSLError"):
            Worker(url, token, trusting(root)).sessions()
    plain = worker.url.replace("https", "http")
    warm.disturb("service", "route", Reply({"url": plain, "signature": sign_url(plain)}))
    assert "not the address of a worker with TLS" in launch(provider_with()).detail
    assert not worker.calls


def test_a_worker_that_answers_nonsense_is_unreachable(warm):
    provider = provider_with()
    instance = launch(provider)
    for reply in ("[" * 100_000, "x" * (5 << 20), {"sessions": [1]}, {"sessions": None}):
        warm.disturb("worker", "/remotegpu/sessions", Reply(reply))
        assert listed(provider, instance).status is Status.UNREACHABLE
    assert listed(provider, instance).status is Status.RUNNING


def test_another_process_sees_and_ends_a_session(warm, monkeypatch, capsys):
    instance = launch(provider_with())
    warm.requests.clear()
    capsys.readouterr()
    assert main(["endpoint", "delete"]) == 4
    assert "1 session whose run may be alive" in capsys.readouterr().err
    monkeypatch.delenv("REMOTE_GPU_ENDPOINT")
    assert main(["ps", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["id"], row["gpu"], row["status"]) == (instance.id, "RTX 3060", "running")
    assert main(["logs", instance.id]) == 0
    assert "watchdog started" in capsys.readouterr().out
    assert main(["reap", "--all"]) == 0
    assert (warm.billing(), len(warm.workers())) == ([], 2)
    assert not warm.calls("route"), "routing would start workers"


def test_an_error_from_the_router_is_not_an_empty_list(warm):
    warm.disturb("service", "workers", Reply({"error_msg": "try later"}))
    with pytest.raises(ProviderError, match="try later"):
        provider_with().instances()


def test_a_worker_that_keeps_a_session_is_destroyed(warm):
    provider = provider_with()
    instance = launch(provider)
    worker = holder(warm)
    warm.disturb("worker", "any", "reset", times=None)
    with pytest.raises(ProviderError):
        provider.destroy([instance.id])
    assert not worker.destroyed_at
    provider.destroy([instance.id])
    assert (worker.destroyed_by, len(warm.workers())) == ("account", 1)
    assert not listed(provider, instance)
