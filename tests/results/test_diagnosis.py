"""Flaky or broken?"""

import pytest

from pytest_remotegpu.results.diagnosis import WORDS, add_diagnoses
from tests.results.samples import entry, report

RECHECKS = {
    "fails here": {"same_host": True, "passed": False},
    "passes here": {"same_host": True, "passed": True},
    "fails there": {"same_host": False, "passed": False, "gpu": "T4"},
    "passes there": {"same_host": False, "passed": True, "gpu": "Tesla T4"},
    "passes on L4": {"same_host": False, "passed": True, "gpu": "L4"},
}


def diagnosis_of(*entries):
    """That of the first."""
    new = [{**each} for each in entries if each["outcome"] == "failed" and not each.get("known")]
    machines = [{"id": f"m{n}", "host": host} for n, host in enumerate("aba")]
    add_diagnoses(report(*entries, machines=machines, regressions={"new_failures": new}))
    return new[0].get("diagnosis")


@pytest.mark.parametrize(
    ("rechecks", "on_other_models", "diagnosis"),
    [
        ([], [], None),
        (["fails here"], [], "repeats"),
        (["passes here"], [], "flaky"),
        (["fails there", "passes here"], ["failed"], "flaky"),
        (["fails here", "fails there"], [], "everywhere"),
        (["fails here", "passes there"], [], "host"),
        (["fails here", "passes on L4"], [], "host or model"),
        (["passes there"], [], "flaky or host"),
        (["fails here", "fails there"], ["passed"], "model"),
        (["fails here"], ["passed"], "host or model"),
        (["fails here"], ["failed", "skipped"], "everywhere"),
        ([], ["failed", "passed"], "model"),
    ],
)
def test_diagnoses(rechecks, on_other_models, diagnosis):
    own = entry("a.py::t", "failed", model="T4", gpu="T4", rechecks=[RECHECKS[k] for k in rechecks])
    peers = [
        entry("a.py::t", word, model=f"M{n}", machine="m1")
        for n, word in enumerate(on_other_models)
    ]
    assert diagnosis_of(own, *peers, entry("a.py::t", model="L4", profile="old")) == diagnosis
    assert diagnosis is None or diagnosis in WORDS


@pytest.mark.parametrize(
    ("other", "diagnosis"),
    [({}, "everywhere"), ({"known": True}, "repeats"), ({"machine": "m2"}, "repeats")],
    ids=["new", "known", "on the same host"],
)
def test_a_failure_under_another_profile(other, diagnosis):
    own = entry("a.py::t", "failed", profile="new", rechecks=[RECHECKS["fails here"]])
    peer = {**entry("a.py::t", "failed", profile="old", machine="m1"), **other}
    assert diagnosis_of(own, peer) == diagnosis
