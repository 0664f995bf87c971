"""`remotegpu bisect` on real repositories."""

import json
import signal

import pytest

from pytest_remotegpu.bisection.checkout import Checkout
from pytest_remotegpu.cli import main
from pytest_remotegpu.cli.selection import without_missing_files
from tests.harness import SCRIPTS, gate, reached
from tests.simulators.vast.market import make_offer

TEST = "def test_sum(): assert open('kernel.so').read() == 'sound'\ndef test_other(): pass"
# As with many a build tool, a binary that exists is taken to be up to date.
INSTALL = "--install=test ! -e broken && { test -e kernel.so || cp kernel.cu kernel.so; }"


def history(project, *changes):
    """A commit for each change, after one where the test passes. None deletes a file."""
    commits = []
    for number, files in enumerate([{"kernel.cu": "sound", "test_it.py": TEST}, *changes]):
        for name, text in {"notes": str(number), **files}.items():
            project.write({name: text}) if text is not None else (project.path / name).unlink()
        commits.append(project.commit(f"Change {number}"))
    return commits


def bisect(project, *args):
    return project.remotegpu("bisect", "--check=", *args)


def test_one_machine_finds_the_commit(project, sim):
    commits = history(project, {"broken": ""}, {"broken": None}, {"kernel.cu": "spoilt"})
    project.write({"kernel.cu": "my edit"})
    before = project.git("status", "--porcelain"), project.git("reflog")
    result = bisect(project, INSTALL, f"--good={commits[0]}", "--", "test_it.py", "-x")
    assert result.code == 0, result
    assert f"{commits[3]} is the first bad commit\n  Author:  Test\n" in result.output
    for text in ("Subject: Change 3", "test_it.py::test_sum", "'spoilt' == 'sound'"):
        assert text in result.output
    assert "Change 1\n  `install` failed" in result.output
    assert "4 steps on 1 machine" in result.output
    assert result.output.count("Rented a machine (RTX ") == 1
    assert (len(sim.instances), sim.billing()) == (1, [])
    assert before == (project.git("status", "--porcelain"), project.git("reflog"))
    assert not list(project.base.glob("tmp/remotegpu-*")) + list(project.base.rglob("machine.json"))


def test_without_offers_there_is_no_verdict(project, sim):
    commits = history(project, {}, {"kernel.cu": "spoilt"})
    result = bisect(project, "--good=HEAD~2", "--max-price=0.0001")
    assert result.code == 3, result
    assert "first bad" not in result.output
    assert f"2 commits:\n  {commits[1][:7]} Change 1 (Test)" in result.output


@pytest.mark.slow
def test_a_lost_machine_is_replaced_and_a_signal_ends_it_all(project, sim):
    first, second = project.base / "first", project.base / "second"
    waits = [{"conftest.py": gate(path)} for path in (first, second, second)]
    commits = history(project, *waits, {"conftest.py": None, "kernel.cu": "spoilt"})
    started = project.spawn(
        SCRIPTS / "remotegpu", "bisect", "--check=", INSTALL, f"--good={commits[1]}"
    )
    started.wait_for(lambda: reached(first))
    sim.vanish(sim.instances[0])
    first.touch()
    started.wait_for(lambda: reached(second))
    started.process.send_signal(signal.SIGINT)
    result = started.finish()
    assert (result.code, len(sim.instances), sim.billing()) == (2, 2, []), result
    assert "The machine was lost" in result.output
    assert "interrupted by SIGINT.\nStill in question: 3 commits" in result.output


@pytest.mark.slow
def test_the_budget_is_for_all_steps(project, sim):
    commits = history(project, *[{}] * 14, {"kernel.cu": "spoilt"})
    sim.offers[:] = [make_offer(1, dph_total=3.6, inet_down_cost=0, inet_up_cost=0)]
    result = bisect(
        project, INSTALL, f"--good={commits[0]}", "--max-price=9", "--budget=0.19", "--json"
    )
    found = json.loads(result.output[result.output.index("{\n") :])
    assert (result.code, sim.billing()) == (3, []), result
    assert found["findings"][0]["problem"] == "the budget of $0.19 is used up"
    assert 0 < found["steps"] < 6
    assert max(found["cost_usd"], sim.bill()) <= 0.19


@pytest.mark.slow
def test_on_this_computer_the_commit_is_imported_and_a_flake_is_rerun(project):
    flaked = project.base / "flaked"
    test = f"""
        import os, pathlib, lib
        def test():
            if lib.FLAKES and not os.path.exists({str(flaked)!r}):
                pathlib.Path({str(flaked)!r}).touch()
                raise OSError
            assert lib.SOUND
    """
    versions = [(True, False), (True, True), (False, False)]
    changes = [{"src/lib.py": f"SOUND, FLAKES = {each}", "test_it.py": test} for each in versions]
    commits = history(project, *changes)
    project.environment["PYTHONPATH"] = str(project.path / "src")
    result = bisect(project, "--provider=local", f"--good={commits[1]}")
    assert f"{commits[3]} is the first bad commit" in result.output, result
    assert flaked.exists()


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--good=nowhere"], "--good names 'nowhere', which is no commit"),
        (["--good=HEAD"], "must come before"),
        (["--good=HEAD", "--bad=HEAD~"], "must come before"),
        (["--good=HEAD~", "--provider=local", "--", "--remote-gpu-ref=main"], "Leave out `repo`"),
        (["--good=HEAD~", "--provider=local", "--root=.."], "outside the repository"),
    ],
)
def test_refusals(project, monkeypatch, capsys, args, reason):
    history(project, {})
    monkeypatch.chdir(project.path)
    assert main(["bisect", *args]) == 4
    assert reason in capsys.readouterr().err


@pytest.mark.slow
def test_an_option_that_pytest_refuses(project):
    history(project, {})
    result = bisect(project, "--provider=local", "--good=HEAD~", "--", "--bogus")
    assert result.code == 4, result
    assert "the bad end: unrecognized arguments: --bogus." in result.output
    assert "rootdir" not in result.output


def test_the_checkout_has_submodules_and_included_files(project, tmp_path):
    library = tmp_path / "library"
    project.git("init", "-q", library)
    for text in ("old", "new"):
        (library / "version").write_text(text)
        project.git("add", "-A", cwd=library)
        project.git("commit", "-qm", text, cwd=library)
    project.write({".gitignore": "data/", "data/big": "bytes", "stray": ""})
    (without,) = history(project)
    project.git("submodule", "add", "-q", library, "lib")
    new = project.commit()
    project.git("checkout", "-q", "HEAD~", cwd=project.path / "lib")
    old = project.commit()
    project.write({"untracked": ""})

    checkout = Checkout(project.path, tmp_path / "scratch")
    checkout.include(project.path, ["data/*"])
    for commit, version in ((new, ["new"]), (without, []), (old, ["old"])):
        checkout.switch_to(commit)
        assert [path.read_text() for path in checkout.path.glob("lib/version")] == version
        assert (checkout.path / "data/big").read_text() == "bytes"
        assert not (checkout.path / "untracked").exists()


@pytest.mark.parametrize(
    ("args", "kept"),
    [
        ("here.py gone.py::test -q", "here.py -q"),
        ("--ignore gone.py", "--ignore gone.py"),
        ("gone.py -k here.py", None),
    ],
)
def test_files_that_a_commit_lacks(tmp_path, args, kept):
    (tmp_path / "here.py").touch()
    assert without_missing_files(args.split(), tmp_path) == (kept and kept.split())
