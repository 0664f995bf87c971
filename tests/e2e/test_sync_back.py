"""Files that tests write come back into the working tree, with the real snapshot plugins."""

import shutil

import pytest

from tests.harness import LOGS, SSH, gate, reached
from tests.simulators.vast import Image

REMOTE = (*SSH, "--remote-gpu-check=")
WAYS = ["ssh", *(pytest.param(way, marks=pytest.mark.slow) for way in ("local", "launcher"))]
SNAPSHOTS = "--remote-gpu-sync-back=__snapshots__/"
SYRUPY = """
    from syrupy.extensions.single_file import SingleFileSnapshotExtension
    def test_changed(snapshot): assert snapshot == {value}
    def test_{name}(snapshot): assert snapshot == "{name}"
    def test_{name}_file(snapshot):
        assert snapshot.use_extension(SingleFileSnapshotExtension) == b"\\xff{name}"
"""
INLINE = """
    from inline_snapshot import snapshot
    def test_new(): assert 6 * 7 == snapshot()
    def test_wrong(): assert "gpu" == snapshot("cpu")
"""


@pytest.fixture
def image(images):
    return Image(images, packages=("pytest", "pip", "syrupy", "inline-snapshot"))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.suffix != ".pyc"}


def outdated_snapshots(project, args):
    """Returns what plain pytest makes of them with these arguments."""
    project.autoload_plugins()
    tests = project.path / "tests"
    for values in ({"value": 1, "name": "old"}, {"value": 2, "name": "new"}):
        project.write({f"tests/test_{n}.py": SYRUPY.format(**values) for n in "ab"})
        shutil.copytree(tests, project.base / values["name"])
        assert project.pytest(*args).code == 0
    expected = files_in(tests)
    shutil.rmtree(tests)
    shutil.copytree(project.base / "new", tests)
    return expected


@pytest.mark.parametrize("where", WAYS)
def test_syrupy_updates_and_deletes_as_in_plain_pytest(project, sim, where):
    expected = outdated_snapshots(project, ["--snapshot-update"])
    project.write({"pyproject.toml": "[tool.remotegpu]\nshards = 2"})
    args = (SNAPSHOTS, "--snapshot-update")
    if where == "launcher":
        result = project.remotegpu("run", *REMOTE[1:], *args)
    else:
        result = project.local(*args) if where == "local" else project.pytest(*REMOTE, *args)
    assert (result.code, files_in(project.path / "tests")) == (0, expected), result
    assert "4 unused snapshots deleted" in result.output
    assert "one worker runs all tests" in result.output
    assert ("2 files deleted here: tests/" in result.output) == (where != "local")


@pytest.mark.slow
def test_syrupy_on_several_machines_keeps_each_file_on_one(project, sim):
    project.autoload_plugins()
    body = """
        import pytest, time
        @pytest.mark.parametrize("n", range({}))
        def test_it(snapshot, n): assert snapshot == (time.sleep(0.5), n)
    """
    project.write({"tests/test_a.py": body.format(16), "tests/test_b.py": body.format(1)})
    result = project.pytest(*REMOTE, SNAPSHOTS, "--snapshot-update", "--remote-gpu-shards=2")
    assert (result.code, len(sim.instances)) == (0, 2), result
    assert sorted(files_in(project.path / "tests/__snapshots__")) == ["test_a.ambr", "test_b.ambr"]
    assert "17 snapshots passed" in project.pytest().output


@pytest.mark.parametrize("where", WAYS)
def test_inline_snapshots(project, sim, where):
    project.autoload_plugins()
    project.write({"tests/test_a.py": INLINE, "tests/test_b.py": INLINE})
    args = ("--remote-gpu-sync-back=test_*.py", "--inline-snapshot=create,fix")
    # The inline-snapshot that suits pytest 8.0 refuses -n before this plugin sees it.
    args += ("-n2",) if pytest.version_tuple >= (8, 3, 4) else ()
    if where == "launcher":
        result = project.remotegpu("run", *REMOTE[1:], *args)
    else:
        result = project.local(*args) if where == "local" else project.pytest(*REMOTE, *args)
    for name in "ab":
        text = (project.path / f"tests/test_{name}.py").read_text().replace("'", '"')
        assert ("snapshot(42)" in text, 'snapshot("gpu")' in text) == (True, True), result
    assert project.pytest().code == 0


def test_a_day_on_a_kept_machine(project, sim):
    held = project.base / "held"
    project.write(
        {".gitignore": "*.log", "gold/old.bin": "", "notes.txt": "mine"},
        test_it=f"""
        import pathlib, random, subprocess
        from os import environ
        def test_it():
            pathlib.Path("gold/new.bin").write_bytes(random.Random(0).randbytes(1_200_000))
            pathlib.Path("gold/old.bin").unlink()
            subprocess.call(["ln", "-sf", "../notes.txt", "gold/link"])
            pathlib.Path("debug.log").write_text("")
            pathlib.Path("notes.txt").write_text("mine" if environ.get("SAME") else "test")
            {gate(held)}
            assert 0
        """,
    )
    project.commit()
    options = (*REMOTE, "-xq", "--remote-gpu-keep=10m", "--remote-gpu-build=touch gold/built")
    held.touch()
    result = project.pytest(*options, "--remote-gpu-env=SAME=1", "--remote-gpu-artifacts=*.json")
    assert 'sync-back = ["/gold/new.bin", "/gold/old.bin"]' in result.output, result
    assert "No file came back for *.json in `artifacts`." in result.output
    assert project.git("status", "--short") == ""

    held.unlink()
    run = project.start(*options, "--remote-gpu-sync-back=gold", "--remote-gpu-sync-back=*.txt")
    run.wait_for(lambda: reached(held) == 2)
    project.write({"notes.txt": "edited"})
    held.touch()
    result = run.finish()
    assert (result.code, len(sim.instances)) == (1, 1), result
    sizes = {name: len(data) for name, data in files_in(project.path / "gold").items()}
    assert sizes == {"new.bin": 1_200_000}, result
    aside = "remote-gpu-artifacts/m0/notes.txt.remote"
    assert f"changed here since the run began. See {aside}" in result.output
    assert [(project.path / n).read_text() for n in ("notes.txt", aside)] == ["edited", "test"]


@pytest.mark.slow
def test_a_command_brings_its_files_back(project, sim):
    args = ("--link=ssh", "--check=", "--sync-back=*.pt", "--", "sh", "-c", "echo 1 > gold.pt")
    result = project.remotegpu("exec", *args)
    assert (result.code, (project.path / "gold.pt").read_text()) == (0, "1\n"), result


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((*LOGS, SNAPSHOTS), "`sync-back` needs a live link"),
        ((*SSH, "--remote-gpu-sync-back=../x"), "without `..`"),
        ((*SSH, "--remote-gpu-sync-back=a\\"), "`sync-back` has a pattern that cannot be read"),
    ],
)
def test_refused_before_renting(project, sim, args, words):
    project.write(test_it="def test_it(): pass")
    project.push()
    result = project.pytest(*args)
    assert (result.code, words in result.output, sim.instances) == (4, True, []), result
