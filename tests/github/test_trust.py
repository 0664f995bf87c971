"""Which checkouts are trusted, and what the others' runs get. The steps run in this process."""

import shutil

import pytest

from pytest_remotegpu.cache.store import Store, scope_folder
from pytest_remotegpu.github.action import check
from tests.github.reports import RED, run_report
from tests.simulators.github.api import FORK, REPOSITORY, pull_request_data
from tests.simulators.github.runner import merge_group, on_branch, pull_request

DISPATCH = on_branch("workflow_dispatch")
UNTRUSTED = {"trusted": "false"}
BASES, CHECKOUTS = 4, 9


def table(*lines):
    return "\n".join(["[tool.remotegpu]", *lines])


@pytest.fixture
def branches(act, project):
    """Commits the base branch with `files`, then another commit. `retries` tells them apart."""

    def make(*base_settings, files=(), changed=()):
        project.write(
            {"pyproject.toml": table(f"retries = {BASES}", *base_settings), **dict(files)}
        )
        act.repository.push("refs/heads/main")
        project.write({"pyproject.toml": table(f"retries = {CHECKOUTS}"), **dict(changed)})
        sha = act.repository.push("refs/pull/7/head")
        act.repository.check_out(sha)
        return sha

    return make


def is_trusted(job):
    assert job.settings, job
    return {BASES: False, CHECKOUTS: True}[job.settings.retries]


def started_by(repository):
    return on_branch("workflow_run", workflow_run={"head_repository": {"full_name": repository}})


def comment_on(number):
    return on_branch("issue_comment", issue={"number": number, "pull_request": {"url": "-"}})


@pytest.mark.parametrize(
    ("event", "stated", "trusted"),
    [
        (on_branch("push"), "auto", True),
        (on_branch("push"), "False", False),
        (pull_request(), "", True),
        (pull_request(name="pull_request_target"), "", True),
        (pull_request(FORK), "", False),
        (pull_request(FORK), "true", False),
        (pull_request(None, "pull_request_review"), "", False),
        (started_by(REPOSITORY), "", True),
        (started_by(FORK), "true", False),
        (comment_on(6), "", True),
        (comment_on(7), "", False),
        (comment_on(8), "", False),
    ],
)
def test_by_the_event(act, api, branches, event, stated, trusted):
    sha = branches()
    api.pull_requests = {6: pull_request_data(REPOSITORY, sha), 7: pull_request_data(FORK, sha)}
    assert is_trusted(act({"trusted": stated}, event, env={"GITHUB_SHA": sha})) == trusted


@pytest.mark.parametrize(
    ("queue", "stated", "trusted"),
    [
        ([6], "", True),
        ([7, 6], "", False),
        ([7, 6], "true", True),
        ([], "", False),
        ([8, 6], "", False),
    ],
    ids=["own", "behind a fork", "vouched for", "dequeued", "cannot be looked up"],
)
def test_in_a_merge_queue(act, api, branches, queue, stated, trusted):
    sha = branches()
    api.pull_requests = {6: pull_request_data(REPOSITORY, sha), 7: pull_request_data(FORK, sha)}
    api.queue = [merge_group(number)[1] for number in queue]
    assert is_trusted(act({"trusted": stated}, merge_group(6), env={"GITHUB_SHA": sha})) == trusted


@pytest.mark.parametrize(
    ("ref", "name", "trusted"),
    [
        ("refs/pull/7/head", REPOSITORY, False),
        ("refs/heads/gh-readonly-queue/main/pr-7-c3", REPOSITORY, False),
        ("refs/heads/topic", FORK, False),
        ("refs/heads/topic", REPOSITORY, True),
        ("refs/tags/v1", REPOSITORY, True),
        ("refs/heads/topic", "octo/library", True),
    ],
)
def test_by_where_the_commit_is(act, project, ref, name, trusted):
    project.write({"pyproject.toml": table(f"retries = {BASES}")})
    act.repository.push("refs/heads/main")
    project.write({"pyproject.toml": table(f"retries = {CHECKOUTS}")})
    act.repository.check_out(act.repository.push(ref, name), name)
    assert is_trusted(act(event=DISPATCH)) == trusted


