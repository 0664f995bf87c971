"""What a machine says of its files, against a real working tree."""

import hashlib
import os

import pytest

from pytest_remotegpu.core.model import Variant
from pytest_remotegpu.core.outputs import Origin
from pytest_remotegpu.core.records import Artifact, Change, Changes, FilePart
from pytest_remotegpu.engine.artifacts import Artifacts
from pytest_remotegpu.engine.events import Ended
from pytest_remotegpu.engine.sync_back import SyncBack, SyncResult
from pytest_remotegpu.frontend.run.returned_files import file_notices, patterns_for
from pytest_remotegpu.project.worktree import find_work_tree, rules_of
from pytest_remotegpu.protocol.files import matches
from pytest_remotegpu.settings import load_settings, tomllib


class Desk:
    def __init__(self, project, *patterns):
        self.root = project.path
        tree = find_work_tree(load_settings(None, {}, None), self.root, lambda path: False)
        self.sync = SyncBack(tree, patterns, lambda name: name.endswith("junit.xml"))
        self.artifacts = Artifacts(self.root)

    def hears(self, machine, files, model=""):
        """Text is a file's content, and None its deletion."""
        for name, text in files.items():
            if text is not None:
                self.take(machine, FilePart(name, 0, text.encode()), model)
            change = Change(name, "deleted" if text is None else "sent", "")
            self.take(machine, Changes((change,)), model)

    def take(self, machine, record, model=""):
        self.sync.take(Origin(machine, "", Variant(model), 0), record)

    def finish(self, models=("",), is_complete=True):
        try:
            return self.sync.finish([*map(Variant, models)], is_complete, self.artifacts)
        finally:
            self.sync.close()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def reasons(result):
    return {each.name: each.reason for each in result.refused}


def test_created_changed_and_deleted(project):
    project.write({"gold/run.sh": "1", "gold/gone": "1", "gold/same": "1", "gold/not": "1"})
    (project.path / "gold/run.sh").chmod(0o750)
    os.link(project.path / "gold/run.sh", project.base / "hard link")
    desk = Desk(project, "gold/", "!not")
    desk.hears("m0", {"gold/run.sh": "2", "gold/gone": None, "gold/same": "1", "gold/not": "2"})
    desk.hears("m1", {"gold/run.sh": "2", "gold/a/né": "", "gold/junit.xml": "", "other": "2"})
    assert desk.finish() == SyncResult(
        ("gold/a/né",), ("gold/run.sh",), ("gold/gone",), (), ("gold/not", "other")
    )
    expected = {"run.sh": b"2", "same": b"1", "not": b"1", "a/né": b""}
    assert contents(project.path / "gold") == expected
    assert not (project.path / "other").exists()
    assert (project.path / "gold/run.sh").stat().st_mode & 0o777 == 0o750
    assert not (project.path / "gold/a/né").stat().st_mode & 0o111
    assert (project.base / "hard link").read_text() == "1"


def test_nothing_of_the_users_is_lost(project):
    names = ("edited", "removed", "edited too", "split", "split too", "saved again", "agreed")
    project.write({**dict.fromkeys((*names, "ignored"), "old"), ".gitignore": "ignored"})
    desk = Desk(project, "*")
    project.write(dict.fromkeys(("edited", "edited too", "added"), "mine"))
    project.write({"saved again": "old", "agreed": "new"})
    (project.path / "removed").unlink()
    before = contents(project.path)
    desk.hears("m0", {**dict.fromkeys((*names, "added", "ignored"), "new"), "edited too": None})
    desk.hears("m1", {"split": "other", "split too": None})
    result = desk.finish()
    meanwhile = ("edited", "removed", "edited too")
    assert reasons(result) == {
        **dict.fromkeys(meanwhile, "it has changed here since the run began"),
        **dict.fromkeys(("split", "split too"), "the machines disagree on it"),
        **dict.fromkeys(
            ("ignored", "added"), "yours was not uploaded, so the tests have not seen it"
        ),
    }
    aside = ("edited", "removed", "added", "ignored", "split", "split too")
    assert contents(project.path) == {
        **before,
        "saved again": b"new",
        **{f"remote-gpu-artifacts/m0/{name}.remote": b"new" for name in aside},
        "remote-gpu-artifacts/m1/split.remote": b"other",
    }


def test_every_model_of_a_matrix_must_agree(project):
    project.write({"one": "old", "both": "old"})
    desk = Desk(project, "*")
    desk.hears("m0", {"one": "new", "both": "new"}, "A100")
    desk.hears("m1", {"both": "new"}, "4090")
    result = desk.finish(("A100", "4090"))
    assert (result.changed, [*reasons(result)]) == (("both",), ["one"])


def test_a_run_that_was_cut_short_changes_nothing(project):
    desk = Desk(project, "*")
    desk.hears("m0", {"new": "text"})
    assert reasons(desk.finish(is_complete=False)) == {"new": "the run was cut short"}
    assert not (project.path / "new").exists()


