"""What goes to a machine: the working tree, or the address of a commit."""

import argparse
import tarfile
import tracemalloc

import pytest

from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.job.arguments import relocate
from pytest_remotegpu.project.commit import find_commit
from pytest_remotegpu.project.worktree import find_work_tree, pack
from pytest_remotegpu.settings import load_settings


def settings_of(project, **values):
    environ = {f"REMOTE_GPU_{name.upper()}": value for name, value in values.items()}
    return load_settings(argparse.Namespace(), environ, project.path)


def tree_of(project, **values):
    return find_work_tree(settings_of(project, **values), project.path, lambda path: False)


def test_outside_git_the_same_files_go(project):
    project.write(
        {".gitignore": "*.log\n/build/\n!keep.log", "sub/.gitignore": "local\n!sub.log"}
        | dict.fromkeys(("a.log", "keep.log", "build/x", "sub/build/x", "sub/local", "local"), "")
        | dict.fromkeys(("sub/sub.log", "env/pyvenv.cfg", "env/lib/x", ".env", ".env.example"), "")
    )
    outside = sorted(tree_of(project).files)
    project.git("init", "-q")
    assert outside == sorted(tree_of(project).files)
    kept = [".env.example", ".gitignore", "keep.log", "local"]
    assert outside == [*kept, "sub/.gitignore", "sub/build/x", "sub/sub.log"]


def test_a_wide_include_does_not_take_credentials(project):
    project.write({"data/a.bin": "", "data/.env": "", "data/id_rsa": "", ".gitignore": "data/"})
    tree = tree_of(project, include="data/\ndata/.env")
    assert sorted(tree.files) == [".gitignore", "data/.env", "data/a.bin"]
    assert tree.credentials_left_out == ["data/id_rsa"]


def test_too_large_an_upload_names_its_biggest_files(project):
    project.write({"weights.pt": "x" * 900_000, "small": "x" * 200_000})
    with pytest.raises(UsageError, match=r"1.1 MB.*weights.pt \(0.9 MB\), small"):
        tree_of(project, max_upload="1MB")
    assert "small" in tree_of(project, max_upload="1MB", exclude="*.pt").files


def test_fifty_thousand_files_are_not_held_in_memory(project):
    (project.path / "content").write_bytes(bytes(2000))
    for folder in range(50):
        (project.path / str(folder)).mkdir()
        for name in range(1000):
            (project.path / f"{folder}/{name}.py").hardlink_to(project.path / "content")
    tree = tree_of(project)
    tracemalloc.start()
    archive = pack(tree, project.base / "tree.tar.gz", ["key"], print)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000
    with tarfile.open(archive, "r|gz") as packed:
        assert sum(member.size == 2000 for member in packed) == 50_001


def test_the_key_is_found_in_a_large_file(project):
    project.write({"big.ipynb": "x" * ((5 << 20) - 3) + "dummy-key"})
    warnings = []
    with tarfile.open(
        pack(tree_of(project), project.base / "a", ["dummy-key"], warnings.append)
    ) as a:
        assert (a.getnames(), len(warnings)) == ([".gitignore"], 1)


def test_paths_in_arguments(project):
    root, here = project.path, project.path / "sub"
    args = [f"{root}/test_a.py::test[/x]", f"--data={root}/sub/d", "--data=/usr", "-k", "a/b"]
    moved = ["../test_a.py::test[/x]", "--data=d", "--data=/usr", "-k", "a/b"]
    assert relocate(args, args[:1], root, here) == moved
    with pytest.raises(UsageError, match="outside"):
        relocate(["/usr"], ["/usr"], root, here)


@pytest.mark.parametrize(
    ("remote", "public"),
    [
        ("https://me:token@127.0.0.1:9/a/b.git", "https://127.0.0.1:9/a/b.git"),
        ("git@localhost:a/b.git", "https://localhost/a/b.git"),
        ("ssh://git@localhost:2222/a/b", "https://localhost/a/b"),
    ],
)
def test_no_login_is_left_in_the_repositorys_address(project, remote, public):
    sha = project.push()
    project.git("remote", "set-url", "origin", remote)
    project.git("config", "protocol.https.allow", "never")
    commit = find_commit(settings_of(project), project.path, lambda path: False)
    assert (commit.repo, commit.sha) == (public, sha)


def test_a_repo_with_a_login_is_refused(project):
    with pytest.raises(UsageError, match="without a login") as error:
        find_commit(settings_of(project, repo="https://me:token@localhost/a"), project.path, bool)
    assert "token" not in str(error.value)
