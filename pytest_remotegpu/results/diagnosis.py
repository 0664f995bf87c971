"""Flaky or broken? What a new failure's rechecks, and the other entries of a matrix, say of it."""

from __future__ import annotations

from collections import defaultdict

from .model import Entry, Report, is_own_result, label, model_key

# By the key in a run report.
WORDS = {
    "everywhere": "broken: failed on every host",
    "model": "only on this GPU model",
    "host": "only on this host",
    "host or model": "only on this host or GPU model",
    "flaky": "flaky: passed on the same host",
    "flaky or host": "flaky, or only on this host",
    "repeats": "failed again; no other host was tried",
}
# No commit is likely to be behind these.
NOT_THE_CODE = ("host", "flaky", "flaky or host")


def _diagnosis(
    entry: Entry, fails_on_other_hosts: bool, passes_on_other_models: bool
) -> str | None:
    """The two flags tell of the test's results in the other entries of a matrix."""
    rechecks = entry.get("rechecks") or []
    here = [each["passed"] for each in rechecks if each["same_host"]]
    elsewhere = [each for each in rechecks if not each["same_host"]]
    if any(here):
        return "flaky"
    if passes := [each for each in elsewhere if each["passed"]]:
        if not here:
            return "flaky or host"
        is_same_model = any(
            model_key(each.get("gpu")) == model_key(entry.get("gpu")) for each in passes
        )
        return "host" if is_same_model else "host or model"
    if elsewhere or fails_on_other_hosts:
        return "model" if passes_on_other_models else "everywhere"
    if here:
        return "host or model" if passes_on_other_models else "repeats"
    return None


def add_diagnoses(report: Report) -> None:
    """Give each of the report's `new_failures` its `diagnosis`, where anything is known."""
    new = {label(each): each for each in report["regressions"]["new_failures"]}
    nodeids = {each["nodeid"] for each in new.values()}
    host_of = {each["id"]: each.get("host") for each in report["machines"]}
    results: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in report["tests"]:
        if entry["nodeid"] in nodeids and is_own_result(entry):
            results[entry["nodeid"]].append(entry)
    for entries in results.values():
        failures = [each for each in entries if label(each) in new]
        hosts = {host_of.get(each.get("machine") or "") for each in failures}
        passes_under = {each.get("profile") for each in entries if each["outcome"] == "passed"}
        for entry in failures:
            if found := _diagnosis(entry, len(hosts) > 1, entry.get("profile") in passes_under):
                new[label(entry)]["diagnosis"] = found
