"""Runs with a baseline, and saved jobs run again."""

import json

import pytest

from tests.harness import SSH, slow_case
from tests.results.samples import entry, report, save
from tests.simulators.vast.market import make_offer

SUITE = """
    import pytest

    @pytest.fixture
    def spoiled():
        yield
        raise OSError

    def test_known(spoiled): assert False
    def test_fixed(): pass
    def test_fine(): pass
"""
BASELINE = "--remote-gpu-baseline=../baseline"


@pytest.fixture
def known(project):
    project.write(test_a=SUITE)
    outcomes = {"known": "failed", "fixed": "failed", "fine": "passed", "deleted": "passed"}
    tests = [entry(f"test_a.py::test_{name}", word) for name, word in outcomes.items()]
    tests[0]["failure_kinds"] = ["call", "teardown"]
    save(project.base / "baseline", report(*tests, entry("test_b.py", "error")))
    return project


def listed(result, name):
    return [each["nodeid"] for each in result.report["regressions"][name]]


def test_known_failures_stay_failures_and_the_run_passes(known):
    result = known.local(BASELINE)
    assert result.code == result.report["exit_code"] == 0, result
    assert result.suite.failures == 1
    assert "FAILED test_a.py::test_known" in result.output
    assert "Still failing (1)" in result.output
    assert listed(result, "fixed") == ["test_a.py::test_fixed"]
    assert listed(result, "gone") == ["test_a.py::test_deleted", "test_b.py"]
    assert [each["nodeid"] for each in result.report["tests"] if each.get("known")] == listed(
        result, "still_failing"
    )


def test_a_new_failure_against_plain_junit(project):
    project.write(test_a=SUITE)
    junit = project.pytest().folder / "junit.xml"
    project.write(test_a=SUITE.replace("fine(): pass", "fine(): 1 / 0"))
    result = project.local(f"--remote-gpu-baseline={junit}", "-k", "not fixed")
    assert result.code == 1, result
    assert listed(result, "new_failures") == ["test_a.py::test_fine"]
    assert listed(result, "still_failing") == ["test_a.py::test_known"]
    assert not listed(result, "gone")


@pytest.mark.slow
def test_new_failures_are_tried_on_another_host(project, sim):
    first_home = project.base / "first-home"
    suite = f"""
        import os, pathlib
        home, first = pathlib.Path.home(), pathlib.Path({str(first_home)!r})
        if not first.exists():
            first.write_text(str(home))
        def test_known(): assert 0
        def test_broken(): assert 0
        def test_host(): assert first.read_text() != str(home)
        def test_flaky():
            has_run = (home / "ran").exists()
            (home / "ran").touch()
            assert has_run
    """
    project.write(test_a=suite)
    save(project.base / "baseline", report(entry("test_a.py::test_known", "failed")))
    sim.offers[:] = [make_offer(1), make_offer(2)]
    result = project.pytest(*SSH, BASELINE, "--remote-gpu-check=", "--remote-gpu-shards=1")
    assert (result.code, result.totals, result.report["problems"]) == (1, {"failed": 4}, []), result
    found = result.report["regressions"]["new_failures"]
    assert {each["nodeid"][16:]: each["diagnosis"] for each in found} == {
        "broken": "everywhere",
        "host": "host",
        "flaky": "flaky",
    }
    assert "rechecks" not in result.tests["test_known"]
    assert "only on this host" in result.output
    assert (len(sim.instances), sim.billing(), result.suite.tests) == (2, [], 4)


SUBTESTS = """
    import os, unittest
    class Test(unittest.TestCase):
        def test(self):
            for name in "ab":
                with self.subTest(name):
                    assert name not in os.environ["FAILING"]
"""


@pytest.mark.slow
@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 reports each subtest")
def test_a_known_subtest_excuses_no_other(project):
    project.write(test_a=SUBTESTS)
    baseline = f"--remote-gpu-baseline={project.local('--remote-gpu-env=FAILING=a').folder}"
    for failing, code in (("a", 0), ("ab", 1)):
        result = project.local(f"{baseline}/report.json", f"--remote-gpu-env=FAILING={failing}")
        assert result.code == code, result
    assert "failed (new: subtest)" in result.output


