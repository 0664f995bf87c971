"""For each assumption, a simulator that breaks it makes that check fail, and no other."""

import json
import re

import pytest

from pytest_remotegpu.selftest.checks import ASSUMPTIONS
from tests.providers.batch import aim
from tests.simulators.image import Gpu
from tests.simulators.runpod import RunpodSimulator
from tests.simulators.vast import creating, instance, listing, logs, replies, server
from tests.test_docs import TOP

SSH, LOGS = "--link=ssh", "--link=logs"


@pytest.fixture
def vast(sim):
    yield sim
    assert not sim.billing()


def test_every_check_passes_where_every_assumption_holds(project, selftest, vast):
    foreign = vast.add_foreign(2, label="remotegpu selftest")
    # None of this describes the selftest.
    config = "budget = 9\ntype = 'A100'\ninstall = 'false'\nreport = 'r.json'\nkeep = '1h'"
    project.write({"pyproject.toml": f"[tool.remotegpu]\n{config}"})
    report = selftest()
    assert (report.code, report.named("pass")) == (0, report.evidence.keys()), report
    assert {name.partition(":")[0] for name in report.evidence} == ASSUMPTIONS.keys() - {"proxy"}
    assert report.evidence.keys() >= {"link:ssh", "link:logs", "route:direct", "route:proxy"}
    assert [each.destroyed_by for each in (*vast.instances, *foreign)] == [
        "self",
        "account",
        None,
        None,
    ]
    assert {each.offer["dph_base"] for each in vast.instances} == {0.05}
    assert report.data["cost_usd"] == pytest.approx(vast.bill(), rel=0.1)
    assert "budget $0.10" in report.output
    runs = json.loads(project.remotegpu("runs", "--json").output)["runs"]
    assert [run["result"] for run in runs] == ["selftest", "selftest"]
    assert sum(run["cost_usd"] for run in runs) == pytest.approx(vast.bill(), rel=0.1)
    # Within 100 characters of the most that a run may send.
    sizes = re.match(r"(\d+) characters of variables and (\d+)", report.evidence["size"])
    assert sum(map(int, sizes.groups())) > 31_500 + 12_400 - 100


def test_what_a_working_machine_can_still_get_wrong(selftest, vast, image, monkeypatch):
    monkeypatch.setattr(server.Handler, "send_response", server.Handler.send_response_only)
    vast.inject("ssh_trouble", variant="dead_proxy")
    monkeypatch.setattr(
        instance, "gpus_of", lambda offer: [Gpu("GTX 1660", 6144, compute_cap="7.5")]
    )
    image.torch, image.nvcc_fault = "2.9.1+cu128", "no kernel"
    monkeypatch.setattr(logs, "MAX_TAIL", 500)
    vast.account_variables["MY_TOKEN"] = f"Bearer {vast.api_key}"
    vast.inject("bad_key", variant="401", caller="container", times=None)
    monkeypatch.setattr(replies, "no_such_instance", lambda: replies.error(400, "gone", "Gone."))
    vast.image_gb = 15
    report = selftest(SSH)
    report.assert_failed(
        clock="no Date header",
        route__proxy="onnect",
        gpu="but the offer was RTX 3060",
        contents="expected torch 2.10.0, and found",
        kernel="gave 0, no kernel image",
        log="of 3000 lines",
        account_key="a variable on the machine holds it",
        watchdog__ssh="HTTP 401",
        self_destruct="asked to be destroyed: HTTP 401",
        destroy="a repeat failed",
        bill="billed $0.06",
    )
    assert report.code == 1
    assert "We assume: The machine ends itself" in report.output
    private = (vast.api_key, vast.instances[0].api_key, "127.0.0.1")
    assert [text for text in private if text in report.text + report.output] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "variant", "failed", "code"),
    [
        ("bad_key", "401", {"access": "Vast refused the key"}, 4),
        ("loose_search", "no_offers", {"offers": ""}, 1),
        (
            "create_refused",
            "host_account",
            {"create__ssh": "HTTP 403", "create__logs": "HTTP 403"},
            1,
        ),
        ("boot_error", "manifest_unknown", {"image": "manifest unknown"}, 1),
    ],
)
def test_no_machine_starts(selftest, vast, fault, variant, failed, code):
    vast.inject(fault, variant=variant, times=None)
    report = selftest("--budget=0.3")
    report.assert_failed(**failed)
    assert report.code == code
    assert report.named("not checked") >= {"link:ssh", "link:logs", "kernel", "self-destruct"}


@pytest.mark.slow
def test_machines_end_themselves_but_our_request_destroys_none(selftest, vast):
    vast.inject("destroy_fails", variant="404_alive", times=None)
    report = selftest(SSH)
    report.assert_failed(destroy="may be left")
    assert (report.code, "self-destruct" in report.named("pass")) == (3, True), report
    assert "SOME NOT DESTROYED" in report.output
    assert "Run: remotegpu reap" in report.output
    vast.instances[1].destroy(by="account")