def test_a_branch_that_has_moved_on_since_the_checkout_is_trusted(act, project, branches):
    branches()
    project.git("fetch", "-q", "--unshallow", act.repository.server.folder / REPOSITORY)
    project.git("update-ref", "refs/remotes/origin/topic", "HEAD")
    assert not is_trusted(act(event=DISPATCH))
    act.repository.push("refs/heads/topic")
    project.git("checkout", "-q", "HEAD~")
    assert is_trusted(act(event=DISPATCH))


def test_pull_request_target_must_not_test_the_base_in_place_of_the_fork(act, branches):
    sha, event = branches(), pull_request(FORK, "pull_request_target")
    assert not is_trusted(act(event=event))
    assert act(event=event, env={"GITHUB_SHA": sha}).outputs["status"] == "refused"


def test_without_the_base_branch_nothing_runs(act, api, branches):
    branches()
    api.failing["/info/refs"] = 404
    job = act(UNTRUSTED)
    assert job.pytest is None
    assert "name its pyproject.toml in `config`" in job.messages("error")[0]
    skipped = act({"api-key": "", "if-no-key": "skip"}, pull_request(FORK))
    assert skipped.outputs["status"] == "skipped"


def test_a_config_in_the_checkout_is_the_base_branchs(act, branches):
    branches(files={"ci.toml": table("reruns = 1")}, changed={"ci.toml": table("reruns = 2")})
    assert act({**UNTRUSTED, "config": "ci.toml"}).settings.reruns == 1
    assert act(UNTRUSTED, env={"REMOTE_GPU_CONFIG": "ci.toml"}).settings.reruns == 1
    assert act({**UNTRUSTED, "args": "--remote-gpu-config=ci.toml"}).settings.reruns == 1


@pytest.mark.parametrize(
    ("base", "tree", "config"),
    [
        (".", "pr", "../pyproject.toml"),
        ("base", "pr", "../base/pyproject.toml"),
        ("base", ".", "base/pyproject.toml"),
    ],
)
def test_the_workflow_may_check_out_the_base_itself(act, api, project, base, tree, config):
    api.failing["/info/refs"] = 404
    for folder, retries in ((base, BASES), (tree, CHECKOUTS)):
        project.write({f"{folder}/pyproject.toml": table(f"retries = {retries}")})
        project.git("init", "-q", folder)
    project.write({f"{tree}/pytest.ini": "[pytest]\naddopts = --remote-gpu-reruns=5"})
    job = act({**UNTRUSTED, "working-directory": tree, "config": config})
    assert not is_trusted(job)
    assert (job.settings.reruns, job.settings.root) == (0, str((project.path / tree).resolve()))


@pytest.mark.parametrize("args", ["@listed", "{}/test_a.py", "--rootdir={}", "-c {}/pytest.ini"])
def test_no_argument_leads_to_the_checkouts_config(act, project, branches, args):
    def files(reruns):
        option = f"--remote-gpu-reruns={reruns}"
        return {"listed": option, "pytest.ini": f"[pytest]\naddopts = {option}"}

    branches(files=files(1), changed=files(2))
    job = act({**UNTRUSTED, "args": args.format(project.path)})
    assert (is_trusted(job), job.settings.reruns) == (False, 1)


@pytest.mark.parametrize(
    ("setting", "inputs", "words"),
    [
        ("provider = 'local'", {}, "your own computers"),
        ("", {"provider": "slurm"}, "your own computers"),
        ("hosts = 'a'", {"provider": "ssh"}, "your own computers"),
        ("", {"provider": "vast-serverless"}, "serve other runs"),
        ("", {"provider": "nvidia"}, "writes to your registry"),
        ("image-login = 'a:b'", {}, "Use a public image"),
        ("root = '..'", {}, "outside the checkout"),
        ("", {"args": "@new"}, "new"),
        ("", {"plugins": "a @ file:///a"}, "by its path"),
    ],
)
def test_what_is_refused(act, branches, setting, inputs, words):
    branches(setting, changed={"new": "--remote-gpu-provider=local"})
    job = act({**UNTRUSTED, **inputs})
    assert job.pytest is None
    assert words in job.messages("error")[0]


