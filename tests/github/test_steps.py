"""The action's decisions. Its steps run in this process, around a pytest that is made up."""

import json
import os
from pathlib import Path

import pytest

from pytest_remotegpu.github.output import GitHubOutput
from pytest_remotegpu.registry import providers
from tests.github.reports import GREEN, KEY, RED, failure, machine, passed, run_report
from tests.providers.support import LAB, install_provider
from tests.simulators.github.api import PERSONAL_TOKEN, READ_ONLY_TOKEN
from tests.simulators.github.runner import on_branch, pull_request

SLOWER = {"nodeid": "a.py::test", "before": 1.0, "after": 2.0, "ratio": 2.0}
NIGHT = on_branch("schedule")


def holders(call):
    return {name for name, value in call[1].items() if KEY in value}


@pytest.mark.parametrize(
    ("provider", "variable"),
    [
        ("vast", "VAST_API_KEY"),
        ("vast-serverless", "VAST_API_KEY"),
        ("RunPod", "RUNPOD_API_KEY"),
        ("hf", "HF_TOKEN"),
        ("nvidia", "NGC_API_KEY"),
    ],
)
def test_the_key_goes_to_the_provider_alone(act, provider, variable):
    job = act({"provider": provider})
    assert holders(job.pytest) == holders(job.reap) == {variable}
    without = act({"provider": provider, "api-key": " "})
    assert (without.failed, without.pytest, without.reap) == (True, None, None)
    assert "name is spelled right" in without.messages("error")[0]
    assert not act({"provider": provider, "api-key": ""}, env={variable: KEY}).failed


def test_another_packages_provider_gets_its_key_and_its_settings(act, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_provider(tmp_path / "site", "lab", LAB))
    job = act({"provider": "lab", "args": "--remote-gpu-lab-room b"})
    assert holders(job.pytest) == holders(job.reap) == {"LAB_KEY"}
    assert "--lab-room=b" in job.reap[0]


def test_every_provider_is_accounted_for():
    keyless = {name for name, entry in providers().items() if not entry.key_variables}
    assert keyless == {"slurm", "ssh", "local"}


@pytest.mark.parametrize("provider", ["slurm", "ssh", "local"])
def test_some_providers_need_no_key(act, provider):
    job = act({"provider": provider, "api-key": "", "args": "--remote-gpu-hosts login"})
    assert not job.failed, job
    assert job.reap[0][2:] == [f"--provider={provider}", "--hosts=login"]
    assert holders(act({"provider": provider}).pytest) == set()


TABLE = "[tool.pytest.ini_options]\n[tool.remotegpu{}]\nprovider = 'hf'"


@pytest.mark.parametrize(
    ("inputs", "env", "files"),
    [
        ({"args": "--remote-gpu-provider hf", "provider": "runpod"}, {}, {}),
        ({}, {"REMOTE_GPU_PROVIDER": "hf"}, {}),
        ({}, {"PYTEST_ADDOPTS": "--remote-gpu-provider=hf"}, {}),
        ({}, {}, {"pytest.ini": "[pytest]\naddopts = -p absent --remote-gpu-provider=hf"}),
        ({"args": "@listed"}, {}, {"listed": "\ufeff--remote-gpu-provider=hf\r\n"}),
        ({"args": "sub -k x"}, {}, {"sub/pyproject.toml": TABLE.format("")}),
        ({"profile": "ci"}, {}, {"pyproject.toml": TABLE.format(".profiles.ci")}),
    ],
)
def test_the_provider_may_be_chosen_anywhere(act, project, inputs, env, files):
    project.write(files)
    job = act(inputs, env=env)
    assert holders(job.pytest) == holders(job.reap) == {"HF_TOKEN"}


