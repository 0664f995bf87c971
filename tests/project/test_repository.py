"""git on a machine, from the snapshot in an upload or from a clone, beside git here."""

import itertools
import subprocess

import pytest

from pytest_remotegpu.agent.setup.repository import restore_repositories
from pytest_remotegpu.agent.setup.upload import archive_path, unpack
from pytest_remotegpu.project.archive import pack
from pytest_remotegpu.project.commit import Commit, clone_command
from tests.project.test_source import tree_of

KEY = "dummy-account-key"
QUESTIONS = (
    "rev-parse HEAD",
    "branch --show-current",
    "describe --tags --long --dirty --always",
    "log -1 --format=%an,%s",
    "show -s --format=%h",
    "status --porcelain",
    "diff",
    "diff --cached",
    "diff HEAD",
    "ls-files",
)


@pytest.fixture
def send(project):
    """Returns the project's folder on a machine."""

    def send(**settings):
        home = project.base / "machine"
        home.mkdir(exist_ok=True)
        send.warnings = []
        target = home / archive_path(str(home))
        pack(tree_of(project, **settings), target, [KEY], send.warnings.append)
        unpack(str(home), str(home / "root"))
        restore_repositories(str(home), str(home / "root"), project.environment)
        return home / "root"

    return send


def assert_same(project, there, *questions):
    for question in questions:
        assert project.git(*question.split(), cwd=there) == project.git(*question.split()), question


def everything_in(project, there):
    command = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.check_output(command, cwd=there, env=project.environment)


@pytest.fixture
def history(project):
    """A branch that began before the latest tag is merged after it."""
    seconds = itertools.count(1_700_000_000)
    run_git = project.git

    def git(*args, **options):
        # `git describe` miscounts among commits of the same second.
        project.environment["GIT_COMMITTER_DATE"] = f"{next(seconds)} +0000"
        return run_git(*args, **options)

    project.git = git
    for text in ("ancient", "old", "older still"):
        project.write({"a": text, "b": "b", "c": "c", "sub/d": "d"})
        project.commit()
    project.git("branch", "side")
    for tag in ("lib-v0.3", "v1.0", "v1.1"):
        project.write({"a": tag})
        project.commit()
        project.git("tag", "-am", "Release", tag)
    project.git("checkout", "-q", "side")
    project.write({"side": ""})
    project.commit()
    project.git("checkout", "-q", "main")
    project.git("merge", "-q", "--no-edit", "side")
    project.git("tag", "nightly")
    project.commit()


@pytest.mark.usefixtures("history")
def test_git_answers_as_it_does_here(project, send):
    versions = ("describe --long --match v*", "describe --match lib-*", "rev-list --count v1.1..")
    assert_same(project, send(), *QUESTIONS, *versions, "show HEAD:sub/d")
    project.git("log", "--simplify-by-decoration", cwd=send())  # As dunamai does.
    project.write({"a": "edited", "b": "staged", "new": "staged", "untracked": ""})
    project.git("add", "b", "new")
    project.write({"b": "edited again"})
    (project.path / "c").unlink()
    (project.base / "machine/root/c").unlink()
    assert_same(project, send(), *QUESTIONS)


@pytest.mark.usefixtures("history")
def test_history_hooks_and_credentials_stay_here(project, send):
    project.write({".env": "TOKEN=1", "private/x": "private 1", "leaked": KEY, "gone": "gone 1"})
    project.commit()
    project.write({".env": "TOKEN=2", "private/x": "private 2", "leaked": "mended"})
    project.write({".git/hooks/pre-commit": "", ".gitignore": "gone"})
    project.git("add", ".env")
    project.git("rm", "--cached", "gone")
    project.git("remote", "add", "origin", "https://me:password@localhost/a")
    there = send(exclude="private/")
    objects = everything_in(project, there)
    for word in ("ancient", "TOKEN", "private 1", "private 2", KEY, "gone 1"):
        assert word.encode() not in objects
    assert "password" not in (there / ".git/config").read_text()
    assert not (there / ".git/hooks").exists()
    assert project.git("diff", "HEAD", "--stat", cwd=there).count("|") == 1
    assert int(project.git("rev-list", "--count", "HEAD", cwd=there)) < 10


@pytest.mark.usefixtures("history")
def test_include_sends_the_whole_history_and_exclude_nothing(project, send):
    assert not (send(exclude=".git/") / ".git").exists()
    assert b"ancient" not in everything_in(project, send(include="*"))
    there = send(include=".git/")
    assert_same(project, there, *QUESTIONS, "log -p", "diff side --", "fsck")
    assert not (there / ".git/hooks").exists()
    project.write({"leaked": KEY})
    project.commit()
    (project.path / "leaked").unlink()
    project.commit()
    assert KEY.encode() not in everything_in(project, send(include=".git/"))
    assert "holds the account key" in send.warnings[0]


def test_a_submodule_needs_no_update(project, send):
    project.write({"../library/x": ""})
    for command in ("init -q", "add x", "commit -qm x"):
        project.git(*command.split(), cwd=project.base / "library")
    project.commit()
    project.git("submodule", "add", "-q", "../library", "third/library")
    project.commit()
    there = send()
    (project.base / "library").rename(project.base / "moved")
    project.git("submodule", "update", "--init", cwd=there)
    assert_same(project, there, *QUESTIONS, "-C third/library rev-parse HEAD")


def test_a_repository_without_a_commit_and_a_detached_head(project, send):
    project.git("init", "-q")
    assert not (send() / ".git").exists()
    project.commit()
    project.git("checkout", "-q", "--detach", project.commit())
    assert_same(project, send(), *QUESTIONS)


@pytest.mark.usefixtures("history")
@pytest.mark.parametrize("pushed", [["--tags"], []])
def test_a_clone_counts_the_same_distance_to_the_tag(project, pushed):
    sha = project.push()
    project.git("push", "-q", "origin", *pushed)
    command = clone_command(Commit((project.base / "origin.git").as_uri(), sha), project.path)
    (project.base / "clone").mkdir()
    assert project.spawn("sh", "-c", command, cwd="../clone").finish().code == 0
    assert_same(project, project.base / "clone", "describe --tags --long --dirty --match v*")
