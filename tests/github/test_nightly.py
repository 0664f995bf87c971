"""The input `bisect`."""

import json

import pytest

from pytest_remotegpu.bisection import search
from pytest_remotegpu.github.action import bisect as step
from tests.github.reports import failure, passed, run_report
from tests.harness import gate, reached
from tests.simulators.github.runner import cancel, on_branch

NIGHTLY = {"baseline": "auto", "bisect": "true"}
TESTS = """
    def test_kernel(): assert open("kernel.so").read() == "sound"
    def test_other(): pass
"""
FILES = {
    "test_it.py": TESTS,
    "kernel.cu": "sound",
    "pyproject.toml": """
        [tool.remotegpu]
        check = ""
        install = "test ! -e broken && { test -e kernel.so || cp kernel.cu kernel.so; }"
    """,
}


def push_history(project, repository, length, changes):
    """`changes` has the files of some commits, by number. None deletes a file."""
    commits = []
    for number in range(length):
        for name, text in {"notes": str(number), **changes.get(number, {})}.items():
            project.write({name: text}) if text is not None else (project.path / name).unlink()
        commits.append(project.commit(f"Change <{number}>"))
    repository.push("refs/heads/main")
    return commits


def night_at(repository, commit):
    repository.check_out(commit)
    return {"event": on_branch("schedule"), "env": {"GITHUB_SHA": commit}}


@pytest.mark.slow
def test_five_nights_over_thirty_commits(project, sim, repository):
    changes = {0: FILES, 14: {"broken": ""}, 15: {"broken": None}, 16: {"kernel.cu": "spoilt"}}
    commits = push_history(project, repository, 30, {**changes, 26: {"kernel.cu": "sound"}})
    nights = []
    for last in commits[5::6]:
        billed = sim.bill()
        inputs = {**NIGHTLY, "api-key": sim.api_key, "budget": "0.5"}
        job = repository.job(inputs, **night_at(repository, last)).run()
        assert not sim.billing(), job
        assert sim.bill() - billed <= 0.5
        assert project.git("status", "--porcelain") + project.git("rev-parse", "HEAD") == last
        job.report = json.loads(job.artifacts["report.json"])
        nights.append(job)

    assert [job.failed for job in nights] == [False, False, True, True, False], nights[2]
    assert ["First bad commit" in job.summary for job in nights] == [job.failed for job in nights]
    for job in nights[2:4]:
        link = f'/commit/{commits[16]}"><code>{commits[16][:7]}</code></a>'
        assert f"{link} <code>Change &lt;16&gt;</code> (Test)" in job.summary, job
        assert "broken: failed on every host" in job.summary
        assert "It broke <code>test_it.py::test_kernel</code>" in job.summary
        assert f"{commits[16][:7]} (Test: Change <16>) broke" in job.messages("notice")[-1]
    third, fourth = (job.report["bisection"] for job in nights[2:4])
    assert (third["good"], third["bad"], third["machines"]) == (commits[11], commits[17], 1)
    assert "Change <14>\n  `install` failed" in nights[2].output
    assert fourth["steps"] == 0
    cost = nights[2].report["cost_usd"] + third["cost_usd"]
    assert float(nights[2].outputs["cost"]) == pytest.approx(cost, abs=1e-4)


@pytest.mark.slow
def test_a_cancel_while_bisecting(project, sim, repository):
    path = project.base / "gate"
    changes = {0: FILES, 1: {"conftest.py": gate(path)}}
    changes[2] = {"conftest.py": None, "kernel.cu": "spoilt"}
    commits = push_history(project, repository, 3, changes)
    inputs = {**NIGHTLY, "api-key": sim.api_key}
    repository.job(inputs, **night_at(repository, commits[0])).run()

    def during(started):
        started.wait_for(lambda: reached(path))
        cancel(started)

    job = repository.job(inputs, **night_at(repository, commits[2])).run(during, watched="bisect")
    assert (job.outputs["status"], sim.billing()) == ("failed", []), job
    assert "Still in question: 2 commits" in job.summary


@pytest.fixture
def night(project, act, monkeypatch):
    """Runs a night that passes and then one with these failures, around a made-up search."""
    project.write({"pyproject.toml": "[tool.remotegpu.profiles]\nold.with = 'x'\nnew.with = 'y'"})
    project.write(a="", b="")
    commits = push_history(project, act.repository, 4, {})
    calls = []

    def bisect(checkout, history, provider, args, say, only, spent):
        calls.append((history.commits, provider.settings, args, spent))
        found = {"tests": [{"nodeid": each} for each in only], "suspects": 1, "problem": ""}
        found["commits"] = [checkout.describe(history.commits[0])]
        totals = {"steps": 3, "machines": 1, "cost_usd": 0.25, "duration_s": 9}
        return {"findings": [found], **totals, "problems": [], "interrupted": False}

    monkeypatch.setattr(search, "bisect", bisect)
    monkeypatch.setattr(step, "_DEPTHS", (1, 10))

    def run(*failures, inputs=(), good=0, problems=()):
        def one(commit, report):
            report["job"] = {"commit": commit, "args": ["-q"], "root": str(project.path)}
            options = night_at(act.repository, commit)
            return act({**NIGHTLY, **dict(inputs)}, report=report, **options)

        one(commits[good], run_report(0, passed("a.py::t")))
        changes = [{**each, "before": "passed", "after": "failed"} for each in failures]
        found = {"regressions": {"new_failures": changes}, "problems": list(problems)}
        return one(commits[3], run_report(1, *failures, **found))

    run.commits, run.calls = commits, calls
    return run


def test_each_failure_is_bisected_where_it_failed_with_the_money_that_is_left(night):
    job = night(
        failure("a.py::t", None, profile="old", model="T4"),
        failure("a.py::t", None, profile="new", model="T4"),
        failure("b.py::added", None, profile="new", model="A100"),
        inputs={"matrix-profiles": "old,new", "matrix": "T4,A100"},
    )
    assert [
        (commits, settings.with_, settings.type, args, spent.dollars)
        for commits, settings, args, spent in night.calls
    ] == [
        (night.commits[1:], ("x",), ("T4",), ["-q", "a.py::t"], 0.041),
        (night.commits[1:], ("y",), ("A100",), ["-q", "b.py"], pytest.approx(0.291)),
    ]
    assert "It broke <code>b.py::added [new, A100]</code>" in job.summary
    assert (job.failed, job.outputs["cost"]) == (True, "0.5410")


def test_nothing_is_rented_for_the_same_commit_or_an_incomplete_run(night):
    assert "the baseline has the same commit" in night(failure("a.py::t", None), good=3).summary
    assert "Which commit" not in night(failure("a.py::t", None), problems=["no money"]).summary
    assert not night.calls


@pytest.mark.parametrize(("diagnosis", "searches"), [("flaky", 0), ("host", 0), ("model", 1)])
def test_only_what_a_commit_may_have_caused_is_bisected(night, diagnosis, searches):
    assert night(failure("a.py::t", None, diagnosis=diagnosis)).failed
    assert len(night.calls) == searches


def test_a_checkout_that_is_not_trusted_is_not_bisected(night):
    job = night(failure("a.py::t", None), inputs={"trusted": "false"})
    assert (job.outputs["status"], night.calls) == ("failed", [])
    assert "A checkout that is not trusted is not bisected." in job.messages("notice")


def test_it_needs_a_baseline(act):
    job = act({"bisect": "true"})
    assert job.pytest is None
    assert "`bisect` needs a baseline" in job.messages("error")[0]
