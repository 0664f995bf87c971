"""The Vast client's edge cases, against canned answers."""

import json
import threading
import time

import pytest
import requests
import responses

from pytest_remotegpu import errors
from pytest_remotegpu.core.model import Offer, Status
from pytest_remotegpu.providers import Launch
from pytest_remotegpu.providers.http import Limiter
from tests.harness import NOWHERE
from tests.simulators.vast import make_offer

CREATE, LIST = f"{NOWHERE}/api/v0/asks/7/", f"{NOWHERE}/api/v1/instances/"
DESTROY, SEARCH = f"{NOWHERE}/api/v0/instances/5/", f"{NOWHERE}/api/v0/bundles/"


class Clock(threading.Event):
    """Takes the place of every wait, and adds them up."""

    waited = 0.0

    def wait(self, seconds=None):
        self.waited += seconds


@pytest.fixture
def clock(monkeypatch):
    clock, began = Clock(), time.monotonic()
    monkeypatch.setattr(time, "sleep", clock.wait)
    monkeypatch.setattr(time, "monotonic", lambda: began + clock.waited)
    return clock


@pytest.fixture
def server(clock):
    with responses.RequestsMock() as mock:
        yield mock


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (404, {"error": "invalid_args", "msg": "error 404/3603: no_such_ask"}, errors.OfferTaken),
        (200, {"success": False, "error": "no_such_ask"}, errors.OfferTaken),
        (409, {}, errors.OfferTaken),
        (400, {"msg": "GPU conflict: requesting already rented gpus"}, errors.OfferTaken),
        (404, {"error": "auth_error", "msg": "Invalid user key"}, errors.KeyRefused),
        (404, {"msg": "Session expired. Please log in again."}, errors.KeyRefused),
        (403, {"error": "auth_error", "msg": "This action requires login."}, errors.KeyRefused),
        (400, {"error": "insufficient_credit"}, errors.RentingRefused),
        (200, {"success": False, "msg": "spend_rate_limit"}, errors.RentingRefused),
        (403, {"error": "invalid_args", "msg": "Offer 7 is not your own"}, errors.RentingRefused),
        (308, "", errors.RentingRefused),
        (200, {"success": False}, errors.ProviderError),
        (200, "<html>", errors.ProviderError),
        (502, "<html>", errors.ProviderError),
        (408, "<html>", errors.ProviderError),
        (200, requests.ReadTimeout(), errors.ProviderError),
    ],
)
def test_a_create_is_classified_and_never_repeated(server, vast, clock, status, body, error):
    server.put(CREATE, status=status, body=json.dumps(body) if isinstance(body, dict) else body)
    with pytest.raises(errors.ProviderError) as raised:
        vast().api.create("7", {}, clock)
    assert (raised.type, len(server.calls)) == (error, 1)
    assert "dummy-key" not in str(raised.value) + server.calls[0].request.url


@pytest.mark.parametrize(
    ("answer", "least_wait"),
    [
        ({"json": {"error": "HTTPTooManyRequests", "retry_after": 10}}, 10),
        ({"json": {"retry_after": 1}, "headers": {"Retry-After": "30"}}, 30),
        ({"json": {"detail": "API requests too frequent endpoint threshold=4.5"}}, 0.1),
        ({"body": "API requests too frequent"}, 0.1),
    ],
)
def test_a_throttled_create_waits_and_repeats(server, vast, clock, answer, least_wait):
    server.put(CREATE, status=429, **answer)
    server.put(CREATE, json={"success": False, "new_contract": 5})
    assert vast().api.create("7", {}, clock) == "5"
    assert least_wait <= clock.waited < least_wait + 5


def test_no_create_is_sent_once_the_run_has_ended(server, vast, clock):
    clock.set()
    with pytest.raises(errors.OfferTaken):
        vast().api.create("7", {}, clock)
    assert not server.calls


def test_the_limiter_lets_a_burst_through_and_then_paces():
    limiter = Limiter(gap=2, burst=3)
    assert [limiter.reserve(100) for _ in range(5)] == [0, 0, 0, 2, 4]
    limiter.hold_back(200, 10)
    assert [limiter.reserve(200) for _ in range(2)] == [10, 12]


@pytest.mark.parametrize(
    "body",
    [
        {"success": False, "instances": []},
        {"success": True},
        {"instances": None},
        {"instances": [{}]},
    ],
)
def test_a_bad_listing_is_never_empty(server, vast, body):
    server.get(LIST, json=body)
    with pytest.raises(errors.ProviderError):
        vast().instances()


