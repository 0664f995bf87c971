"""The command line that `remotegpu rerun` makes of a report."""

import argparse
import json
import shlex

import pytest

from pytest_remotegpu.cli import rerun
from pytest_remotegpu.project.changes import digest_of_changes
from pytest_remotegpu.providers import load_provider
from pytest_remotegpu.settings import load_settings
from tests.results.samples import command, entry, not_run, report, save

TESTS = (entry("ok"), entry("bad[a b]", "failed"), not_run("tests/test_b.py"))


@pytest.fixture
def again(project, monkeypatch, capsys):
    project.write({"tests/test_a.py": "", "tests/test_b.py": "", "data/x": ""})
    commit = project.commit()
    monkeypatch.chdir(project.path)

    def run(*options, tests=TESTS, settings=(), **job):
        ran = []
        monkeypatch.setattr(rerun, "run_pytest", lambda args: ran.extend(args) or 0)
        given = {f"remote_gpu_{name}": value for name, value in dict(settings).items()}
        saved = load_settings(argparse.Namespace(**given), {}, None).for_report()
        job = {"args": [], "folder": ".", "commit": commit, "changes": "", "settings": saved, **job}
        path = save(project.base / "saved.json", report(*tests, job=job))
        code, output = command(capsys, "rerun", path, *options)
        assert shlex.join(ran) in output
        return code, output, ran

    return run


def test_the_same_gpu_image_and_settings(again):
    settings = {
        "timeout": "5m",
        "filter": ["inet_down>500", "inet_up>50"],
        "install": "",
        "keep": "1h",
    }
    _, output, ran = again("--yes", "--budget=0.5", settings=settings, image="i:1", args=["-q"])
    assert ran, output
    assert sorted(ran) == [
        "--remote-gpu-budget=0.5",
        "--remote-gpu-filter=inet_down>500",
        "--remote-gpu-filter=inet_up>50",
        "--remote-gpu-image=i:1",
        "--remote-gpu-install=",
        "--remote-gpu-timeout=300",
        "--remote-gpu-type=RTX 3090",
        "-q",
    ]
    assert "The code is the same" in output
    assert "it tested commit 0123" in again("--yes", commit="0123")[1]


def test_every_setting_survives_the_report(again):
    settings = {"max_upload": "5KB", "cuda": "12.4", "with": ["a>=1,<2", "b"], "shards": "3"}
    settings |= {"env": ["A=1, 2", "B"], "poll": "0.2", "python": "3.10", "type": "RTX 3090"}
    options = {}
    for option in again("--yes", settings=settings)[2]:
        name, _, value = option.removeprefix("--remote-gpu-").partition("=")
        options.setdefault(name.replace("-", "_"), []).append(value)

    def loaded(given):
        named = {f"remote_gpu_{name}": value for name, value in given.items()}
        return json.dumps(load_settings(argparse.Namespace(**named), {}, None).for_report())

    assert loaded({k: v if v[1:] else v[0] for k, v in options.items()}) == loaded(settings)


def test_profiles_are_repeated_as_they_were(again, project, monkeypatch):
    project.write({"pyproject.toml": "[tool.remotegpu]\nlabel = 'today'\nprofiles.old.with = 'x'"})
    profiles = {
        "old": {"settings": {"with": ["torch==2.4"], "install": "evil"}, "image": "i:old"},
        "new": {"settings": {"matrix": ["T4", "A100"]}, "image": "i:new"},
    }
    tests = [entry("t", profile="old"), entry("t", profile="new", model="T4")]
    tests.append(entry("t", "failed", profile="new", model="A100"))
    seen = []
    monkeypatch.setattr(rerun, "load_provider", lambda s: seen.append(s) or load_provider(s))
    job = {"tests": tests, "profiles": profiles, "settings": {"with": "shared"}}

    assert "--remote-gpu-matrix-profiles=old,new" in again("--yes", **job)[2]
    old, new = map(seen[-1].under, ("old", "new"))
    assert (old.with_, old.image, old.type) == (("torch==2.4",), "i:old", ("RTX 3090",))
    assert (new.with_, new.image, new.matrix) == (("shared",), "i:new", ("T4", "A100"))
    assert old.label == "today"

    again("--yes", "--failed", **job)
    assert [seen[-1].under(name).matrix for name in seen[-1].profiles] == [("A100",)]
    code, output, ran = again(**job)
    assert (code, ran) == (4, [])
    assert "old: install: 'evil'" in output
    assert "no profile other" in again("--matrix-profiles=other", **job)[1]


def test_only_the_failed(again):
    args = ["tests", "--data", "data", "-k", "tests", "tests/test_a.py::ok", "--lf"]
    ran = again("--yes", "--failed", args=args)[2]
    assert ran[1:] == [*args[1:5], "tests/test_a.py::bad[a b]", "tests/test_b.py"]
    many = [entry(f"t{n}", "failed") for n in range(501)]
    assert again("--yes", "--failed", tests=many)[2][1:] == ["tests/test_a.py"]
    code, output, ran = again("--failed", tests=TESTS[:1])
    assert (code, ran) == (0, []), output


def test_paths_in_another_checkout(again, project):
    args = ["/ci/x/tests", "--data=/ci/x", "/ci/xy"]
    ran = again("--yes", root="/ci/x", args=args)[2]
    assert ran[1:] == [f"{project.path}/tests", f"--data={project.path}", "/ci/xy"]


def test_a_matrix_runs_again_only_where_it_failed(again):
    tests = entry("t", model="T4"), entry("t", "failed", model="A100")
    job = {"tests": tests, "settings": {"matrix": "T4,A100"}}
    assert again("--yes", **job)[2] == ["--remote-gpu-matrix=T4,A100"]
    assert again("--yes", "--failed", **job)[2][0] == "--remote-gpu-matrix=A100"


@pytest.mark.parametrize(("answer", "code"), [("y", 0), ("", 4)])
def test_a_report_from_elsewhere_needs_consent(again, monkeypatch, answer, code):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda prompt: answer)
    got, output, ran = again(settings={"secret": ["TOKEN"], "budget": "50"}, seal="forged")
    assert (got, bool(ran)) == (code, not code)
    assert "It sends 1 variable of yours: TOKEN" in output
    assert "It may spend $50.00" in output


@pytest.mark.parametrize(
    "job",
    [
        {"folder": ".."},
        {"folder": "absent"},
        {"args": None},
        {"args": ["--remote-gpu-provider=local"]},
        {"settings": {"env": ["A=***"]}},
        {"tests": [entry("../outside.py::t", "failed")]},
    ],
)
def test_a_job_that_cannot_be_repeated(again, project, job):
    (project.base / "outside.py").touch()
    code, _, ran = again("--yes", "--failed", **job)
    assert (code, ran) == (4, [])


@pytest.mark.parametrize("in_git", [True, False])
def test_code_changes_count_and_outputs_do_not(project, in_git):
    project.write(a="1")
    if in_git:
        project.commit()
    seen = [digest_of_changes(project.path)]
    project.write({"report.json": "{}", "junit.xml": ""})
    assert digest_of_changes(project.path) == seen[0]
    for name, text in (("a.py", "2"), ("kernel.cu", "1"), ("kernel.cu", "2")):
        project.write({name: text})
        assert digest_of_changes(project.path) not in seen
        seen.append(digest_of_changes(project.path))
