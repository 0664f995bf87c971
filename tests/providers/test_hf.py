"""Provider `hf` against its simulator, and the simulator against Hugging Face's own client."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from pytest_remotegpu import cli
from pytest_remotegpu.core.fleet import budget
from pytest_remotegpu.core.fleet.machine import Machine
from pytest_remotegpu.core.model import Status
from pytest_remotegpu.errors import (
    KeyRefused,
    MachineGone,
    NoOffers,
    ProviderError,
    RentingRefused,
    SoldOut,
    UsageError,
)
from pytest_remotegpu.providers import Launch
from pytest_remotegpu.providers.hf import api
from pytest_remotegpu.testing import ProviderContract
from tests.e2e.keeping import interrupt_then_reuse
from tests.e2e.suites import passing
from tests.e2e.test_sharding import tally
from tests.harness import gate, reached, wait_until
from tests.providers.batch import aim, checked_offers, listed, load, rent
from tests.simulators.hf import HfSimulator, flavor


@pytest.fixture
def backend(project, image, monkeypatch):
    with HfSimulator(project.base / "hf", image) as simulator:
        aim(simulator, "hf", project, monkeypatch)
        yield simulator
        project.close()


@pytest.fixture
def waiting(backend):
    """Its jobs never start."""
    backend.hold_boot()
    return backend


def running(simulator, provider):
    """A job that is listed as running, without a process."""
    instance = rent(provider, len(simulator.jobs))
    job = simulator.jobs[-1]
    job.started_at = time.time()
    job.enter("RUNNING")
    return job, listed(provider, instance)


class TestHf(ProviderContract):
    provider_name = "hf"


@pytest.mark.parametrize(
    ("settings", "name", "price"),
    [
        ({}, "t4-small", 0.41),
        ({"ram": "20"}, "t4-medium", 0.61),
        ({"cores": "12"}, "a100-large", 2.51),
        ({"disk": "200"}, "l4x1", 0.81),
        ({"vram": "24"}, "l4x1", 0.81),
        ({"capability": "9.0"}, "h200", 5.01),
        ({"type": "a10g"}, "a10g-small", 1.01),
        ({"type": "t4-medium"}, "t4-medium", 0.61),
        ({"count": "2"}, "a10g-largex2", 3.01),
    ],
)
def test_the_cheapest_flavor_that_fits(waiting, settings, name, price):
    offer = checked_offers(**settings)[0]
    assert (offer.flavor, offer.price_per_hour) == (name, price)


def test_prices_and_availability_are_live(waiting):
    unpriced = {**flavor("free", 0.1, "T4", 16), "unitLabel": "fortnight"}
    waiting.flavors += [flavor("l4-sale", 0.2, "L4", 24), unpriced, {"name": "odd"}]
    assert checked_offers()[0].flavor == "l4-sale"
    waiting.find_flavor("l4-sale")["availability"] = "not_available"
    assert checked_offers()[0].flavor == "t4-small"
    assert checked_offers(max_price="0.3")[0].flavor == "l4-sale"


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        # Two cards of 24 GB are listed as 48 GB.
        ({"vram": "40", "count": "2"}, NoOffers, "vram=40"),
        ({"max_price": "0.2"}, NoOffers, r"max-price=0.2.*T4 \(16 GB\) at \$0.410/h"),
        ({"image_login": "me:secret"}, UsageError, "image-login"),
        ({"account": "alice/../bob"}, UsageError, "`account`"),
    ],
)
def test_settings_that_cannot_work(waiting, settings, error, words):
    with pytest.raises(error, match=words):
        checked_offers(**settings)


def test_the_budget_allows_for_whole_minutes(waiting):
    (offer, *_) = checked_offers(type="h200")
    for dollars in (0.2, 0.5, 2):
        seconds = budget.seconds_for([offer], dollars)
        machine = Machine(0, 0, offer, "", 0, seconds, id="1", running_at=9, gone_at=seconds + 5)
        bill = -(-machine.gone_at // 60) * 5.01 / 60
        assert budget.likely_cost(machine, seconds) == pytest.approx(bill)
        assert bill <= budget.reserved([machine], 0) == pytest.approx(dollars)


@pytest.mark.parametrize(("dollars", "least", "most"), [("2", 3500, 3600), ("0.041", 299, 300)])
def test_the_request_has_limits_and_no_token(waiting, dollars, least, most):
    provider = load(account="acme", budget=dollars)
    now = provider.now()
    provider.launch(provider.offers()[0], Launch("label", now + 780, now + 3600))
    (request,) = waiting.calls("create")
    body = request.body
    assert least <= body["timeoutSeconds"] <= most
    assert (body["schedulingTimeoutSeconds"], body["attempts"]) == (599, 1)
    assert request.path == "/api/jobs/acme"
    assert waiting.token not in json.dumps(body)
    assert provider.token("label") not in json.dumps(body)


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (401, KeyRefused, "from HF_TOKEN"),
        (403, KeyRefused, "manage Jobs"),
        (402, RentingRefused, "Add credit"),
        (400, RentingRefused, "refused the job"),
    ],
)
def test_a_refusal_stops_and_shows_its_message(waiting, status, error, words):
    waiting.fail("create", status, headers={"X-Error-Message": "In its own words"})
    with pytest.raises(error, match=words) as raised:
        rent(load())
    assert ("In its own words" in str(raised.value), len(waiting.calls("create"))) == (True, 1)


def test_a_flavor_or_label_that_is_refused(waiting):
    provider = load()
    offer, until = provider.offers()[0], provider.now() + 60
    with pytest.raises(RentingRefused, match="Invalid label"):
        provider.launch(offer, Launch("v1.0", until, until))
    waiting.flavors = []
    with pytest.raises(RentingRefused, match="Invalid flavor t4-small"):
        provider.launch(offer, Launch("label", until, until))


def test_access(waiting, monkeypatch, tmp_path):
    with pytest.raises(KeyRefused, match="no such `account`"):
        load(account="nobody").check_access()
    monkeypatch.delenv("HF_TOKEN")
    assert checked_offers()
    with pytest.raises(KeyRefused, match="Set HF_TOKEN"):
        load().check_access()
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "token").write_bytes(f"\r\n{waiting.token} \r\n".encode(encoding))
        load().check_access()
    (tmp_path / "token").write_text(f"token = {waiting.token}")
    with pytest.raises(UsageError, match="more than a key"):
        load()


def test_long_scheduling_is_no_capacity_and_the_next_flavor_is_tried(waiting):
    provider = load()
    spare, instance = provider.offers()[1], rent(provider)
    assert listed(provider, instance).status is Status.STARTING
    waiting.jobs[0].created_at -= 600
    wait_until(lambda: not waiting.billing())
    found = listed(provider, instance)
    assert (found.status, "no capacity for t4-small" in found.detail) == (Status.FAILED, True)
    with pytest.raises(SoldOut):
        provider.launch(spare, Launch("label", 0, 0))
    assert provider.offers()[0].flavor == "t4-medium"


def test_a_bad_image_is_noticed_through_the_stage(backend, monkeypatch):
    backend.fates, provider = ["bad_image"], load()
    instance = rent(provider)
    wait_until(lambda: not backend.billing())
    assert listed(provider, instance).status is Status.BAD_IMAGE
    assert not backend.calls("logs")
    monkeypatch.setattr(api, "_LOG_SILENCE_S", 0.2)
    monkeypatch.setattr(api, "_PAUSE_S", 0)
    assert provider.read_log(instance.id) == ""


def test_an_ended_job_bills_nothing_and_an_unknown_stage_may(waiting):
    provider = load()
    (ended, first), (odd, second) = running(waiting, provider), running(waiting, provider)
    ended.lines.append((time.time(), "the image needs Python"))
    ended.end("ERROR")
    odd.enter("PAUSING")
    assert listed(provider, first).detail == "its job is ERROR; the image needs Python"
    assert first.id not in [each.id for each in provider.instances()]
    waiting.fail("cancel", 409, times=2)
    with pytest.raises(ProviderError, match="cancelling failed"):
        provider.destroy([second.id, first.id])
    assert (listed(provider, first), listed(provider, second).status) == (None, Status.STARTING)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://699d87--17878.hf.jobs", True),
        ("http://699d87--17878.hf.jobs", False),
        ("https://699d87.hf.jobs.example.invalid", False),
        ("https://example.invalid/699d87.hf.jobs", False),
        ("https://a.hf.jobs@example.invalid", False),
    ],
)
def test_the_token_goes_only_to_hugging_faces_proxy(waiting, url, allowed):
    """Making a tunnel sends nothing."""
    waiting.proxy_url, provider = url, load()
    _, instance = running(waiting, provider)
    if allowed:
        assert provider.connect(instance, "", None)[0].token == provider.token(instance.label)
    else:
        with pytest.raises(MachineGone, match="the token is not sent"):
            provider.connect(instance, "", None)


@pytest.mark.parametrize("faults", [[], ["closed", "closed"], ["cut", "cut"]])
@pytest.mark.parametrize("ending", [("ERROR", "Job timeout"), ("CANCELED",)], ids=" ".join)
def test_a_log_that_is_replayed_cut_or_closed_early(waiting, monkeypatch, faults, ending):
    monkeypatch.setattr(api, "_PAUSE_S", 0)
    provider = load()
    job, instance = running(waiting, provider)
    provider.connect(instance, "", None)
    lines = [f"line {number}" for number in range(50)]
    job.lines += [(time.time(), line) for line in lines]
    job.end(*ending)
    waiting.log_faults = list(faults)
    # Until the link has read the log, the run must not give up on the machine.
    assert listed(provider, instance).status is Status.RUNNING
    assert provider.read_log(job.id).splitlines() == lines
    with pytest.raises(MachineGone, match="; ".join(ending)):
        provider.connect(instance, "", None)


def test_a_live_log_is_read_up_to_the_present(waiting):
    provider = load()
    job, _ = running(waiting, provider)
    job.lines += [(time.time() - 5, "before"), (time.time() + 600, "after")]
    assert provider.read_log(job.id) == "before"


@pytest.mark.parametrize("seconds", [55, 280])
def test_a_rate_limit_is_waited_out(waiting, monkeypatch, seconds):
    provider, pauses, sleep = load(), [], time.sleep
    waiting.fail("list", 429, headers={"RateLimit": f'"api";r=0;t={seconds}'})
    monkeypatch.setattr(time, "sleep", lambda s: pauses.append(s) if s > 1 else sleep(s))
    assert provider.instances() == []
    assert [request.status for request in waiting.calls("list")] == [429, 200]
    assert seconds - 30 < max(pauses) <= seconds


def test_one_call_polls_a_run_and_pages_are_followed(waiting):
    provider = load()
    labels = [rent(provider, attempt).label for attempt in range(5)]
    waiting.add_foreign(30)
    assert [each.label for each in provider.instances(labels)] == labels
    assert len(waiting.calls("list")) == 1
    waiting.page_size = 2
    assert [each.label for each in provider.instances(labels)] == labels
    waiting.fail("list", 200, {"error": "Try later"})
    with pytest.raises(ProviderError, match="Try later"):
        provider.instances(labels)


def test_a_late_address_a_failing_proxy_and_jobs_that_die(project, backend):
    """The first job times out in the middle of a test, and the second exits before the last poll.

    What each has finished comes from its log alone, and does not run again.
    """
    source, notes = tally(project)
    first, second = project.base / "first", project.base / "second"
    project.write(
        test_a=f"{source}def test_a(): {gate(first)}; note('a')\n"
        f"def test_b(): {gate(second)}; note('b'); assert 1 == 2"
    )
    backend.gives_urls, backend.proxy_status, backend.shows_live_logs = False, 503, False
    run = project.start("--remote-gpu", env={"HF_PROXY_TOKEN": backend.read_token})
    run.wait_for(lambda: backend.jobs and backend.jobs[0].started_at)
    listings = len(backend.calls("list"))
    run.wait_for(lambda: len(backend.calls("list")) > listings + 1)
    backend.gives_urls = True
    run.wait_for(lambda: len(backend.proxied) > 2)
    backend.proxy_status = None

    def end_unseen(job, held, condition, *ending):
        backend.proxy_status = 502
        backend.log_faults = ["cut", "closed"]
        held.touch()
        wait_until(lambda: condition() and job.has_logged_its_journal())
        job.end(*ending)
        wait_until(lambda: not job.container.alive)
        backend.proxy_status = None

    run.wait_for(lambda: reached(first))
    end_unseen(backend.jobs[0], first, lambda: reached(second), "ERROR", "Job timeout")
    run.wait_for(lambda: reached(second) == 2)
    job = backend.jobs[1]
    end_unseen(job, second, lambda: b"1 == 2" in job.journal(), "COMPLETED")
    result = run.finish()
    assert (result.code, notes()) == (1, ["a", "b"]), result
    tests = [(test["machine"], test["outcome"]) for test in result.report["tests"]]
    assert tests == [("m0", "passed"), ("m1", "failed")]
    assert re.search("m0 is lost.*Job timeout", result.output), result
    assert (set(backend.proxied), backend.billing()) == ({backend.read_token}, [])
    assert backend.read_token not in job.container.log + job.journal().decode()


@pytest.mark.parametrize("given", [None, "token", "read_token"])
def test_the_proxy_never_gets_the_token_that_starts_jobs(waiting, monkeypatch, given):
    """It may pass a token on to the container."""
    if given:
        monkeypatch.setenv("HF_PROXY_TOKEN", getattr(waiting, given))
    waiting.proxy_status, provider = 503, load()
    job, instance = running(waiting, provider)
    with pytest.raises(ProviderError, match="HTTP 503"):
        provider.connect(instance, "", None)[0].transport(b"")
    is_private = given == "read_token"
    assert waiting.proxied == [waiting.read_token if is_private else ""]
    assert job.body["expose"]["portsPublic"] == ([] if is_private else [17878])


@pytest.fixture
def log_in(waiting, monkeypatch, tmp_path):
    """As `hf auth login` in the browser does. Each new token makes the one before it invalid."""
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_HOME", str(tmp_path))

    def log_in(seconds):
        waiting.token = f"hf_oauth_{os.urandom(12).hex()}"
        (tmp_path / "token").write_text(waiting.token)
        (tmp_path / "stored_tokens").write_text(
            f"[old]\nhf_token = hf_other\nexpires_at = 5\n\n[alice]\nhf_token = {waiting.token}\n"
            f"refresh_token = 100%\nexpires_at = {int(time.time() + seconds)}\n"
        )
        return waiting.token

    return log_in


def test_a_token_that_is_renewed_during_a_run_is_taken_up(waiting, log_in):
    first, provider = log_in(600), load()
    instance = rent(provider)
    second = log_in(86_400)
    provider.destroy([instance.id])
    assert (waiting.billing(), provider.secrets) == ([], (first, second))


def test_an_expired_token_is_named_as_such(waiting, log_in):
    log_in(-5)
    waiting.token = "hf_another"
    with pytest.raises(KeyRefused, match=r"may have expired.*`hf auth whoami`.*HF_TOKEN"):
        load().check_access()
    assert len(waiting.requests) == 1


def test_a_token_that_will_not_outlast_the_run_is_warned_of(log_in, tmp_path):
    log_in(1800)
    (warning,) = load().cautions
    assert re.search(r"expires in (29|30)m.*`hf auth whoami`", warning)
    assert load(timeout="10m").cautions == ()
    (tmp_path / "stored_tokens").write_bytes(b"\xff no INI file")
    assert load().cautions == ()


@pytest.mark.parametrize("where", ["variable", "config"])
def test_a_typo_does_not_send_reap_to_another_account(
    waiting, monkeypatch, tmp_path, capsys, where
):
    instance = rent(load(account="acme"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REMOTE_GPU_ACCOUNT", "acme")
    if where == "variable":
        monkeypatch.setenv("REMOTE_GPU_IMAGE", "two words")
    else:
        (tmp_path / "pyproject.toml").write_text("[tool.remotegpu]\nbudgte = 1")
    assert cli.main(["reap", "--dry-run", "--all", "--json"]) == 0
    assert [row["id"] for row in json.loads(capsys.readouterr().out)] == [instance.id]
    assert waiting.calls("list")[-1].path == "/api/jobs/acme"
    assert cli.main(["logs", "nothing"]) == 4
    assert "`remotegpu ps --provider=hf --account=acme`" in capsys.readouterr().err


def test_a_proxy_that_never_works_is_given_up(project, waiting):
    project.write(passing(1))
    waiting.proxy_status = 503
    run = project.start("--remote-gpu", "--remote-gpu-retries=0", "--remote-gpu-lease=1s")
    run.wait_for(lambda: waiting.jobs)[0].enter("RUNNING")
    result = run.finish()
    assert (result.code, "its proxy answers HTTP 503" in result.output) == (3, True), result
    assert not waiting.billing()


SDK = """
import json, os, huggingface_hub as hub
assert hub.HfApi().endpoint == os.environ["HF_ENDPOINT"]
def start(script):
    return hub.run_job(image="python:3.12", command=["sh", "-c", script], flavor="t4-small",
                       labels={"run": "sdk"}, timeout=600, expose=[8000])
