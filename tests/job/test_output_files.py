"""Which arguments name a file that must come back."""

import os

import pytest

from pytest_remotegpu.job.output_files import (
    WRITTEN_KEY,
    OutputPlan,
    modified_at,
    possible_outputs,
    take_known,
)


def known(project, *args, keys=()):
    left = list(args)
    files = take_known(left, keys, project.path / "sub", project.path)
    return {os.path.relpath(file.path, project.path): file for file in files}, left


def test_known_options_are_taken_out_and_the_last_counts(project):
    args = ("--cucumberjson=a", "-q", "--cucumber-json", "b", "--mpl-generate-hash-library=h")
    files, left = known(project, *args, "--", "--alluredir=a test")
    assert (list(files), left) == (["sub/b", "h"], ["-q", "--", "--alluredir=a test"])


def test_the_log_file_of_the_config(project):
    keys = ["--log-file=log", "--log-file-mode=a"]
    files, left = known(project, keys=keys)
    assert (files["sub/log"].appends, left) == (True, [f"--log-file={os.devnull}"])
    assert not known(project, "--log-file=/dev/stdout", keys=keys)[0]


def plan(project, *args, artifacts=(), written=(), paths=(), unknown=()):
    cache = {WRITTEN_KEY: {str(project.path / n): modified_at(project.path / n) for n in written}}
    possible = possible_outputs(args, paths, unknown, project.path)
    return OutputPlan(possible, artifacts, project.path, cache)


@pytest.mark.parametrize(
    ("args", "more", "is_output"),
    [
        ("--times=new.json", {}, True),
        ("--times out/NEW.CSV", {"paths": ["out/NEW.CSV"], "unknown": ["--times"]}, True),
        ("--verbose test_new.txt", {"paths": ["test_new.txt"]}, False),
        ("--times=old.json", {}, False),
        ("--times=old.json", {"written": ["old.json"]}, True),
        ("--time-report=old.json", {}, True),
        ("--expected-output=tracked.json", {}, False),
        ("--times=out/new.json", {"artifacts": ["out/"]}, False),
        ("--times=new.json", {"artifacts": ["**/*.json"]}, False),
        ("--output=conftest.py", {}, False),
        ("--output=x.pth", {}, False),
        ("--url=https://example.invalid/a.json", {}, False),
        ("--doctest-glob=notes.txt --ignore=gone.txt --files=*.txt -o a=b.json", {}, False),
        ("-- --times=new.json", {}, False),
    ],
)
def test_what_is_taken_for_an_output(project, args, more, is_output):
    project.write({"tracked.json": ""})
    project.commit()
    project.write({"old.json": ""})
    found = plan(project, *args.split(), **more)
    assert (len(found.files), found.needs_one_worker) == (is_output, is_output)


def test_a_file_that_may_be_an_input_is_still_sent(project):
    project.write({"golden.txt": "", "ours.txt": ""})
    found = plan(project, "--expected-output=golden.txt", "--to=ours.txt", written=["ours.txt"])
    assert found.leftovers == [project.path / "ours.txt"]


def test_an_absolute_path_moves_with_the_project(project):
    outside = project.base / "b.json"
    found = plan(project, f"--a={project.path}/a.json", f"--b={outside}")
    assert found.for_machines(project.path, project.path / "sub") == ["../a.json", str(outside)]