def test_a_listing_is_paged_and_retried(server, vast):
    server.get(LIST, json={"instances": [{"id": 1, "label": " a "}], "next_token": "more"})
    server.get(LIST, status=503)
    server.get(LIST, body=requests.ConnectionError())
    server.get(LIST, json={"instances": [{"id": 2, "label": None}], "next_token": None})
    assert [(each.id, each.label) for each in vast().instances()] == [("1", "a"), ("2", "")]
    assert "after_token=more" in server.calls[-1].request.url


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({"actual_status": None}, Status.STARTING),
        ({"actual_status": "frozen"}, Status.STARTING),
        (
            {"actual_status": "running", "status_msg": "success, running unauthorized/x"},
            Status.RUNNING,
        ),
        ({"actual_status": "loading", "intended_status": "stopped"}, Status.REVOKED),
        ({"actual_status": "created", "status_msg": "OCI RUNTIME create failed"}, Status.FAILED),
        ({"status_msg": "Error response from daemon: manifest unknown"}, Status.PULL_REFUSED),
        ({"status_msg": "Error response from daemon: pull access denied"}, Status.PULL_REFUSED),
        ({"status_msg": "unauthorized: authentication required"}, Status.FAILED),
        ({"actual_status": None, "ports": {"22/tcp": []}}, Status.RUNNING),
        ({"actual_status": "exited", "intended_status": "running"}, Status.UNREACHABLE),
    ],
)
def test_statuses(server, vast, row, status):
    server.get(LIST, json={"instances": [{"id": 1, **row}]})
    assert vast().instances()[0].status is status


def test_a_private_image_may_be_why_a_pull_is_unauthorized(server, vast):
    server.get(LIST, json={"instances": [{"id": 1, "status_msg": "unauthorized"}]})
    assert vast(image="team/private").instances()[0].status is Status.PULL_REFUSED


def test_the_machine_waits_for_the_first_login_as_long_as_we_try(server, vast):
    server.put(CREATE, json={"new_contract": 5})
    provider = vast()
    provider.launch(Offer("7", "host", "GPU"), Launch("label", 0, 0, "key"))
    assert provider.traits.login_patience == 360
    assert "lease=360" in json.loads(server.calls[0].request.body)["onstart"]


def test_a_host_name_cannot_become_an_ssh_option(server, vast):
    ports = {"22/tcp": [{"HostPort": "41022"}]}
    row = {"id": 1, "public_ipaddr": "203.0.113.7\n", "ports": ports, "ssh_port": 1}
    server.get(LIST, json={"instances": [{**row, "ssh_host": "-oProxyCommand=id"}]})
    assert vast().instances()[0].addresses == (("203.0.113.7", 41022),)


def test_only_some_404s_mean_gone(server, vast):
    server.delete(DESTROY, status=404, json={"error": "no_such_instance"})
    server.delete(DESTROY, status=404, json={"error": "auth_error", "msg": "Invalid user key"})
    server.delete(DESTROY, status=404, body="<html>")
    provider = vast()
    provider.destroy(["5"])
    for error in (errors.KeyRefused, errors.ProviderError):
        with pytest.raises(error):
            provider.destroy(["5"])


def test_every_filter_is_checked_again(server, vast):
    unfit = [
        *({"dph_total": 0.5}, {"dph_total": None}, {"gpu_ram": 4096}, {"num_gpus": 2}),
        *({"cuda_max_good": 12.4}, {"compute_cap": 610}, {"disk_space": 10}, {"rented": True}),
        *({"verification": "unverified"}, {"reliability": None, "reliability2": 0.5}),
        *({"cpu_arch": "arm64"}, {"gpu_arch": "amd"}, {"duration": 60}, {"gpu_ram": "lots"}),
        *({"geolocation": "Ontario, CA"}, {"inet_down": 10}),
    ]
    fit = {**make_offer(1), "dph_total": 0.1, "geolocation": ", US", "inet_down": 900}
    dear_traffic = {**fit, "id": 2, "dph_total": 0.05, "inet_down_cost": 0.08}
    others = [{**fit, "id": 10 + index, **change} for index, change in enumerate(unfit)]
    server.post(SEARCH, json={"offers": [dear_traffic, *others, fit]})
    offers = vast(filter=["geolocation in [us, DE] inet_down >= 500"]).offers()
    assert [offer.id for offer in offers] == ["1", "2"]
    query = json.loads(server.calls[0].request.body)
    assert (query["limit"], query["geolocation"]) == (64, {"in": ["US", "DE"]})


def test_the_providers_clock_counts(server, vast):
    server.get(LIST, json={"instances": []}, headers={"Date": "Sun, 06 Nov 1994 08:49:37 GMT"})
    provider = vast()
    provider.instances()
    assert provider.now() == pytest.approx(784111777, abs=60)


def test_charges_are_summed_by_machine_and_traffic_apart(server, vast):
    items = [{"type": kind, "amount": n} for n, kind in enumerate(("gpu", "disk", "bwd", "bwu"), 1)]
    day = {"source": "instance-5", "amount": 10, "items": items}
    server.get(f"{NOWHERE}/api/v0/charges/", json={"results": [day, day]})
    assert (vast().charges(0), vast().transfer_costs(0)) == ({"5": 20}, {"5": 14})