short, long = start("echo one; echo two"), start("echo up; exec sleep 600")
found = {"followed": list(hub.fetch_job_logs(job_id=short.id, follow=True))}
found["tail"] = list(hub.fetch_job_logs(job_id=short.id, tail=1))
next(iter(hub.fetch_job_logs(job_id=long.id, follow=True)))
found["urls"] = hub.inspect_job(job_id=long.id).status.expose_urls
found["live"] = len(list(hub.list_jobs(status=["RUNNING", "SCHEDULING"])))
hub.cancel_job(job_id=long.id)
found["stages"] = [job.status.stage for job in hub.list_jobs(labels={"run": "sdk"})]
found["hardware"] = [each.name for each in hub.list_jobs_hardware()]
hub.run_job(image="hf.co/spaces/alice/tests", command=["true"], expose_public=[17878])
print(json.dumps(found))
"""


def test_the_simulator_suits_hugging_faces_own_client(project, backend):
    backend.add_foreign(backend.page_size + 1)
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(project.base / "hub")}
    command, environment = [sys.executable, "-c", SDK], {**project.environment, **quiet}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "followed": ["one", "two"],
        "tail": ["two"],
        "urls": [f"{backend.url}/proxy/{backend.jobs[1].id}"],
        "live": backend.page_size + 2,
        "stages": ["COMPLETED", "CANCELED"],
        "hardware": [each["name"] for each in backend.flavors],
    }
    theirs = backend.calls("create")[0].body
    backend.hold_boot()
    rent(load())
    ours = backend.calls("create")[-1].body
    assert ours.keys() - theirs.keys() <= {"schedulingTimeoutSeconds", "attempts"}
    rent(load(image="hf.co/spaces/alice/tests"))
    for name in ("spaceId", "dockerImage", "expose"):
        assert backend.calls("create")[-1].body.get(name) == backend.calls("create")[2].body.get(
            name
        )


@pytest.mark.slow
def test_a_kept_machine_is_reused_and_ends_itself(project, backend):
    interrupt_then_reuse(project)
    wait_until(lambda: not backend.billing())
    assert len(backend.jobs) == 1
