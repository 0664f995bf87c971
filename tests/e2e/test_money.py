"""Nothing is left billing, and the budget holds, whatever happens to the controller."""

import array
import fcntl
import json
import os
import re
import signal
import termios
import time

import pytest

from tests.e2e.suites import passing
from tests.e2e.test_vast_logs import midway
from tests.harness import (
    BOTH_LINKS,
    LOGS,
    SSH,
    SSH_AND_SLOW_LOGS,
    gate,
    reached,
    slow_case,
    wait_until,
)
from tests.simulators.vast import VastSimulator, make_offer


def dear_market(sim):
    """A tenth of a cent a second, so that a budget runs out within a test."""
    sim.offers[:] = [
        make_offer(number, dph_base=3.6, inet_down_cost=0.0001) for number in range(1, 9)
    ]
    return "--remote-gpu-max-price=4"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_destroys_and_reports(project, sim, name):
    held, _ = midway(project)
    sim.add_foreign(3)
    sim.inject("destroy_fails", variant="500")
    run = project.start(*SSH, "-v")
    run.wait_for(lambda: reached(held) and "test_c PASSED" in run.output)
    while run.process.poll() is None and sim.billing():
        run.process.send_signal(getattr(signal, name))
        time.sleep(0.01)
    result = run.finish()
    assert (result.code, result.report["exit_code"]) == (2, 2), result
    assert (result.totals, len(result.cases)) == ({"passed": 3, "error": 2}, 5)
    assert not sim.billing()
    assert not any(instance.destroyed_at for instance in sim.foreign)


def test_a_signal_while_the_output_is_blocked(project, sim):
    project.write(test_a="def test_a():\n while True: print('x' * 1000)")
    pipe = project.base / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    run = project.spawn("sh", "-c", f"exec pytest {' '.join([*project.load, *SSH])} -s > {pipe}")
    waiting = array.array("i", [0])
    run.wait_for(lambda: not fcntl.ioctl(reader, termios.FIONREAD, waiting) and waiting[0] > 30_000)
    run.process.send_signal(signal.SIGTERM)
    wait_until(lambda: not sim.billing())
    assert (sim.instances[0].destroyed_by, run.process.poll()) == ("account", None)
    os.close(reader)


def test_what_a_bulk_destroy_misses_is_destroyed_singly(project, sim):
    project.write(passing(4))
    sim.inject("slow_pull", variant="never", times=None)
    fault = sim.inject("destroy_fails", variant="partial_bulk", times=None)
    run = project.start(*SSH, "--remote-gpu-shards=4")
    run.wait_for(lambda: run.output.count("pulling") == 4)
    run.process.send_signal(signal.SIGINT)
    assert (run.finish().code, fault.fired, sim.billing()) == (2, 1, [])


def test_a_signal_during_a_create(project, sim):
    project.write(passing(1))
    sim.inject("create_lost", variant="hang")
    sim.inject("list_lag", calls=3)
    run = project.start(*SSH)
    run.wait_for(lambda: sim.instances)
    (ledger,) = (project.base / "home/.local/state/remotegpu/runs").glob("*.jsonl")
    assert sim.instances[0].label in ledger.read_text()
    run.process.send_signal(signal.SIGTERM)
    assert (run.finish().code, sim.billing()) == (2, [])


@pytest.mark.slow
def test_thirty_two_machines_go_in_one_request(project, image):
    project.write(passing(32))
    offers = [make_offer(number, inet_down_cost=0.0) for number in range(1, 65)]
    with VastSimulator(project.base / "vast", image=image, offers=offers, rate_limits=True) as sim:
        sim.inject("slow_pull", variant="never", times=None)
        run = project.start(*SSH, "--remote-gpu-shards=32", env=sim.env())
        wait_until(lambda: len(sim.instances) == 32, timeout=200)
        before = len(sim.requests)
        run.process.send_signal(signal.SIGINT)
        assert (run.finish().code, sim.billing()) == (2, [])
        assert not [call for call in sim.requests if call.status == 429]
        # The last machine's create may still have been in flight.
        destroys = [call for call in sim.requests[before:] if call.method == "DELETE"]
        assert len(destroys[0].body["instance_ids"]) >= 31
        assert len(destroys) <= 2


def test_an_internal_error_destroys(project, sim):
    project.write(passing(1), saboteur="def pytest_runtest_logreport(): raise SystemError")
    plugin = {"PYTHONPATH": str(project.base)}
    (project.path / "saboteur.py").rename(project.base / "saboteur.py")
    launch = "import pytest, saboteur, sys; sys.exit(pytest.main(sys.argv[1:], [saboteur]))"
    result = project.spawn("python", "-c", launch, *project.load, *SSH, env=plugin).finish()
    assert (result.code, result.report["exit_code"], "INTERNALERROR" in result.output) == (
        3,
        3,
        True,
    )
    assert (len(sim.instances), sim.billing()) == (1, [])


