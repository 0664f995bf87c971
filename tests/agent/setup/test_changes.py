import os

from pytest_remotegpu.agent.setup.changes import differences, folders_above, scan


def test_what_was_created_changed_and_deleted(project):
    top = project.path
    project.write({"same": "", "edited": "1", "old/gone": "", "../outside/file": ""})
    before, edited = scan(str(top)), (top / "edited").stat()
    project.write({"edited": "22", "new/file": "", ".git/HEAD": "", "env/pyvenv.cfg": ""})
    os.utime(top / "edited", ns=(edited.st_atime_ns, edited.st_mtime_ns))
    (top / "old/gone").unlink()
    (top / "link").symlink_to("../outside")
    found = {"edited", "old/gone", "new", "new/file", "link", ".git", "env"}
    assert differences(before, scan(str(top))) == found
    assert differences(before, scan(str(top), {"env"})) == found | {"env/pyvenv.cfg"}


def test_folders_above():
    assert folders_above(["top", "a/b/c", "a/d/e"]) == {"a", "a/b", "a/d"}
