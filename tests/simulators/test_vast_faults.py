import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.simulators.sshd import make_key
from tests.simulators.support import (
    STAY_UP,
    call,
    create,
    fetch_log,
    listed,
    log_path,
    rent,
    simulator,
    ssh,
)
from tests.simulators.vast import faults

USER = ("GET", "/api/v0/users/current/")


@pytest.fixture
def sim(tmp_path_factory):
    with simulator(tmp_path_factory) as sim:
        yield sim


def status_of(action, *args, **options):
    try:
        return action(*args, **options).status
    except ConnectionResetError:
        return None


def test_every_fault_is_documented():
    for name, variants in faults.CATALOGUE.items():
        assert f"\n{name} " in faults.__doc__
        for variant in variants.keys() - faults.BOOT_ERRORS.keys():
            assert variant in faults.__doc__


def test_typing_errors_raise(sim):
    for name, options in [
        ("gatewya", {}),
        ("gateway", {"variant": "501"}),
        ("gateway", {"on": "lsit"}),
        ("offer_taken", {"on": "list"}),
        ("bad_gpu", {"seconds": 1}),
    ]:
        with pytest.raises(ValueError, match="unknown"):
            sim.inject(name, **options)


def test_times_skip_and_on(sim):
    sim.inject("gateway", times=2, skip=1, on="user")
    assert listed(sim) == []
    assert [call(sim, *USER).status for _ in range(4)] == [200, 502, 502, 200]


def test_faults_of_any_call(sim):
    for name, statuses in {
        "bad_key": [404, 401, 403, 404, 401, 401],
        "throttle": [429] * 4,
        "gateway": [502, 503, 504, None, None],
    }.items():
        for variant, status in zip(faults.CATALOGUE[name], statuses, strict=True):
            sim.inject(name, variant=variant).release()
            assert status_of(call, sim, *USER) == status
    sim.inject("client_killed", skip=1)
    assert [status_of(call, sim, *USER) for _ in range(3)] == [200, None, None]


def test_search_faults(sim):
    def search(variant):
        sim.inject("loose_search", variant=variant)
        wanted = {"gpu_name": {"eq": "A100 SXM4"}}
        return call(sim, "POST", "/api/v0/bundles/", wanted).body["offers"]

    assert search("no_offers") == []
    assert len(search("ignored_filters")) == 24
    assert search("null_fields")[0]["dph_total"] is None
    assert "dph_total" not in search("missing_fields")[0]
    first, twin, *_ = search("overlapping")
    assert [create(sim, offer=offer["id"]).status for offer in (twin, first)] == [200, 400]
    sim.inject("search_quota")
    assert call(sim, "POST", "/api/v0/bundles/").body["error"] == "search_quota_exceeded"


def test_refused_creates_rent_nothing(sim):
    for offer, variant in enumerate(faults.CATALOGUE["offer_taken"], 101):
        sim.inject("offer_taken", variant=variant)
        for _ in range(2):
            assert create(sim, offer=offer).body["success"] is False
    sim.inject("no_credit")
    assert create(sim, offer=120).body["error"] == "insufficient_credit"
    assert not sim.instances


def test_unclear_creates_rent_anyway(sim):
    for variant, status in {"reset": None, "503": 503, "garbage": 200}.items():
        sim.inject("create_lost", variant=variant)
        assert status_of(create, sim) == status
    sim.inject("create_false", variant="without_id")
    assert create(sim).body == {"success": False}
    assert [row["intended_status"] for row in listed(sim)] == ["running"] * 3 + ["stopped"]


def test_a_hung_create(sim):
    sim.inject("create_lost", variant="hang")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(create, sim)
        sim.wait_until(lambda: listed(sim))
        assert not answer.done()
        sim.release()
        assert answer.result().body["success"]


def test_list_faults(sim):
    sim.inject("list_lag")
    create(sim)
    assert [len(listed(sim)) for _ in range(3)] == [0, 0, 1]
    sim.inject("list_lag", variant="crowd")
    assert len(listed(sim)) == 25
    sim.inject("list_error")
    assert call(sim, "GET", "/api/v1/instances/")[:2] == (200, {"success": False})