def test_a_closed_terminal_destroys(project, sim):
    held, _ = midway(project)
    command = f"pytest {' '.join([*project.load, *SSH])} -v | head -n 12"
    result = project.spawn("sh", "-c", command).finish()
    assert (result.report["exit_code"], sim.billing(), held.exists()) == (2, [], False)


@pytest.mark.parametrize("clock", [0, 86400, slow_case(-86400)])
def test_after_kill_9_a_live_machine_ends_with_its_lease(project, sim, clock):
    held, _ = midway(project)
    sim.inject("wrong_clock", seconds=clock)
    run = project.start(*SSH, "--remote-gpu-lease=8s")
    run.wait_for(lambda: reached(held))
    (instance,) = sim.instances
    lease = instance.home / "remotegpu/lease"
    first = float(lease.read_text())
    # It must outlive its first lease for as long as the controller renews it.
    run.wait_for(lambda: float(lease.read_text()) > first + 9)
    run.process.kill()
    wait_until(lambda: instance.destroyed_at)
    assert instance.destroyed_by == "self"
    assert -2 < instance.destroyed_at - float(lease.read_text()) < 5


def test_a_controller_that_wakes_in_time_carries_on(project, sim):
    held, notes = midway(project)
    run = project.start(*SSH, "--remote-gpu-lease=60s")
    run.wait_for(lambda: reached(held))
    run.process.send_signal(signal.SIGSTOP)
    sim.instances[0].direct.cut()
    held.touch()
    wait_until(lambda: "e" in notes())
    run.process.send_signal(signal.SIGCONT)
    assert (run.finish().totals, len(sim.instances)) == ({"passed": 5}, 1)


@SSH_AND_SLOW_LOGS
def test_a_machine_that_never_hears_from_us_ends_itself(project, sim, link):
    project.write(passing(1))
    project.push()
    sim.inject("create_lost", variant="hang")
    sim.inject("list_lag", calls=1000)
    run = project.start(*link, "--remote-gpu-lease=2s")
    run.wait_for(lambda: sim.instances)
    run.process.kill()
    wait_until(lambda: not sim.billing())
    assert sim.instances[0].destroyed_by == "self"


@BOTH_LINKS
def test_the_cap_holds_with_the_controller_dead(project, sim, link):
    held, _ = midway(project)
    project.push()
    run = project.start(*link, dear_market(sim), "--remote-gpu-budget=0.03")
    run.wait_for(lambda: reached(held))
    run.process.kill()
    sim.restart(sim.instances[0])
    wait_until(lambda: not sim.billing())
    assert sim.bill() <= 0.03


@BOTH_LINKS
def test_the_budget_runs_out(project, sim, link):
    midway(project)
    project.push()
    result = project.pytest(*link, dear_market(sim), "--remote-gpu-budget=0.04")
    assert (result.code, result.totals) == (3, {"passed": 3, "error": 2}), result
    assert "less than the timeout of 1h00m" in result.output
    assert "the budget of $0.04 is used up" in result.output
    assert re.search(r"the whole run costs about \$0\.\d+", result.output)
    assert (len(sim.instances), sim.billing()) == (1, [])
    assert sim.bill() <= 0.04
    assert result.report["cost_usd"] == pytest.approx(sim.bill(), rel=0.05)


def test_what_cannot_be_destroyed_is_named(project, sim):
    project.write(passing(1))
    fault = sim.inject("destroy_fails", variant="500", times=None)
    result = project.pytest(*SSH)
    assert (result.code, result.totals) == (3, {"passed": 2}), result
    assert re.search(rf"billing: {sim.instances[0].id} .*Run: remotegpu reap", result.output)
    fault.clear()
    assert (project.remotegpu("reap").code, sim.billing()) == (0, [])


def test_a_failed_listing_is_never_nothing_left(project, sim):
    project.write(passing(2))
    sim.inject("list_error", skip=1, times=None)
    sim.inject("slow_pull", variant="never")
    result = project.pytest(*SSH)
    assert (result.code, len(sim.instances), sim.billing()) == (3, 1, []), result
    assert "NOT CONFIRMED DESTROYED" in result.output


def test_a_key_that_is_revoked_mid_run(project, sim):
    held, _ = midway(project)
    run = project.start(*SSH)
    run.wait_for(lambda: reached(held))
    sim.inject("bad_key", times=None)
    result = run.finish()
    assert (result.code, "NOT CONFIRMED DESTROYED" in result.output) == (4, True), result


