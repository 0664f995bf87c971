"""What goes to a machine: the working tree, or the address of a commit."""

import argparse
import os
import tracemalloc
from pathlib import Path

import pytest

from pytest_remotegpu.agent.setup.upload import archive_path, unpack
from pytest_remotegpu.engine.warm_pool import changes_since, stamps_of
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.job.arguments import relocate
from pytest_remotegpu.project.archive import pack
from pytest_remotegpu.project.commit import find_commit
from pytest_remotegpu.project.worktree import find_work_tree
from pytest_remotegpu.protocol.archive import read_entries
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


@pytest.mark.slow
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
    assert sum(len(b"".join(entry.content)) == 2000 for entry in read_entries(archive)) == 50_001


def sent(project, keys=(), warn=print):
    """The project's folder on a machine."""
    pack(tree_of(project), Path(archive_path(project.base)), keys, warn)
    unpack(project.base, project.base / "there")
    return project.base / "there"


@pytest.mark.parametrize("size", [0, (5 << 20) - 3])
def test_a_file_with_the_key_stays_here(project, size):
    project.write({"big.ipynb": "x" * size + "dummy-key", "other": "y" * size})
    warnings = []
    there = sent(project, ["dummy-key"], warnings.append)
    assert (sorted(os.listdir(there)), len(warnings)) == ([".gitignore", "other"], 1)
    assert (there / "other").read_text() == "y" * size


def test_names_modes_times_and_links_arrive_as_they_are(project):
    name = "é ü/" + "long" * 50
    project.write({name: "text", "run": "#!/bin/sh"})
    (project.path / "run").chmod(0o750)
    os.utime(project.path / name, (5, 5))
    (project.path / "link").symlink_to(project.path / name)
    sent(project)
    there = sent(project)
    assert (os.readlink(there / "link"), (there / "link").read_text()) == (name, "text")
    assert ((there / "run").stat().st_mode & 0o777, (there / name).stat().st_mtime) == (0o750, 5)


def test_modes_come_from_git_where_the_file_system_has_none(project):
    project.write({"run": "#!/bin/sh", "plain": ""})
    (project.path / "run").chmod(0o755)
    (project.path / "link").symlink_to("plain")
    project.commit()
    # As Git for Windows checks them out.
    project.git("config", "core.fileMode", "false")
    project.git("config", "core.symlinks", "false")
    (project.path / "run").chmod(0o644)
    (project.path / "link").unlink()
    project.git("checkout", "link")
    assert not (project.path / "link").is_symlink()
    there = sent(project)
    assert [os.access(there / name, os.X_OK) for name in ("run", "plain")] == [True, False]
    assert os.readlink(there / "link") == "plain"


def test_a_mode_that_has_changed_only_in_gits_index_goes_to_a_kept_machine(project):
    project.write({"run": "#!/bin/sh", "plain": ""})
    project.commit()
    project.git("config", "core.fileMode", "false")
    before = stamps_of(tree_of(project))
    project.git("update-index", "--chmod=+x", "run")
    assert changes_since(before, stamps_of(tree_of(project))).to_send == ["run"]


def test_scripts_with_crlf_are_named(project):
    scripts = {"a.sh": b"true\r\n", "b.sh": b"true\n", "tool": b"#!/bin/sh\r\n"}
    for name, content in {**scripts, "module.py": b"#!/usr/bin/python\r\n"}.items():
        (project.path / name).write_bytes(content)
    (project.path / "tool").chmod(0o755)
    assert tree_of(project).scripts_with_crlf == ["a.sh", "tool"]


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