def test_boot_faults(sim):
    sim.inject("slow_pull", variant="never")
    sim.inject("never_starts", skip=1)
    sim.inject("boot_error", skip=2, variant="cdi", status="created")
    sim.inject("early_start", skip=3, seconds=None)
    sim.inject("slow_pull", skip=3, seconds=0.1)
    for _ in range(3):
        create(sim)
    rent(sim)
    late = rent(sim)
    sim.wait_until(lambda: late.actual_status == "running")
    assert [(row["actual_status"], row["intended_status"]) for row in listed(sim)] == [
        ("loading", "running"),
        ("loading", "stopped"),
        ("created", "running"),
        (None, "running"),
        ("running", "running"),
    ]
    assert "CDI devices" in listed(sim)[2]["status_msg"]


def test_faults_inside_the_container(sim):
    sim.inject("wrong_clock", seconds=-86400)
    sim.inject("watchdog_blocked")
    script = f"python -c 'import time; print(time.time())'; echo key=$CONTAINER_API_KEY; {STAY_UP}"
    clock, key, _ = rent(sim, script).log.split()
    assert float(clock) == pytest.approx(time.time() - 86400, abs=60)
    assert key == "key="
    sim.inject("watchdog_blocked", variant="unreachable")
    assert status_of(call, sim, "GET", "/api/v1/instances/", key=rent(sim).api_key) is None


@pytest.mark.parametrize(
    ("name", "variant", "statuses"),
    [
        ("outbid", "exited", ["exited"]),
        ("outbid", "stopped", ["stopped"]),
        ("host_offline", "unknown", ["unknown"]),
        ("no_credit", "mid_run", ["exited"]),
        ("vanish", None, []),
    ],
)
def test_losing_an_instance_mid_run(sim, name, variant, statuses):
    sim.inject(name, variant=variant, when_log="up")
    instance = rent(sim)
    sim.wait_until(lambda: [row["actual_status"] for row in listed(sim)] == statuses)
    assert instance.pids() == []


def test_restart(sim):
    instance = rent(sim)
    before = set(instance.pids())
    sim.restart(instance)
    sim.wait_until(lambda: instance.log == "up\nup\n")
    assert not before & set(instance.pids())


def test_log_faults(sim):
    instance = rent(sim)
    sim.inject("log_late", variant=404)
    path = log_path(sim, instance)
    assert [call(sim, "GET", path, key=None).status for _ in range(3)] == [404, 404, 200]
    instance.write_log("the next line")
    for variant, text in [("reused_url", "up\n"), ("torn", "up\nthe nex")]:
        sim.inject("log_stale", variant=variant)
        assert fetch_log(sim, instance) == text
    sim.inject("log_stale", variant="older")
    assert fetch_log(sim, instance) == "up\nthe nex"
    for variant, survives in [("noise", True), ("flood", False)]:
        sim.inject("log_stale", variant=variant)
        assert ("the next line" in fetch_log(sim, instance)) == survives
    sim.go_offline(instance)
    assert "AccessDenied" in fetch_log(sim, instance)


def test_ssh_faults(sim, tmp_path):
    for variant in ("dead_direct", "drop_mid_copy"):
        sim.inject("ssh_trouble", variant=variant)
    sim.inject("ssh_trouble", variant="late_ports", seconds=None)
    instance = rent(sim, runtype="ssh_direct")
    instance.attach_key(make_key(tmp_path / "key"))

    def copy(relay):
        return ssh(instance.sshd, tmp_path / "key", "wc -c", relay.port, input="x" * 50000)

    assert "ports" not in listed(sim)[0]
    assert "Connection refused" in copy(instance.direct).stderr
    assert [copy(instance.proxy).returncode for _ in range(2)] == [255, 0]
    instance.refuse_logins()
    assert "Permission denied" in copy(instance.proxy).stderr


def test_destroy_faults(sim):
    first, *others = sim.add_foreign(3)
    for variant, status in [("502", 502), ("429", 429), ("404_alive", 404), ("still_listed", 200)]:
        sim.inject("destroy_fails", variant=variant)
        assert call(sim, "DELETE", f"/api/v0/instances/{first.id}/").status == status
    assert len(listed(sim)) == 3
    sim.inject("destroy_fails", variant="partial_bulk")
    call(sim, "DELETE", "/api/v0/instances/", {"instance_ids": [each.id for each in others]})
    assert len(listed(sim)) == 2
