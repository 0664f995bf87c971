"""`remotegpu runs` against what the simulated account has billed."""

import json

import pytest

from tests.e2e.suites import passing
from tests.e2e.test_money import dear_market
from tests.harness import SSH, gate, reached


def runs(project):
    return json.loads(project.remotegpu("runs", "--json").output)["runs"]


def test_the_dollars_of_a_kept_machine_and_of_a_killed_run(project, sim, tmp_path):
    project.write(passing(1))
    options = (*SSH, dear_market(sim), "--remote-gpu-keep=5m")
    first = project.pytest(*options)
    (kept,) = runs(project)
    assert (kept["result"], kept["tests"], kept["still_billing"]) == ("passed", {"passed": 2}, True)
    assert (kept["project"], kept["gpus"]) == (
        str(project.path),
        {first.report["tests"][0]["gpu"]: 1},
    )
    assert kept["cost_usd"] > first.report["cost_usd"]
    assert kept["id"] in sim.instances[0].label

    project.write(test_slow=f"def test_slow(): {gate(tmp_path / 'go')}")
    second = project.start(*options)
    second.wait_for(lambda: reached(tmp_path / "go"))
    assert [(run["result"], run["still_billing"]) for run in runs(project)] == [
        ("passed", False),
        ("running", True),
    ]
    second.process.kill()
    second.finish()
    assert project.remotegpu("reap").code == 0
    found = runs(project)
    assert (found[1]["result"], found[1]["still_billing"]) == ("killed", False)
    assert sum(run["cost_usd"] for run in found) == pytest.approx(sim.bill(), abs=0.005)