@pytest.mark.slow
def test_a_new_machine_that_reads_as_stopped_shows_in_the_evidence(selftest, vast):
    vast.inject("never_starts", variant="stopped_at_first")
    report = selftest(SSH)
    assert (report.code, "as revoked, then" in report.evidence["listing"]) == (0, True), report


@pytest.mark.slow
def test_a_key_that_may_not_read_the_charges_leaves_only_the_bill_unchecked(selftest, vast):
    vast.inject("bad_key", variant="401", on="charges", times=None)
    report = selftest(SSH)
    assert (report.code, report.named("not checked")) == (3, {"bill"}), report
    assert report.data["cost_usd"] > 0


@pytest.mark.slow
def test_the_largest_request_is_refused(selftest, vast, monkeypatch):
    monkeypatch.setattr(creating, "MAX_ARGS", 15_000)
    report = selftest(LOGS)
    report.assert_failed(size="len(args) > 15000")
    assert report.named("pass") >= {"create:logs", "link:logs", "kernel", "self-destruct"}


@pytest.mark.slow
def test_the_evidence_tells_whether_a_long_variable_was_split(selftest, vast):
    vast.inject("create_refused", variant="short_env", times=None)
    report = selftest(LOGS)
    assert report.code == 0, report
    assert int(report.evidence["size"].rpartition(" ")[2]) < 1000


@pytest.mark.slow
def test_where_ssh_is_blocked_the_logs_link_makes_the_other_checks(selftest, vast):
    vast.inject("ssh_trouble", variant="key_refused")
    report = selftest("--lease=5s", "--retries=0")
    report.assert_failed(link__ssh="")
    assert report.named("not checked") == {"route", "watchdog:ssh"}


@pytest.mark.slow
def test_the_log_never_arrives(selftest, vast):
    vast.inject("log_late", variant="no_url", times=None)
    selftest(LOGS, "--boot-timeout=10s", "--retries=0").assert_failed(link__logs="no sign of life")


@pytest.mark.slow
def test_the_gpu_does_not_work(selftest, vast):
    vast.inject("bad_gpu", times=None)
    selftest(SSH).assert_failed(gpu="CUDA error 804")


@pytest.mark.slow
def test_no_package_can_be_installed(selftest, vast, image):
    image.start_up = "import os, sys\nif 'install' in sys.orig_argv: os._exit(7)"
    selftest(SSH).assert_failed(install="`install` failed")


@pytest.mark.slow
def test_a_crash_takes_the_machine_with_it(selftest, vast, image):
    image.nvcc_fault = "no libisl"
    image.start_up = (
        "import os, signal, time\n"
        "kill = os.kill\n"
        "def crash(pid, number):\n"
        "    if number == signal.SIGSEGV:\n"
        "        print('CRASH', file=open('/proc/1/fd/1', 'w'))\n"
        "        time.sleep(60)\n"
        "    kill(pid, number)\n"
        "os.kill = crash\n"
    )
    vast.inject("vanish", when_log="CRASH")
    report = selftest(SSH, "--retries=0")
    report.assert_failed(crash="the machine was lost", kernel="libisl.so.23")


@pytest.mark.slow
def test_the_list_of_all_machines_lacks_it(selftest, vast, monkeypatch):
    matches = listing.query.matches
    monkeypatch.setattr(listing.query, "matches", lambda row, tests: tests and matches(row, tests))
    report = selftest(SSH)
    report.assert_failed(listing="`reap` could not find it")
    assert "self-destruct" in report.named("not checked")


@pytest.mark.slow
def test_runpods_proxy_is_narrow_and_a_pods_key_is_useless(project, selftest, image, monkeypatch):
    with RunpodSimulator(project.base / "runpod", image) as runpod:
        aim(runpod, "runpod", project, monkeypatch)
        runpod.pod_key_may, forward = set(), runpod.forward
        runpod.forward = lambda *sent: (413, b"") if len(sent[2]) > 300_000 else forward(*sent)
        selftest("--image=me/ci").assert_failed(
            proxy="256 kB arrived whole",
            watchdog__http="HTTP 403",
            self_destruct="DELETE /v2/pods/<pod>: HTTP 403",
        )
        assert not runpod.billing()


def test_the_manual_has_each_assumption():
    manual = (TOP / "docs/selftest.md").read_text()
    rows = re.findall(r"(?m)^\| `([a-z-]+)[^|]*\| ([^|]*) \| [^|]* \|$", manual)
    assert dict(rows) == ASSUMPTIONS