def test_only_whole_files_are_written(project):
    desk = Desk(project, "*")
    for name, offsets in {"whole": (0, 2), "gap": (0, 3), "unfinished": (0,), "late": (2,)}.items():
        for offset in offsets:
            desk.take("m0", FilePart(name, offset, b"ab"))
    changes = [Change(name, "sent", "") for name in ("whole", "gap", "late")]
    desk.take("m0", Changes((*changes, Change("large", "written", ""))))
    result = desk.finish()
    assert (result.created, [*reasons(result)]) == (("whole",), ["gap", "large", "late"])
    assert (project.path / "whole").read_text() == "abab"


def test_no_link_is_followed_and_git_is_left_alone(project):
    project.write({"inside/file": "old", "../outside/file": "old"})
    project.commit()
    links = {"out": "../outside", "in": "inside", "file": "../outside/file", "loose": "../none"}
    for name, target in {**links, "history": ".git", "loop": "loop"}.items():
        (project.path / name).symlink_to(target)
    desk, before = Desk(project, "*"), contents(project.base)
    names = ["out/file", "out/new/file", "in/file", "file", "loose", "history/config", "loop/a"]
    folders = (
        ".git",
        ".GIT",
        ".git. ",
        "GIT~1",
        ".g\u200cit",
        ".git::$INDEX_ALLOCATION",
        "a\\.git",
    )
    names += [f"{above}{folder}/hooks/pre-commit" for folder in folders for above in ("", "sub/")]
    names += ["sub/.git", "inside", "inside/file/below", "\x1b[2J", "\ud800", "x" * 300]
    desk.hears("m0", dict.fromkeys(names, "new"))
    desk.hears("m1", {"out/file": None, ".git/HEAD": None})
    result = desk.finish()
    assert sorted(reasons(result)) == sorted(names)
    after = contents(project.base)
    assert {name: after[name] for name in before} == before
    for name in after.keys() - before.keys():
        assert name.startswith("project/remote-gpu-artifacts/m0/")
        assert name.endswith(".remote")
        assert ".git" not in name.lower()


def test_a_repository_whose_folder_has_another_name(project):
    project.git("init", "-q", "--separate-git-dir=store")
    desk = Desk(project, "*")
    desk.hears("m0", {"store/hooks/pre-commit": "new"})
    assert [*reasons(desk.finish())] == ["store/hooks/pre-commit"]


@pytest.mark.parametrize("in_git", [True, False])
def test_what_is_named_without_the_setting(project, in_git):
    project.write({".gitignore": "*.log", "same": "1", "other": "1", "gone": "1"})
    if in_git:
        project.write({"sub/.gitignore": "*.tmp"})
        project.git("init", "-q", cwd=project.path / "sub")
        project.git("init", "-q")
    desk, digest = Desk(project), hashlib.sha256(b"1").hexdigest()
    desk.artifacts.write("m0", Artifact("profile", 0, b""))
    written = ("new", ":(new", "a.log", "profile", "junit.xml", "sub/a.tmp", "sub/b")
    changes = [Change(name, "written", "") for name in written]
    changes += [Change("same", "written", digest), Change("other", "written", "0" * 64)]
    changes += [Change("gone", "deleted", ""), Change("built", "deleted", "")]
    desk.take("m0", Changes(tuple(changes)))
    expected = {":(new", "gone", "new", "other", "sub/b"} | (set() if in_git else {"sub/a.tmp"})
    assert set(desk.finish().left_behind) == expected


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["a/__snapshots__/t.ambr", "b/__snapshots__/t/x.png"], ["__snapshots__/"]),
        (["gold/1.pt", "gold/2.pt", "gold/3.pt", "top"], ["/gold/*.pt", "/top"]),
        (["t/a.py", "t/b.py", "t/c.py"], ["/t/a.py", "/t/b.py", "/t/c.py"]),
        (['t[1] "*".npy'], ['/t\\[1\\] "\\*".npy']),
    ],
)
def test_the_line_to_add_matches_the_files(tmp_path, names, patterns):
    assert patterns_for(names) == patterns
    ended = Ended(None, synced=SyncResult(left_behind=tuple(names)))
    (notice,) = file_notices(ended, tmp_path, tmp_path, ["had"])
    setting = tomllib.loads(notice.text.splitlines()[-1])["sync-back"]
    assert setting == ["had", *patterns]
    assert all(matches(rules_of(setting, ""), name) for name in names)


def test_artifacts_that_match_nothing(tmp_path):
    artifacts = Artifacts(tmp_path)
    for name in ("out/deep/trace.json", "top.log", "sub/a.txt"):
        artifacts.write("m0", Artifact(name, 0, b""))
    matching = ["out", "./out/", "out/**/*.json", "**/*.log", "*/deep", "**/deep/**/*.json", "."]
    others = ("logs", "*.txt", "out/*.json")
    assert artifacts.unmatched([*matching, *others]) == others
