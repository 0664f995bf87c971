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
    peers = [entry("a.py::t", word, model=f"M{n}") for n, word in enumerate(on_other_models)]
    change = {"nodeid": "a.py::t", "model": "T4"}
    other_profile = entry("a.py::t", model="L4", profile="old")
    add_diagnoses({**report(own, *peers, other_profile), "regressions": {"new_failures": [change]}})
    assert change.get("diagnosis") == diagnosis
    assert diagnosis is None or diagnosis in WORDS