LAST_TEST_FAILS = """
    import os, pytest

    @pytest.fixture(scope="session", autouse=True)
    def device():
        yield
        assert os.environ["NOW"] != "teardown"

    def test_first(): pass
    def test_last():
        if os.environ["NOW"] == "crash":
            os.abort()
        assert False
"""


def test_a_known_failure_excuses_no_other_kind(project):
    project.write(test_a=LAST_TEST_FAILS)
    first = project.local("--remote-gpu-env=NOW=call")
    for kind, file in (("teardown", "report.json"), ("crash", "junit.xml")):
        baseline = f"--remote-gpu-baseline={first.folder / file}"
        result = project.local(baseline, f"--remote-gpu-env=NOW={kind}")
        assert result.code == 1, result
        assert f"failed (new: {kind})" in result.output


CRASH_AT_EXIT = "import atexit, os\ndef test_b(): atexit.register(os.abort)"
COVERAGE = ("-p", "pytest_cov.plugin", "--cov=.", "--cov-fail-under=100", "--no-cov-on-fail")
WARNS = "import warnings\ndef test_b(): warnings.warn('old')"
TOO_MANY_WARNINGS = getattr(pytest.ExitCode, "MAX_WARNINGS_ERROR", 4)


@pytest.mark.parametrize(
    ("other_file", "args", "code", "says"),
    [
        ("", ["-x"], 3, "Known failures stopped the run"),
        ("import absent", [], 2, "never excuses"),
        slow_case("import absent", ["--continue-on-collection-errors"], 1, "never excuses"),
        (CRASH_AT_EXIT, [], 1, "after its last test"),
        slow_case("def unused():\n    pass", COVERAGE, 1, "Coverage failure"),
        slow_case(WARNS, ["--max-warnings=0"], TOO_MANY_WARNINGS, "warnings"),
    ],
    ids=["-x", "collection", "continued", "crash at exit", "coverage", "warnings"],
)
def test_a_baseline_excuses_nothing_else(known, other_file, args, code, says):
    known.write(test_b=other_file)
    result = known.local(BASELINE, *args)
    assert result.code == code, result
    assert says in result.output


def test_a_run_with_only_known_failures_can_still_be_incomplete(known):
    dies = "import os\ndef test_b(): os.kill(int(open('agent.pid').read()), 9); os.abort()"
    known.write(test_b=dies)
    alone = ("--remote-gpu-shards=1", "--remote-gpu-retries=0")
    result = known.local(BASELINE, *alone, "--remote-gpu-install=echo $PPID > agent.pid")
    assert result.code == 3, result
    assert listed(result, "still_failing") == ["test_a.py::test_known"]


def test_a_damaged_baseline_is_refused_before_renting(project):
    save(project.base / "baseline", "<testsuites>")
    result = project.local(BASELINE)
    assert (result.code, result.report["machines"]) == (4, []), result


def test_rerunning_the_failed_tests_of_a_saved_job(project):
    needs = "import os\ndef test_env(): assert os.environ['A'] == 'b, c' and {}"
    project.write({"sub/tests/test_a.py": SUITE, "sub/tests/test_b.py": needs.format(False)})
    project.commit()
    first = project.local(
        "tests", "-k", "not known", "--remote-gpu-env=A=b, c", BASELINE, cwd="sub"
    )
    assert first.code == 1, first
    assert "does not exist, so every failure is new" in first.output
    saved = first.folder / "report.json"
    project.write({"sub/tests/test_b.py": needs.format(True)})
    again = project.remotegpu("rerun", saved, "--failed")
    assert (again.code, again.outcomes) == (0, {"tests/test_b.py::test_env": "passed"}), again
    assert "The code has changed" in again.output

    # The same job, as anyone could have edited it.
    foreign = json.loads(saved.read_text())
    foreign["job"]["settings"]["install"] = "touch installed"
    refused = project.remotegpu("rerun", save(saved, foreign))
    assert refused.code == 4, refused
    assert "THIS computer" in refused.output
    assert "install: 'touch installed'" in refused.output
    assert not list(project.path.rglob("installed"))