def test_a_skip_is_visible(act, api):
    job = act({"api-key": "", "if-no-key": "Skip", "comment": "true"}, pull_request())
    assert (job.failed, job.pytest, job.outputs["status"]) == (False, None, "skipped")
    assert "`api-key` is empty" in job.messages("warning")[0]
    assert "skipped" in job.summary
    assert "skipped" in api.bodies[0]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"args": "-k 'a"}, "`args`: No closing quotation"),
        ({"args": "--remote-gpu-budget"}, "expected one argument"),
        ({"budget": "lots"}, "expected dollars"),
        ({"working-directory": "no\n::error::such"}, "is not a folder"),
        ({"if-no-key": "maybe"}, "expected one of fail, skip"),
        ({"trusted": "maybe"}, "expected true or false"),
        ({"config": "absent.toml"}, "which is not a file"),
        ({"accept-regressions": "true"}, "needs `baseline: auto`"),
    ],
)
def test_bad_input_is_refused_everywhere(act, api, inputs, words):
    job = act({"comment": "true", "if-no-key": "skip", **inputs}, pull_request())
    assert (job.failed, job.pytest, job.outputs["status"]) == (True, None, "refused")
    (error,) = job.messages("error")
    assert words in error
    assert "could not start" in job.summary
    assert "could not start" in api.bodies[0]


@pytest.mark.parametrize(
    ("inputs", "env", "addopts", "expected"),
    [
        ({"budget": "1"}, {}, "--remote-gpu-budget=50", {"budget": 1}),
        ({"budget": "1"}, {}, "--remote-gpu-budget 0.5", {"budget": 0.5}),
        ({"shards": "2", "args": "@more"}, {}, "", {"shards": 2}),
        ({"args": "--remote-gpu-shards=3 @more"}, {}, "", {"shards": 3}),
        ({"budget": "1", "args": "--remote-gpu-budget=3"}, {}, "", {"budget": 3}),
        ({}, {"REMOTE_GPU_TIMEOUT": "5m"}, "--remote-gpu-timeout=1d", {"timeout": 300}),
        ({"max-price": "1"}, {}, "--remote-gpu-max-price=9", {"max_price": 1}),
        ({"provider": "hf"}, {}, "--remote-gpu-provider=local", {"provider": "hf"}),
        ({"type": "T4"}, {}, "--remote-gpu-type=H100", {"type": ("T4",)}),
        ({}, {}, "--remote-gpu-budget=50", {"budget": 50}),
    ],
)
def test_the_project_cannot_raise_what_the_workflow_sets(
    act, project, inputs, env, addopts, expected
):
    project.write(
        {"pytest.ini": f"[pytest]\naddopts = {addopts}", "more": "--remote-gpu-shards=auto"}
    )
    settings = act(inputs, env=env).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_addopts_cannot_turn_the_limits_into_paths(act, project):
    project.write({"pytest.ini": "[pytest]\naddopts = --remote-gpu-budget=50 --"})
    job = act({"budget": "1"})
    assert (job.pytest, job.outputs["status"]) == (None, "refused")


def test_only_the_workflow_can_run_the_project_beside_a_key(act, project):
    project.write({"pyproject.toml": "[tool.remotegpu]\nprovider = 'local'"})
    for job in (act(), act({"api-key": ""}, env={"VAST_API_KEY": KEY})):
        assert job.pytest is None
        assert "beside the key" in job.messages("error")[0]
    assert not act({"api-key": ""}).failed
    assert not act({"provider": "local"}).failed


