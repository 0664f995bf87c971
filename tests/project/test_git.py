"""The user's git runs no command that a project's files name, and says when it refuses."""

import pytest

from pytest_remotegpu.project.git import git, refusal_of_owner


@pytest.fixture
def marker(project):
    project.write(a="")
    project.commit()
    return project.base / "marker"


def test_a_committed_bare_repository_is_not_obeyed(project, marker):
    project.git("clone", "-q", "--bare", ".", "sub")
    for name, value in {"bare": "false", "worktree": ".", "fsmonitor": f"touch {marker} #"}.items():
        project.git("config", "-f", "sub/config", f"core.{name}", value)
    assert git(project.path / "sub/refs", "ls-files", "--others") is None
    assert not marker.exists()
    project.git("status", cwd=project.path / "sub")
    assert marker.exists()


def test_no_file_monitor_is_started(project, marker):
    project.git("config", "core.fsmonitor", f"touch {marker} #")
    assert git(project.path, "status", "--porcelain") == ""
    assert not marker.exists()


def test_git_gets_no_account_key(project, monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", "k3y")
    assert git(project.path, "-c", "alias.show-key=!echo key=$VAST_API_KEY", "show-key") == "key="


def test_a_refused_owner_is_named_with_its_remedy(project, marker, monkeypatch):
    assert refusal_of_owner(project.path) is None
    # git's own switch for testing this.
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    assert refusal_of_owner(project.path).endswith(f"--add safe.directory {project.path}")
