"""The logs link: a pushed commit goes in, and the journal comes back through a log's tail."""

import json

import pytest

from tests.e2e.suites import passing
from tests.e2e.test_sharding import tally
from tests.harness import LOGS, gate, reached, slow_case


def midway(project):
    """A suite that pauses after its third test, and the count of its tests' runs."""
    source, notes = tally(project)
    held = project.base / "held"
    project.write(
        test_a=f"{source}def test_a(): note('a')\ndef test_b(): note('b')",
        test_b=f"{source}def test_c(): note('c')\ndef test_d(): {gate(held)}\n"
        "def test_e(): note('e')",
    )
    return held, notes


@pytest.mark.parametrize("fate", ["vanish", slow_case("outbid"), slow_case("go_offline")])
def test_a_lost_machine_repeats_no_finished_test(project, sim, fate):
    held, notes = midway(project)
    project.push()
    run = project.start(*LOGS, "-v")
    run.wait_for(lambda: "test_c PASSED" in run.output)
    getattr(sim, fate)(sim.instances[0])
    run.wait_for(lambda: len(sim.instances) == 2)
    held.touch()
    result = run.finish()
    assert (result.code, result.totals) == (0, {"passed": 5}), result
    assert [test["machine"] for test in result.report["tests"]] == ["m0"] * 3 + ["m1"] * 2
    assert notes()[:3] == ["a", "b", "c"]
    assert set(notes()[3:]) == {"e"}
    assert not sim.billing()


def test_a_restart_repeats_neither_tests_nor_the_install(project, sim):
    held, notes = midway(project)
    project.push()
    run = project.start(*LOGS, f"--remote-gpu-install=echo install >> {project.base / 'tally'}")
    run.wait_for(lambda: reached(held))
    sim.restart(sim.instances[0])
    run.wait_for(lambda: reached(held) == 2)
    held.touch()
    result = run.finish()
    assert (result.code, result.totals, len(sim.instances)) == (0, {"passed": 5}, 1), result
    assert notes() == ["install", "a", "b", "c", "e"]


def test_a_shard_that_never_reports_is_an_error(project, sim):
    held, _ = midway(project)
    project.push()
    run = project.start(*LOGS, "-v", "--remote-gpu-retries=0")
    run.wait_for(lambda: "test_c PASSED" in run.output)
    sim.vanish(sim.instances[0])
    result = run.finish()
    assert (result.code, result.totals) == (3, {"passed": 3, "error": 2}), result
    assert "ERROR test_b.py::test_e - not run" in result.output
    assert "vanished" in result.cases[-1][2][0][1]
    assert not held.exists()


def test_one_shard_fails_and_the_other_counts(project, sim):
    project.write(passing(2))
    project.push()
    sim.inject("boot_error", skip=1, times=None)
    result = project.pytest(*LOGS, "--remote-gpu-shards=2", "--remote-gpu-retries=1")
    assert (result.code, result.totals) == (3, {"passed": 2, "error": 2}), result


def test_credit_running_out_mid_run(project, sim):
    midway(project)
    project.push()
    run = project.start(*LOGS, "-v")
    run.wait_for(lambda: "test_c PASSED" in run.output)
    sim.run_out_of_credit()
    result = run.finish()
    assert (result.code, result.totals) == (3, {"passed": 3, "error": 2}), result
    assert "credit" in result.output
    assert not sim.billing()


@pytest.mark.slow
def test_many_failures_through_bad_snapshots(project, sim):
    project.write(
        test_a="""
        import base64, random, pytest
        @pytest.mark.parametrize("n", range(300))
        def test_a(n):
            print(base64.b85encode(random.Random(n).randbytes(2400)).decode())
            pytest.fail("no", pytrace=False)
        """
    )
    project.push()
    for skip, variant in enumerate(("older", "torn", "noise", "reused_url", "flood")):
        sim.inject("log_stale", variant=variant, skip=skip + 2, times=2)
    plain, result = project.pytest(), project.pytest(*LOGS)
    assert (result.code, result.totals) == (1, {"failed": 300}), result
    assert result.summary == plain.summary
    assert sim.instances[0].log.count("\n") > 2000


