"""The selftest keeps to its budget, and leaves nothing behind however it ends."""

import signal

import pytest

from tests.harness import wait_until

ALONE = "is left alone"


def test_a_budget_that_cannot_pay_for_it_is_refused(project, selftest, sim):
    project.write({"pyproject.toml": "[tool.remotegpu]\nbudget = 0.01"})
    report = selftest()
    assert (report.code, sim.calls("create")) == (4, []), report
    assert "Allow more with --budget=0.09" in report.output


def test_without_prices_it_is_refused(project):
    project.environment.update(
        NGC_API_KEY="key-one-1", NGC_RESULTS_KEY="key-two-2", NGC_CLI_ORG="o"
    )
    result = project.remotegpu("selftest", "--provider=nvidia", "--instance-type=GPU.L40_1x")
    assert (result.code, "with --rate" in result.output) == (4, True), result


def test_a_report_that_cannot_be_written_is_refused_first(project, sim):
    result = project.remotegpu("selftest", "--report=.gitignore/report.json")
    assert (result.code, sim.requests) == (4, []), result


@pytest.mark.parametrize("moment", ["pulling", pytest.param(ALONE, marks=pytest.mark.slow)])
def test_a_signal_destroys_the_machine_at_once(selftest, sim, moment):
    sim.inject("slow_pull", variant="never" if moment == "pulling" else "late")
    sim.inject("watchdog_blocked", variant="no_key")
    started = selftest.start("--poll=5")
    started.wait_for(lambda: moment in started.output)
    started.process.send_signal(signal.SIGTERM)
    report = started.report()
    assert (report.code, [each.destroyed_by for each in sim.instances]) == (2, ["account"]), report
    assert "self-destruct" in report.named("not checked")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["installing", ALONE])
def test_after_kill_9_the_machine_ends_itself(selftest, sim, moment):
    started = selftest.start("--lease=15s")
    started.wait_for(lambda: moment in started.output)
    started.process.kill()
    wait_until(lambda: not sim.billing())
    assert [each.destroyed_by for each in sim.instances] == ["self"]


@pytest.mark.slow
def test_after_kill_9_reap_finds_a_machine_that_cannot_end_itself(project, selftest, sim):
    sim.inject("watchdog_blocked", variant="no_key")
    started = selftest.start()
    started.wait_for(lambda: ALONE in started.output)
    started.process.kill()
    started.process.wait()
    assert sim.billing()
    assert (project.remotegpu("reap").code, sim.billing()) == (0, [])
