"""Renting on the simulated Vast, with the faults of searching, creating and booting."""

import json

import pytest

from tests.e2e.suites import passing
from tests.harness import BOTH_LINKS, LOGS, SSH, SSH_AND_SLOW_LOGS, slow_case
from tests.simulators.vast import make_offer


@pytest.fixture(autouse=True)
def _pushed(project):
    project.write(passing(4))
    project.push()


def assert_green(result, sim, instances):
    assert (result.code, result.totals) == (0, {"passed": 8}), result
    assert len(sim.instances) == instances, result
    assert not sim.billing()


def assert_incomplete(result, sim, words):
    assert (result.code, set(result.totals)) == (3, {"error"}), result
    assert words in result.output
    assert words in result.cases[0][2][0][1]
    assert not sim.billing()


@BOTH_LINKS
def test_a_whole_run(project, sim, link):
    foreign = sim.add_foreign(30)
    result = project.pytest(*link, "--remote-gpu-shards=3", "--remote-gpu-debug")
    assert_green(result, sim, 3)
    assert len(sim.calls("search")) == 1
    assert len({instance.offer["machine_id"] for instance in sim.instances}) == 3
    assert len({instance.offer["gpu_name"] for instance in sim.instances}) == 1
    assert not any(instance.destroyed_at for instance in foreign or sim.foreign)
    last = result.output.splitlines()[-1]
    assert last.startswith("remote-gpu: 3 machines on vast")
    assert "$" in last
    gpu = sim.instances[0].offer["gpu_name"]
    assert f'<property name="gpu" value="{gpu}"' in (result.folder / "junit.xml").read_text()
    assert "> PUT /api/v0/asks/" in result.output
    sent = json.dumps([(call.path, call.query, call.body) for call in sim.requests], default=str)
    for key in (sim.api_key, *(instance.api_key for instance in sim.instances)):
        assert key not in sent + result.output + json.dumps(result.report)


@SSH_AND_SLOW_LOGS
def test_fewer_offers_than_shards(project, sim, link):
    sim.offers[:] = [make_offer(1), make_offer(2)]
    assert_green(project.pytest(*link, "--remote-gpu-shards=4"), sim, 2)


@pytest.mark.parametrize(
    ("fault", "options", "instances"),
    [
        ("throttle", {"times": 2, "on": ["search", "create", "list"], "variant": "text"}, 1),
        slow_case("gateway", {"times": 3, "on": ["search", "list", "logs"]}, 1),
        slow_case("loose_search", {"variant": "null_fields"}, 1),
        ("offer_taken", {"times": 2}, 1),
        ("create_lost", {"variant": "reset"}, 1),
        slow_case("create_lost", {"variant": "garbage"}, 1),
        ("create_false", {"variant": "with_id"}, 2),
        slow_case("create_false", {"variant": "without_id"}, 2),
        slow_case("list_lag", {"calls": 4}, 1),
        ("list_error", {"skip": 1, "times": 3}, 1),
        slow_case("list_error", {"variant": "deprecated", "times": 2}, 1),
        slow_case("slow_pull", {}, 1),
        ("never_starts", {}, 2),
        slow_case("boot_error", {"variant": "oci_runtime"}, 2),
        slow_case("early_start", {"seconds": 600}, 1),
        ("bad_gpu", {}, 2),
        ("log_late", {"variant": "403"}, 1),
        slow_case("log_late", {"variant": "no_url", "times": 2}, 1),
        slow_case("log_late", {"variant": "no_container", "times": 2}, 1),
        slow_case("log_stale", {"variant": "flood", "times": 3}, 1),
        ("destroy_fails", {"variant": "500", "times": 5}, 1),
        slow_case("destroy_fails", {"variant": "404_alive"}, 1),
        slow_case("destroy_fails", {"variant": "still_listed"}, 1),
        ("watchdog_blocked", {}, 1),
        slow_case("never_starts", {"variant": "stopped_at_first"}, 1),
        slow_case("boot_error", {"variant": "manifest_unknown"}, 2),
        slow_case("boot_error", {"variant": "unauthorized", "times": 2}, 3),
    ],
    ids=lambda value: value.get("variant", "") if isinstance(value, dict) else None,
)
def test_a_fault_that_a_run_gets_over(project, sim, fault, options, instances):
    injected = sim.inject(fault, **options)
    assert_green(project.pytest(*LOGS), sim, instances)
    assert injected.fired
    assert len({call.path for call in sim.calls("create") if call.status != 429}) >= instances