@pytest.mark.slow
def test_a_hundred_thousand_passes(project, sim):
    # pytest itself would take minutes over these, so the conftest reports them without running.
    project.write(
        conftest="""
        import pytest
        class Quick(pytest.Item):
            def runtest(self): pass
        class Many(pytest.File):
            def collect(self):
                return [Quick.from_parent(self, name=f"test[{n}]") for n in range(100_000)]
        def pytest_collect_file(file_path, parent):
            return Many.from_parent(parent, path=file_path) if file_path.name == "many" else None
        def pytest_runtest_protocol(item):
            for when in ("setup", "call", "teardown"):
                report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, when)
                item.config.hook.pytest_runtest_logreport(report=report)
            return True
        """
    )
    project.write({"many": ""})
    project.push()
    result = project.spawn("pytest", *project.load, *LOGS, "-q", "-p", "no:logging").finish()
    assert (result.code, len(result.outcomes), result.totals["passed"]) == (0, 100_000, 100_000)


@pytest.mark.slow
def test_the_request_for_two_thousand_files_fits(project, sim):
    words = ("attention", "rotary", "fused_norm", "quantize", "dispatch", "backward", "kernel")
    names = [f"tests/{words[n % 7]}/test_{words[n % 5]}_{n * 7919 % 10007}.py" for n in range(2000)]
    project.write({name: "def test(): pass\n" + "#" * (n % 300) for n, name in enumerate(names)})
    project.push()
    sim.inject("boot_error", variant="manifest_unknown", times=None)
    for args in ([], names):
        project.pytest(*LOGS, "--remote-gpu-shards=4", *args)
    assert len(sim.calls("create")) >= 2
    assert {call.status for call in sim.calls("create")} == {200}


def test_the_exact_commit_is_tested(project, sim):
    project.write(test_a="def test_old(): pass")
    project.push()
    project.git("tag", "-a", "-m", "One", "v1")
    project.git("push", "-q", "origin", "v1")
    project.write(test_a="def test_new(): pass")
    project.push()
    project.write(test_a="def test_uncommitted(): pass")
    result = project.pytest("--remote-gpu", "--remote-gpu-ref=v1")
    assert result.outcomes == {"test_a.py::test_old": "passed"}, result
    assert result.report["job"]["commit"] == project.git("rev-parse", "v1^{commit}")


def test_work_that_is_not_pushed_is_refused(project, sim):
    project.write(passing(1))
    project.commit()
    assert "has no git remote" in project.pytest(*LOGS).output
    project.push()
    project.write(test_new="def test_new(): assert 0")
    result = project.pytest(*LOGS)
    assert (result.code, "uncommitted work: test_new.py" in result.output) == (4, True), result
    project.commit()
    result = project.pytest(*LOGS)
    assert (result.code, "is not pushed" in result.output) == (4, True), result
    assert "no branch, tag or commit" in project.pytest(*LOGS, "--remote-gpu-ref=nope").output
    assert not sim.instances


def test_a_github_merge_commit(project, sim):
    project.write(passing(1))
    project.push()
    project.write(test_merged="def test_merged(): pass")
    sha = project.commit()
    project.git("push", "-q", "origin", "HEAD:refs/pull/7/merge")
    project.git("remote", "remove", "origin")
    event = project.base / "event.json"
    event.write_text(json.dumps({"pull_request": {"head": None}}))
    github = {
        "GITHUB_SERVER_URL": project.base.as_uri(),
        "GITHUB_REPOSITORY": "origin.git",
        "GITHUB_SHA": sha,
        "GITHUB_EVENT_PATH": str(event),
    }
    assert project.pytest(*LOGS, env=github).totals == {"passed": 3}