def test_the_sweep_reads_the_same_config(act, project):
    project.write({"ci/gpu.toml": "[tool.remotegpu.profiles.ci]\nprovider = 'hf'"})
    job = act({"config": "ci/gpu.toml", "profile": "ci"})
    assert job.reap[0][2:] == [
        "--provider=hf",
        f"--config={project.path}/ci/gpu.toml",
        "--profile=ci",
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_arguments_may_take_several_lines(act, end):
    job = act({"args": f"-k 'a or $b' \\{end}  *.py{end}{end}-x{end}"})
    assert job.pytest[0][:4] == ["-k", "a or $b", "*.py", "-x"]


def test_an_empty_input_leaves_a_variable_alone(act):
    job = act({"shards": "2"}, env={"REMOTE_GPU_BUDGET": "5", "REMOTE_GPU_SHARDS": "9"})
    variables = {name: value for name, value in job.pytest[1].items() if "REMOTE_GPU" in name}
    assert variables == {"REMOTE_GPU_BUDGET": "5", "REMOTE_GPU_SHARDS": "2"}


def test_the_label_is_ours_whatever_the_arguments_say(act):
    job = act({"args": "--remote-gpu-label=mine -- test_a.py"})
    *_, label, dashes, path = job.pytest[0]
    assert (dashes, path) == ("--", "test_a.py")
    assert job.reap[0][:2] == ["reap", label.replace("remote-gpu-", "")]


def test_a_run_that_never_began_leaves_no_old_results(act, project):
    project.write({"old.xml": "<testsuites/>"})
    job = act({"args": "--junitxml=old.xml"}, report=4, reap_code=4)
    assert (job.failed, job.outputs["junit"], job.outputs["exit-code"]) == (True, "", "4")
    assert not (project.path / "old.xml").exists()
    assert "did not start" in job.summary
    assert "billing" not in job.output


@pytest.mark.parametrize("gone", [True, False])
def test_a_failed_sweep_fails_the_job_if_a_machine_may_be_left(act, gone):
    job = act(report=run_report(0, machines=[machine(gone=gone)]), reap_code=3)
    assert job.failed != gone
    assert ("remotegpu reap --label=gh-" in "".join(job.messages("error"))) != gone


def test_many_failures_leave_room_for_the_later_annotations(act, project):
    tests = [failure(f"a.py::t{n}", ["a.py", n], known=n > 20) for n in range(1, 40)]
    report = run_report(1, *tests, machines=[machine(gone=False)])
    inputs = {"baseline": "auto", "comment": "true", "github-token": READ_ONLY_TOKEN}
    event = ("push", "refs/heads/main", pull_request()[2])
    job = act(
        inputs,
        event,
        report,
        meanwhile=lambda: GitHubOutput(print).finish(report, project.path),
        reap_code=3,
    )
    assert job.annotations("error")[-2].startswith("Machines may still be billing")
    assert job.annotations("warning") == job.messages("warning")
    assert job.annotations("warning")[-1].startswith("The comment was not written")


def test_an_unknown_cost_is_not_zero(act):
    assert act().outputs["cost"] == "0.0410"
    assert act(report={**GREEN, "cost_usd": 0.0, "priced": False}).outputs["cost"] == ""


def test_history_reaches_a_pull_request_of_another_workflow(act, project):
    files = [
        project.path / ".pytest_cache/v/remotegpu/history-vast",
        project.base / "home/.cache/remotegpu/hosts.json",
    ]
    private = [files[0].with_name("report"), files[1].with_name("agent") / "token"]

    def write():
        for path in (*files, *private):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("learned")

    act(event=NIGHT, report=RED, meanwhile=write)
    act({"args": "-k other"}, pull_request(), env={"GITHUB_JOB": "other"})
    assert [path.read_text() for path in files] == ["learned"] * 2
    assert not any(path.exists() for path in private)


def test_no_committed_link_takes_a_file_of_the_runner_into_the_cache(act, project):
    def write():
        project.write({"../private": "marker", ".pytest_cache/v/remotegpu/history-vast": "learned"})
        (project.path / ".pytest_cache/v/remotegpu/history-x").symlink_to(project.base / "private")

    act(meanwhile=write)
    ((_, _, _, saved),) = act.repository.caches
    assert [path.name for path in saved.rglob("history-*")] == ["history-vast"]


@pytest.mark.parametrize(
    ("event", "report", "accept", "advances", "green"),
    [
        (on_branch("push"), GREEN, "", True, True),
        (NIGHT, RED, "", False, False),
        (NIGHT, {**GREEN, "regressions": {"slower": [SLOWER]}}, "", False, True),
        (NIGHT, run_report(3, problems=["no offers"]), "", False, False),
        (pull_request(), GREEN, "", False, True),
        (on_branch("workflow_dispatch"), RED, "true", True, True),
        (on_branch("workflow_dispatch"), {**RED, "problems": ["lost"]}, "true", False, False),
        (NIGHT, {**RED, "stopped_early": True}, "true", False, False),
        (NIGHT, {**RED, "failed_otherwise": True}, "true", False, False),
        (NIGHT, {**RED, "regressions": {"unexcused": [{"nodeid": "a"}]}}, "true", False, False),
        (on_branch("workflow_dispatch", "topic"), RED, "true", False, False),
        (on_branch("issue_comment"), RED, "true", False, False),
    ],
)
def test_when_the_baseline_advances(act, event, report, accept, advances, green):
    job = act({"baseline": "auto", "accept-regressions": accept}, event, report)
    assert act.baselines() == [report] * advances
    assert job.failed != green


def test_a_held_baseline_forgets_what_was_fixed(act):
    old, new = failure("a.py::old", ["a.py", 1]), failure("a.py::new", ["a.py", 2])
    before = run_report(0, old, passed(new["nodeid"]))
    act({"baseline": "auto"}, NIGHT, before)
    changes = {"fixed": [{"nodeid": old["nodeid"], "model": None}]}
    act({"baseline": "auto"}, NIGHT, run_report(1, passed("a.py::old"), new, regressions=changes))
    assert act.baselines()[-1]["tests"] == [passed(new["nodeid"])]


def night(act, report=GREEN, **inputs):
    """The job, and the tests of the baseline that its run had."""
    seen = []

    def look():
        path = Path(os.environ["REMOTE_GPU_BASELINE"])
        seen.extend(json.loads(path.read_text())["tests"] if path.exists() else ())

    return act({"baseline": "auto", **inputs}, NIGHT, report, meanwhile=look), seen


def test_the_baseline_survives_the_eviction_of_the_cache(act, api):
    night(act)
    night(act, RED, **{"accept-regressions": "true"})
    other = {"baseline.json": json.dumps(run_report(0, passed("other")))}
    name = next(each["name"] for each in api.artifacts if "baseline" in each["name"])
    api.add_artifact(name, other, "topic")
    api.add_artifact(name, other, "main")["expired"] = True
    for _ in range(120):
        api.add_artifact(name, other, "main", from_fork=True)
    for _ in range(2):
        act.repository.caches.clear()
        # A night with a new failure holds the baseline, and still puts it back.
        job, seen = night(act, run_report(1, failure("a.py::new", ["a.py", 2])))
        assert seen == RED["tests"], job
        assert act.baselines() == [RED]
        api.artifacts[:] = api.artifacts[-2:]


@pytest.mark.parametrize(
    ("status", "words", "advances"), [(403, "actions: read", 1), (503, "503", 0)]
)
def test_a_baseline_that_cannot_be_recovered_is_a_warning(act, api, status, words, advances):
    api.failing["/artifacts"] = status
    job, _ = night(act)
    assert words in job.messages("warning")[0]
    assert (job.failed, len(act.baselines())) == (False, advances)


def test_a_baseline_is_shared_by_name_but_not_between_legs(act, project):
    def finds(**options):
        job = act({"baseline": "auto", "name": "gpu"}, pull_request(), **options)
        return os.path.exists(job.pytest[1]["REMOTE_GPU_BASELINE"])

    act({"baseline": "auto", "name": "gpu"}, NIGHT, matrix={"torch": "2.9"})
    assert finds(matrix={"torch": "2.9"}, env={"GITHUB_JOB": "other"})
    assert not finds(matrix={"torch": "2.10"})


@pytest.mark.parametrize("token", [{}, {"github-token": PERSONAL_TOKEN}])
def test_one_comment_is_kept_up_to_date(act, api, token):
    inputs = {"comment": "true", **token}
    act(inputs, pull_request())
    ours = api.comments.pop()
    forged = api.add(ours["body"])
    for _ in range(150):
        api.add("A word")
    api.comments.append(ours)
    act(inputs, pull_request(), run_report(3, problems=["no offers"]))
    act(inputs, pull_request(), env={"GITHUB_RUN_ID": "5"})
    assert len(api.comments) == 152
    assert "no offers" in ours["body"]
    assert "passed" in forged["body"]


def test_each_leg_has_its_own_comment(act, api):
    for version in ("2.9", "2.10", "2.9"):
        act({"comment": "true"}, pull_request(), matrix={"torch": version})
    assert len(api.bodies) == 2
    assert "(gpu, 2.10)" in api.bodies[1]


def test_a_comment_fits_and_is_posted_once(act, api):
    api.lost_answers = 1
    tests = [failure(f"a.py::test[{n}]", ["a.py", 1], details="x" * 9000) for n in range(200)]
    job = act({"comment": "true"}, pull_request(), run_report(1, *tests))
    (body,) = api.bodies
    assert "200 failed" in body
    assert not job.messages("warning")


def test_a_refused_comment_is_a_warning(act):
    job = act({"comment": "true", "github-token": READ_ONLY_TOKEN}, pull_request())
    assert not job.failed
    assert "pull-requests: write" in job.messages("warning")[0]