def test_a_boot_timeout_moves_to_a_spare(project, sim):
    sim.inject("slow_pull", variant="never", times=None)
    result = project.pytest(*LOGS, "--remote-gpu-boot-timeout=1s", "--remote-gpu-retries=1")
    assert_incomplete(result, sim, "boot-timeout")
    assert len(sim.instances) == 2


def test_boot_errors_are_shown_and_bounded(project, sim):
    sim.inject("boot_error", variant="cdi", times=None)
    assert_incomplete(project.pytest(*LOGS), sim, "failed to inject CDI devices")
    assert len({instance.offer["machine_id"] for instance in sim.instances}) == 4


def test_the_search_is_repeated_only_when_the_spares_run_out(project, sim):
    sim.inject("offer_taken", times=4)
    assert_green(project.pytest(*LOGS, "--remote-gpu-retries=0"), sim, 1)
    assert len(sim.calls("search")) == 2
    assert len({call.path for call in sim.calls("create")}) == 5


def test_an_image_is_blamed_once_two_hosts_agree_and_the_hosts_are_not(project, sim):
    sim.inject("boot_error", variant="access_denied", times=None)
    assert_incomplete(project.pytest(*LOGS, "--remote-gpu-image=misspelt"), sim, "`image` setting")
    assert len(sim.instances) == 2
    assert not list(project.base.glob("home/**/hosts.jsonl"))


def test_a_debian_image_on_a_host_whose_driver_is_older_than_its_libcuda(project, sim):
    sim.inject("bad_gpu", variant="compat_driver")
    sim.inject("early_start", variant="ports_first", seconds=600)
    options = ("--remote-gpu-image=python:3.12", "--remote-gpu-lease=20s", "--remote-gpu-retries=0")
    assert_green(project.pytest(*SSH, *options), sim, 1)


def test_the_logs_link_if_long_variables_are_refused_and_dollars_are_lost(project, sim):
    sim.inject("create_refused", variant="short_env", times=None)
    sim.inject("mangled_onstart")
    assert_green(
        project.pytest(*LOGS, "--remote-gpu-boot-timeout=1m", "--remote-gpu-retries=0"), sim, 1
    )


def test_doctor_names_the_variables_that_every_machine_gets(project, sim):
    sim.account_variables["HF_TOKEN"] = "hush-hush"
    result = project.remotegpu("doctor", "--json")
    (finding,) = [row for row in json.loads(result.output) if row["check"] == "variables"]
    assert (finding["result"], "HF_TOKEN" in finding["detail"]) == ("warning", True)
    assert "hush" not in result.output


def test_a_bad_gpu_blames_no_test(project, sim):
    sim.inject("bad_gpu", times=None)
    assert_incomplete(project.pytest(*SSH, "--remote-gpu-retries=1"), sim, "CUDA error 804")


@SSH_AND_SLOW_LOGS
def test_a_failed_install_is_shown_once(project, sim, link):
    install = "--remote-gpu-install=printf 'no %s\\n' wheel; exit 1"
    result = project.pytest(*link, install, "--remote-gpu-shards=2")
    assert_incomplete(result, sim, "`install` failed")
    assert result.output.count("no wheel") == 1
    assert len(sim.instances) == 2


