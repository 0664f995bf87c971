import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.paths import state_folder
from pytest_remotegpu.state import spending
from pytest_remotegpu.state.spending import Spending, SpendingFile, StillBilling, end_billing

MARCH, APRIL = 1_773_500_000.0, 1_776_200_000.0
SAMPLE = Path(__file__).parents[1] / "data/spending-v1"


def record(number, started=MARCH, **more):
    fields = {"result": "passed", "exit_code": 0, "cost_usd": 0.25, **more}
    return Spending(f"{number:012x}", started + number, "/home/me/kernels", "vast", **fields)


def store(*records):
    for each in records:
        SpendingFile(each).close()


@pytest.fixture
def runs(capsys):
    def listing(*args):
        assert main(["runs", *args]) == 0
        output = capsys.readouterr()
        return json.loads(output.out) if args == ("--json",) else output.err + output.out

    return listing


def test_without_any_run(runs):
    assert runs() == "No runs from this computer.\n"
    assert runs("--json") == {"runs": [], "months": []}


def test_totals_by_month_name_what_has_no_price(runs):
    store(record(1, gpus={"RTX 3090": 2}), record(2), record(3, APRIL), record(4, cost_usd=None))
    assert runs("--json")["months"] == [
        {"month": "2026-03", "runs": 3, "cost_usd": 0.5, "runs_without_price": 1},
        {"month": "2026-04", "runs": 1, "cost_usd": 0.25, "runs_without_price": 0},
    ]
    lines = [" ".join(line.split()) for line in runs().splitlines()]
    assert lines[1].endswith("kernels passed 2 x RTX 3090 0s $0.25")
    assert lines[3].endswith("unknown")
    assert lines[-2] == "2026-03 3 $0.50, and 1 run without a price"


def test_a_killed_run_counts_until_its_machines_end_themselves(runs):
    machine = StillBilling("label", 3.6, MARCH, MARCH + 100)
    running = record(1, result="running", exit_code=None, billing=(machine,))
    file = SpendingFile(running)
    assert runs("--json")["runs"][0]["result"] == "running"
    file.close()
    (killed,) = runs("--json")["runs"]
    assert (killed["result"], killed["cost_usd"]) == ("killed", 0.35)
    assert "up to $0.35" in runs()

    end_billing(["label"], MARCH + 50)
    (reaped,) = runs("--json")["runs"]
    assert (reaped["result"], reaped["cost_usd"]) == ("killed", 0.3)
    assert not reaped["cost_is_upper_bound"]


def test_a_machine_that_is_no_longer_listed_stops_counting(runs):
    machines = tuple(StillBilling(label, 3.6, MARCH, MARCH + 600) for label in "ab")
    killed = record(1, result="running", exit_code=None, billing=machines)
    store(killed)
    # The first listing is too early to tell, and the last changes nothing.
    for seconds in (1, 50, 90):
        spending.note_listing(killed.id, {"b"}, MARCH + seconds)
    assert "up to $0.90" in runs()


def test_a_kept_machine_bills_on_and_only_it_is_ended():
    machines = tuple(StillBilling(label, 3.6, MARCH, MARCH + 600) for label in "ab")
    store(record(1, billing=machines))
    end_billing(["a", "other"], MARCH + 10)
    (kept,), _, _ = spending.read_spending(MARCH)
    costs = [kept.cost(MARCH + seconds) for seconds in (10, 100, 9999)]
    assert costs == pytest.approx([0.27, 0.36, 0.86])


def test_old_runs_leave_their_dollars_behind(runs, monkeypatch):
    monkeypatch.setattr(spending, "_MOST_RUNS", 6)
    monkeypatch.setattr(spending, "_RUNS_KEPT", 4)
    alive = SpendingFile(record(0, result="running"))
    store(*map(record, range(1, 40)))
    found = runs("--json")
    assert len(found["runs"]) <= 6
    assert found["runs"][0]["result"] == "running"
    assert (found["months"][0]["runs"], found["months"][0]["cost_usd"]) == (40, 10.0)
    assert len(list((state_folder() / "spending").iterdir())) <= 9
    alive.close()


def test_a_crash_while_dropping_counts_nothing_twice(runs, monkeypatch):
    store(*map(record, range(5)))
    monkeypatch.setattr(spending, "_MOST_RUNS", 5)
    monkeypatch.setattr(spending, "_RUNS_KEPT", 2)
    monkeypatch.setattr(spending, "_delete", lambda ids: None)
    store(record(5))
    assert (len(runs("--json")["runs"]), runs("--json")["months"][0]["runs"]) == (2, 6)


def test_many_runs_at_once_lose_nothing(runs):
    source = f"""
import sys
from pytest_remotegpu.state import spending
spending._MOST_RUNS, spending._RUNS_KEPT = 12, 8
for _ in range(40):
    run = spending.Spending(spending.new_run_id(), {MARCH}, "", "", result="passed", cost_usd=1)
    spending.SpendingFile(run).close()
"""
    writers = [subprocess.Popen([sys.executable, "-c", source]) for _ in range(3)]
    assert [each.wait() for each in writers] == [0, 0, 0]
    assert runs("--json")["months"][0]["cost_usd"] == 120


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:30],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace("0.25", '"much"'),
        lambda text: text.replace("1773500001.0", "1e300"),
    ],
)
def test_an_unreadable_record_is_named_and_kept(runs, damage):
    store(record(1), record(2))
    path = state_folder() / "spending/000000000001.json"
    path.write_text(damage(path.read_text()))
    assert runs().startswith("remotegpu: left out: 1 record, damaged or from a later version.")
    assert [run["id"] for run in runs("--json")["runs"]] == ["000000000002"]
    assert path.exists()


def test_only_the_latest_are_listed_and_names_stay_text(runs):
    store(*(replace(record(n), project="/a/[red]\x1b[2J") for n in range(25)))
    assert (runs().count("[red]\\x1b[2J"), runs("--all").count("passed")) == (20, 25)


def test_a_folder_that_cannot_be_written_stops_nothing(runs):
    state_folder().parent.mkdir(parents=True)
    state_folder().write_text("in the way")
    store(record(1))
    end_billing(["label"], time.time())
    assert runs("--json")["runs"] == []


def test_version_1_opens(runs):
    shutil.copytree(SAMPLE, state_folder() / "spending")
    found = runs("--json")
    assert [(run["result"], run["tests"]) for run in found["runs"]] == [
        ("passed", {"passed": 2}),
        ("killed", {}),
    ]
    assert all(run["cost_usd"] > 0 and run["gpus"] for run in found["runs"])
    assert found["months"][0] == {
        "month": "2026-03",
        "runs": 2,
        "cost_usd": 0.5,
        "runs_without_price": 0,
    }
