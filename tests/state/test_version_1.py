"""What release 0.1.0 has stored opens whole. Only the project's path was changed in the samples."""

import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_remotegpu.core.model import Offer
from pytest_remotegpu.paths import state_folder
from pytest_remotegpu.results.reading import read_results
from pytest_remotegpu.state.durations import load_history
from pytest_remotegpu.state.hosts import hosts_file, with_history
from pytest_remotegpu.state.warm_pool import kept_machines

SAMPLES = Path(__file__).parents[1] / "data/v1"
ACCOUNT = "vast http://127.0.0.1:38287"


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def put(name, path):
    path.parent.mkdir(parents=True)
    shutil.copy(SAMPLES / name, path)


def holds(found, stored):
    """Whether all that was stored is there. A later version may add keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def test_the_run_report():
    assert holds(read_results(SAMPLES / "report.json"), without_nulls(sample("report.json")))


def test_the_duration_history():
    history = load_history({"remotegpu/history-vast": sample("history.json")}, "vast")
    assert (history.gpu, history.durations["test_a.py::test_slow"]) == ("RTX 3060", 0.3)
    assert history.durations == sample("history.json")["durations"]


def test_the_host_history():
    put("hosts.jsonl", hosts_file())
    machine, stored = sample("machine.json"), sample("hosts.jsonl")
    provider = SimpleNamespace(
        account=ACCOUNT, image=machine["terms"]["image"], now=lambda: stored["at"]
    )
    offers = [Offer("1", host, "RTX 3060", pull_s=100) for host in (stored["host"], "another")]
    known, other = with_history(offers, provider)
    assert known.holds_image > other.holds_image == 0


def test_the_record_of_a_kept_machine():
    folder = state_folder() / "kept/b89eb08042a4c7c9"
    put("machine.json", folder / "machine.json")
    (kept,) = kept_machines(ACCOUNT)
    assert kept.folder == folder
    assert holds({**dataclasses.asdict(kept), "version": 1}, sample("machine.json"))


@pytest.mark.parametrize("options", [(), ("--failed",)])
def test_an_old_job_still_gets_a_process_for_each_file(project, options):
    alone = "import sys\ndef test_{}(): assert {!r} not in sys.modules\n"
    names = ("call", "setup", "crash", "fine")
    project.write(
        test_a="".join(alone.format(name, "test_b") for name in names),
        test_b=alone.format("other", "test_a"),
    )
    result = project.remotegpu("rerun", SAMPLES / "report.json", "--yes", *options)
    assert (result.code, result.totals) == (0, {"passed": 3 if options else 5}), result
    assert result.report["job"]["settings"]["isolate"] == "file"