class TestCommands:
    def leave_machine(self, project, sim, *args, kill=True, **options):
        """A run whose machine never boots, and so cannot end itself."""
        project.write(passing(1))
        sim.inject("slow_pull", variant="never")
        count = len(sim.instances)
        run = project.start(*SSH, *args, **options)
        run.wait_for(lambda: len(sim.instances) > count)
        if kill:
            run.process.kill()
            run.process.wait()
        return sim.instances[-1]

    def test_reap_spares_the_living_and_strangers(self, project, sim):
        sim.add_foreign(30, label="remotegpu-my-own-box")
        elsewhere = {"XDG_STATE_HOME": str(project.base / "colleague")}
        live = self.leave_machine(project, sim, "--remote-gpu-label=nightly $(id)", kill=False)
        colleagues = self.leave_machine(project, sim, env=elsewhere)
        dead = self.leave_machine(project, sim)
        listed = json.loads(project.remotegpu("ps", "--json").output)
        assert [row["run_state"] for row in listed] == ["live", "elsewhere", "dead"]
        assert all(row["age_s"] >= 0 and row["cost_usd"] >= 0 for row in listed)
        assert "nightly $(id)" in project.remotegpu("ps").output

        assert "would destroy" in project.remotegpu("reap", "--dry-run").output
        assert sim.billing() == [live, colleagues, dead]
        assert (project.remotegpu("reap").code, sim.billing()) == (0, [live, colleagues])
        assert project.remotegpu("reap", "--label", "").code == 4
        project.remotegpu("reap", "--label", "nightly")
        assert sim.billing() == [live, colleagues]
        project.remotegpu("reap", "--label", "nightly $(id)")
        assert not {live, dead} & set(sim.billing())
        project.close()
        assert (project.remotegpu("reap", "--all").code, sim.billing()) == (0, [])
        assert not any(instance.destroyed_at for instance in sim.foreign)

    def test_a_broken_config_does_not_block_reap(self, project, sim):
        self.leave_machine(project, sim)
        project.write({"pyproject.toml": "[tool.remotegpu]\nprovider = 'local'"})
        assert "add --provider=vast" in project.remotegpu("reap").output
        project.write({"pyproject.toml": "[tool.remotegpu"})
        assert (project.remotegpu("reap").code, sim.billing()) == (0, [])

    def test_an_expired_label_is_enough(self, project, sim):
        sim.add_foreign(1, label=f"remotegpu-v1-0123456789ab-m0-{int(time.time()) - 5}")
        sim.add_foreign(1, label=f"remotegpu-v1-0123456789ab-m1-{int(time.time()) + 500}")
        assert project.remotegpu("reap").code == 0
        assert [bool(instance.destroyed_at) for instance in sim.foreign] == [True, False]

    def test_the_next_run_sweeps_past_a_torn_ledger(self, project, sim):
        self.leave_machine(project, sim)
        (ledger,) = (project.base / "home/.local/state/remotegpu/runs").glob("*.jsonl")
        ledger.write_text(ledger.read_text() + '{"lab')
        ledger.with_name("000000000000.jsonl").write_text('{"vers')
        result = project.pytest(*SSH)
        assert (result.code, sim.billing()) == (0, []), result
        assert "Destroyed 1 machine that an earlier run had left" in result.output

    def test_reap_does_not_trust_a_failed_listing(self, project, sim):
        sim.inject("list_error", times=None)
        result = project.remotegpu("reap")
        assert (result.code, "Nothing" in result.output) == (3, False), result

    def test_logs(self, project, sim):
        held = project.base / "held"
        project.write(test_a=f"def test_a(): assert 'left' == 'right'\ndef test_b(): {gate(held)}")
        project.push()
        sim.add_foreign(1)
        run = project.start(*LOGS, "-v")
        run.wait_for(lambda: "FAILED" in run.output)
        output = project.remotegpu("logs", sim.instances[0].id).output
        assert all(words in output for words in ("watchdog started", "phase: cloning", "'left'"))
        assert "RGPU1" not in output
        assert project.remotegpu("logs", sim.foreign[0].id).code == 4

    def test_offers(self, project, sim):
        sim.offers[:] = [
            make_offer(1, gpu_name="RTX 3090", dph_total=0.15, gpu_ram=24576),
            make_offer(2, gpu_name="RTX 3090", dph_total=0.11, gpu_ram=24576),
            make_offer(3, gpu_name="A100 SXM4", dph_total=0.9, gpu_ram=81920),
        ]
        (row,) = json.loads(project.remotegpu("offers", "--json").output)
        assert (row["gpu"], row["offers"], row["vram_gb"]) == ("RTX 3090", 2, 24)
        assert row["price_per_hour"] == pytest.approx(0.11, abs=0.02)
        assert re.search(
            r"A100 SXM4 +1 +\$0\.9\d+/h +80 GB", project.remotegpu("offers", "--type=a100").output
        )
        result = project.remotegpu("offers", "--type=a100", "--max-price=0.5")
        assert result.code == 3
        assert re.search(r"meets max-price=0.5.*A100 SXM4 \(80 GB\) at \$0\.9", result.output)
        assert "meets vram=100" in project.remotegpu("offers", "--vram=100").output

    def test_doctor(self, project, sim):
        project.push()
        result = project.remotegpu("doctor", "--json")
        checks = {row["check"]: row["result"] for row in json.loads(result.output)}
        assert checks == dict.fromkeys(("settings", "key", "credit", "offers", "ssh", "git"), "ok")
        result = project.remotegpu("doctor", env={"VAST_API_KEY": ""})
        assert (result.code, "Set VAST_API_KEY" in result.output) == (4, True), result
        project.write({"pyproject.toml": "[tool.remotegpu]\nbugdet = 1"})
        assert "Did you mean budget?" in project.remotegpu("doctor").output