def test_no_secret_and_nothing_that_lasts(act, project, branches):
    branches(
        "env = ['A=public', 'B']",
        "secret = ['C']",
        "keep = '5m'",
        "ref = 'main'",
        "sync-back = ['*']",
        "cache = ['compile']",
    )
    env = {"REMOTE_GPU_ENV": "D=private", "B": "private", "C": "private", "HF_PROXY_TOKEN": "t"}
    inputs = {**UNTRUSTED, "args": "--remote-gpu-secret C", "baseline": "auto"}
    job = act(inputs, DISPATCH, env=env)
    settings, variables = job.settings, job.pytest[1]
    assert (settings.env, settings.secret) == (("A=public",), ())
    assert (settings.keep, settings.ref, "HF_PROXY_TOKEN" in variables) == (None, None, False)
    assert not settings.sync_back
    assert not settings.cache
    assert "does not get D, C" in job.messages("warning")[0]
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
        assert variables[name].startswith(str(act.repository.temp))
    assert act.repository.caches == []
    assert not [each for each in act.repository.server.artifacts if "baseline" in each["name"]]


def test_the_cache_is_restored_and_saved_only_with_news_of_our_own(act, api, project, branches):
    sha = branches()
    api.pull_requests = {7: pull_request_data(REPOSITORY, sha)}
    found = []

    def run(adds, event, **inputs):
        def meanwhile():
            store = Store(scope_folder("vast", project.path))
            found.append(len((store.find("entry") or ("", {}))[1]))
            if adds:
                (draft := store.new_draft()).touch()
                store.add("entry", draft, False, ())

        inputs["args"] = "--remote-gpu-cache=compile"
        act(inputs, event, meanwhile=meanwhile, env={"GITHUB_SHA": sha})
        shutil.rmtree(project.base / "home/.cache", ignore_errors=True)
        return sum("remotegpu-cache" in key for _, key, _, _ in act.repository.caches)

    assert run(True, on_branch("push")) == 1
    assert run(False, on_branch("push")) == 1
    assert run(True, DISPATCH, **{"pull-request": "7", "trusted": "true"}) == 1
    assert run(True, DISPATCH, **UNTRUSTED) == 1
    assert run(True, pull_request()) == 2
    assert found == [0, 1, 1, 0, 1]


def test_a_working_directory_that_links_out_is_not_entered(act, project, branches):
    branches(files={"../elsewhere/test_a.py": ""})
    (project.path / "package").symlink_to(project.base / "elsewhere")
    job = act({**UNTRUSTED, "working-directory": "package"})
    assert "is not a folder" in job.messages("error")[0]


def test_a_plugin_in_the_checkout_is_installed_from_the_base(act, project, branches, monkeypatch):
    branches(files={"provider/setup.py": "base"}, changed={"provider/setup.py": "fork"})
    calls = []
    monkeypatch.setattr(check.subprocess, "call", lambda command, cwd: calls.append(command))
    act({**UNTRUSTED, "plugins": "pytest-html\r\n./provider[extra]"})
    *_, name, folder = calls[0]
    assert name == "pytest-html"
    assert (project.path / folder.removesuffix("[extra]") / "setup.py").read_text() == "base"


@pytest.mark.parametrize(
    ("inputs", "report", "state"),
    [
        ({}, run_report(0), "success"),
        ({}, RED, "failure"),
        ({}, run_report(3, problems=["no offers"]), "error"),
        ({"api-key": "", "if-no-key": "skip"}, None, "error"),
    ],
)
def test_the_status_of_an_approved_commit(act, api, branches, inputs, report, state):
    sha = branches()
    api.pull_requests[7] = pull_request_data(FORK, sha)
    job = act({"pull-request": "#7", "trusted": "true", **inputs}, DISPATCH, report)
    assert [each["state"] for each in api.statuses] == ["pending", state]
    assert report is None or not is_trusted(job)


def test_a_commit_that_is_no_longer_the_latest_is_refused(act, api, branches):
    branches()
    api.pull_requests[7] = pull_request_data(FORK, "d4" * 20)
    job = act({"pull-request": "7", "comment": "true"}, DISPATCH)
    assert (job.pytest, api.statuses) == (None, [])
    assert "is at commit d4d4d4d" in api.bodies[0]


def test_profiles_come_from_the_base_branch_without_the_runners_variables(act, branches):
    branches("profiles.a.env = ['OPEN=1', 'HOME']", "profiles.b = {with = 'x', max-price = 9}")
    job = act({**UNTRUSTED, "matrix-profiles": "a,b", "max-price": "0.5"})
    a, b = map(job.settings.under, "ab")
    assert (a.env, b.with_, b.max_price) == (("OPEN=1",), ("x",), 0.5)
    assert "does not get HOME" in job.messages("warning")[0]