@pytest.mark.parametrize(
    ("fault", "options", "words"),
    [
        ("search_quota", {}, "resets in 5h58m"),
        ("no_credit", {"times": None}, "insufficient_credit"),
        ("loose_search", {"variant": "no_offers", "times": None}, "no offer meets"),
        ("list_error", {"times": None}, "listing instances failed"),
    ],
)
def test_a_fault_that_prevents_renting(project, sim, fault, options, words):
    sim.inject(fault, **options)
    assert_incomplete(project.pytest(*LOGS), sim, words)
    assert not sim.instances
    assert len(sim.calls("create")) <= 1


def test_no_credit_for_the_second_machine(project, sim):
    sim.inject("no_credit", skip=1, times=None)
    assert_green(project.pytest(*SSH, "--remote-gpu-shards=2"), sim, 1)


def test_an_empty_account_rents_nothing(project, sim):
    sim.run_out_of_credit()
    result = project.pytest(*LOGS)
    assert_incomplete(result, sim, "insufficient_credit")
    assert ("shows no credit" in result.output, sim.instances) == (True, [])


@pytest.mark.parametrize("on", ["any", "create"])
def test_a_refused_key(project, sim, on):
    sim.inject("bad_key", on=on, times=None)
    result = project.pytest(*LOGS, "--remote-gpu-debug")
    assert (result.code, result.report["exit_code"]) == (4, 4), result
    assert "refused the key from VAST_API_KEY" in result.output
    assert sim.api_key not in result.output + json.dumps(result.report)
    assert len(sim.calls("create")) <= 1


def test_a_dry_run_needs_no_key_and_rents_nothing(project, sim):
    args = ("--remote-gpu-dry-run", "--remote-gpu-shards=2", "--remote-gpu-filter=inet_down>=1")
    result = project.pytest(*LOGS, *args, env={"VAST_API_KEY": ""})
    assert result.code == 0, result
    for words in ("shard 1: 2 files", "test_03.py", "spare", "/h", "worst case: $"):
        assert words in result.output
    assert [call.path for call in sim.requests] == ["/api/v0/bundles/"]
    assert sim.requests[0].body["inet_down"] == {"gte": 1}


@pytest.mark.parametrize(
    ("args", "environment", "words"),
    [
        (["--fixtures"], {}, "--fixtures cannot work"),
        (["--remote-gpu-shard=2"], {}, "Did you mean --remote-gpu-shards?"),
        (["--remote-gpu-budget=lots"], {}, "Bad value 'lots' for --remote-gpu-budget"),
        (["--remote-gpu-provider=vats"], {}, "Did you mean vast?"),
        (["--remote-gpu-filter=inet_dwon>5"], {}, "Did you mean inet_down?"),
        (["--remote-gpu-secret=TOKEN=hush"], {}, "cannot travel on the logs link"),
        (["--remote-gpu-env=VAST_API_KEY"], {}, "is an account key"),
        (["--remote-gpu-env=UNSET_HERE"], {}, "not set here"),
        (["--remote-gpu-artifacts=../x"], {}, "must lie inside"),
        (["--remote-gpu-label=a\nb"], {}, "`label` must be one line"),
        (["test_typo.py"], {}, "file or directory not found: test_typo.py"),
        (["--data", "../home"], {}, "--data=../home"),
        (["--cov"], {}, "needs pytest-cov here"),
        ([], {"VAST_API_KEY": ""}, "No Vast key was found"),
    ],
)
def test_refused_before_renting(project, sim, args, environment, words):
    result = project.pytest(*LOGS, *args, env=environment)
    assert (result.code, result.report["exit_code"]) == (4, 4), result
    assert words in result.output
    assert not sim.calls("create")


def test_no_setting_can_carry_the_key(project, sim):
    result = project.pytest(*LOGS, f"--remote-gpu-install=echo {sim.api_key}")
    assert (result.code, sim.calls("create")) == (4, []), result
