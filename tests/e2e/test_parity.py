"""The terminal, JUnit and the exit code are those of a plain run."""

import re
import shutil
import sys
import textwrap

import pytest

from tests.e2e.suites import MIXED
from tests.harness import LOCAL, slow_case

HAS_SUBTESTS = pytest.version_tuple >= (9,)


def assert_same(project, *args, **options):
    cache, saved = project.path / ".pytest_cache", project.base / "cache"
    shutil.rmtree(saved, ignore_errors=True)
    if cache.exists():
        shutil.copytree(cache, saved)
    plain = project.pytest(*args, **options)
    shutil.rmtree(cache, ignore_errors=True)
    if saved.exists():
        shutil.copytree(saved, cache)
    remote = project.local(*args, **options)
    assert remote.text == plain.text
    assert remote.code == plain.code
    assert remote.cases == plain.cases
    return remote


@pytest.mark.parametrize(
    "args",
    [
        "",
        "-v -ra",
        slow_case("-q -rA"),
        "-vv --showlocals --tb=short",
        slow_case("--tb=line"),
        slow_case("--tb=no -rsxX"),
        "-k method",
        slow_case("-m gpu"),
        "-k nothing_matches",
        "-x",
        slow_case("--maxfail=3"),
        "--deselect tests/test_outcomes.py::test_fail --ignore tests/deep",
        "--co",
        "--co -q",
        slow_case("--co -v -k pass"),
        "tests/deep/test_cases.py::TestClass tests/test_outcomes.py::test_pass",
        "tests/deep/test_cases.py::test_ids[a::b] -v",
        slow_case("-W error::DeprecationWarning --runxfail --show-capture=stderr"),
        "-p no:cacheprovider -o junit_family=xunit1",
    ],
)
def test_options(project, args):
    project.write(MIXED)
    assert_same(project, *args.split())


def test_tracebacks_are_coloured_but_junit_is_not(project):
    project.write(test_a="def test_a():\n    raise ValueError('why')")
    plain, remote = project.pytest("--color=yes"), project.local("--color=yes")
    traceback = plain.output[plain.output.index("___") : plain.output.index("generated xml")]
    assert "\x1b[" in traceback
    assert traceback.rpartition("\n")[0] in remote.output
    assert "x1B" not in (remote.folder / "junit.xml").read_text()


def test_from_a_subfolder(project):
    project.write(MIXED)
    assert_same(project, "-ra", cwd="tests/deep")
    assert_same(project, "-ra", "../test_outcomes.py", cwd="tests/deep")


def test_one_process_for_all_files(project):
    project.write(MIXED)
    assert_same(project, "-v", "-ra", "--remote-gpu-isolate=none")


def test_several_machines_give_the_same_summary(project):
    project.write(MIXED)
    plain, remote = project.pytest("-ra"), project.local("-ra", "--remote-gpu-shards=3")
    assert "FAILURES" in plain.summary
    assert (remote.code, remote.summary, remote.cases) == (plain.code, plain.summary, plain.cases)


@pytest.mark.parametrize("args", ["--lf", "--ff", "--lf -k pass", "--lf tests/test_outcomes.py"])
def test_last_failed(project, args):
    project.write(MIXED)
    project.local()
    assert_same(project, "-v", *args.split())


def test_last_failed_within_a_class_and_with_no_failures(project):
    project.write(test_a="class TestA:\n def test_a(self): assert 0\n def test_b(self): pass")
    project.write(test_b="def test_c(): pass")
    assert_same(project, "--lf", "--lfnf=none")
    assert_same(project, "--lf")
    assert assert_same(project, "--lf").totals == {"failed": 1}


def test_a_mended_file_leaves_the_last_failures(project):
    project.write(test_a="syntax error", test_b="def test_b(): pass")
    project.local()
    project.write(test_a="def test_a(): pass")
    assert assert_same(project, "--lf").totals == {"passed": 1}
    assert assert_same(project, "--lf").totals == {"passed": 2}


@pytest.mark.parametrize("args", ["", "-x", "--continue-on-collection-errors", "--co -q"])
@pytest.mark.parametrize("broken", ["test_a.py", "test_c.py", "sub/conftest.py"])
def test_collection_errors(project, args, broken):
    project.write(test_b="def test_b(): pass")
    project.write({broken: "import no_such_module", "sub/test_d.py": "def test_d(): pass"})
    assert_same(project, "--tb=no", *args.split())


def test_doctests_and_missing_fixtures(project):
    project.write(
        library='''
        def double(x):
            """
            >>> double(2)
            5
            """
            return 2 * x
        ''',
        test_a='"""\n>>> 1\n1\n"""\ndef test_a(no_such_fixture): pass',
    )
    plain, remote = project.pytest("--doctest-modules"), project.local("--doctest-modules")
    assert remote.totals == {"failed": 1, "passed": 1, "error": 1}
    assert remote.text == plain.text


@pytest.mark.parametrize("args", ["-ra", "-v"])
def test_subtests_and_odd_values(project, args):
    project.write(
        test_a="""
        import enum, unittest

        class Device(enum.Enum):
            GPU = 1

        class TestOld(unittest.TestCase):
            def test_sub(self):
                for i in range(3):
                    with self.subTest("case", i=i, device=Device.GPU):
                        self.assertNotEqual(i, 1)

        def test_properties(record_property):
            record_property("table", {(1, 2): object})
            record_property("speed", float("nan"))
        """
    )
    if HAS_SUBTESTS:
        project.write(test_b="def test_new(subtests):\n with subtests.test(i=1): assert 0")
    plain, remote = project.pytest(args), project.local(args)
    assert (remote.code, remote.cases) == (plain.code, plain.cases)
    assert remote.text.splitlines()[-8:] == plain.text.splitlines()[-8:]
    (case,) = (case for case in remote.suite if case.name == "test_properties")
    properties = {each.get("name"): each.get("value") for each in case._elem.iter("property")}
    expected = {"table": "{(1, 2): <class 'object'>}", "speed": "nan", "machine": "m0"}
    assert properties.items() >= expected.items()
    assert "gpu" in properties


def test_what_a_conftest_decides(project):
    project.write(
        {"cases.yaml": "", "test_ignored.py": "raise SystemExit('imported')"},
        test_a="def test_a(request): assert request.config.getoption('device') == 'cuda'",
        conftest="""
        import pytest

        collect_ignore = ["test_ignored.py"]

        class Check(pytest.Item):
            def runtest(self): pass

        class Yaml(pytest.File):
            def collect(self):
                yield Check.from_parent(self, name="case")

        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".yaml":
                return Yaml.from_parent(parent, path=file_path)

        def pytest_addoption(parser):
            parser.addoption("--device")
            parser.addini("cards", "")

        def pytest_report_header():
            return "device: cuda"

        def pytest_report_teststatus(report):
            if report.when == "call" and report.passed:
                return "passed", "+", "GOOD"
        """,
    )
    project.write({"pytest.ini": "[pytest]\ncards = 2\naddopts = --strict-config -v"})
    plain, remote = project.pytest("--device", "cuda"), project.local("--device", "cuda")
    assert remote.outcomes == {"cases.yaml::case": "passed", "test_a.py::test_a": "passed"}
    assert sorted(remote.text.splitlines()) == sorted(plain.text.splitlines())


def test_nothing_of_the_project_is_imported_here(project):
    log = project.base / "imports"
    note = f"import os; open({str(log)!r}, 'a').write(f'{{os.getpid()}} ')\n"
    project.write(conftest=note, test_a=note + "def test_a(): import requests", requests=note)
    project.write({"pytest.ini": "[pytest]\npythonpath = ."})
    run = project.spawn(sys.executable, "-m", "pytest", *project.load, *LOCAL)
    assert run.finish().totals == {"passed": 1}
    assert log.read_text()
    assert str(run.process.pid) not in log.read_text().split()


def test_the_current_folder_is_importable_only_under_python_m(project):
    project.write({"library.py": "", "tests/test_a.py": "import library\ndef test_a(): pass"})
    assert project.local().code == 2
    assert project.spawn(sys.executable, "-m", "pytest", *project.load, *LOCAL).finish().code == 0


def test_settings_in_addopts(project):
    project.autoload_plugins()
    addopts = "--remote-gpu --remote-gpu-provider local -n 2 --junitxml=out.xml -k good"
    project.write({"pytest.ini": f"[pytest]\naddopts = {addopts}"})
    project.write(test_a="def test_good(): pass\ndef test_bad(): assert 0")
    result = project.pytest(env={"PYTEST_ADDOPTS": "--remote-gpu-shards 1 -v"})
    assert (result.code, result.outcomes) == (0, {"test_a.py::test_good": "passed"}), result
    assert "[gw0]" not in result.output


def test_durations(project):
    project.write(test_a="import time\ndef test_slow(): time.sleep(0.2)\ndef test_quick(): pass")
    result = project.local("--durations=1")
    assert re.search(r"slowest 1 durations =+\n\d\.\d\ds call +test_a.py::test_slow", result.output)


@pytest.mark.parametrize("call", ['pytest.exit("why")', 'pytest.exit("why", returncode=7)'])
def test_pytest_exit(project, call):
    project.write(test_a=f"import pytest\ndef test_a(): pass\ndef test_b(): {call}")
    plain, remote = project.pytest(), project.local()
    assert (remote.code, remote.totals) == (plain.code, {"passed": 1})
    assert remote.text.splitlines()[-2:] == plain.text.splitlines()[-2:]


@pytest.mark.parametrize("isolate", ["none", "file"])
def test_a_named_test_in_a_file_that_cannot_be_imported(project, isolate):
    project.write(test_a="import no_such_module")
    plain = project.pytest("test_a.py::test_a")
    remote = project.local("test_a.py::test_a", f"--remote-gpu-isolate={isolate}")
    assert (remote.code, remote.cases) == (plain.code, plain.cases), remote
    assert remote.output.count("No module named 'no_such_module'") == 1


@pytest.mark.parametrize(
    ("files", "args", "words"),
    [
        ({}, ["--no-such-option"], "unrecognized arguments: --no-such-option"),
        ({}, ["test_a.py::test_missing"], "not found"),
        ({}, ["-m", "("], "Wrong expression"),
        ({"conftest.py": "import no_such_module"}, [], "No module named 'no_such_module'"),
    ],
)
def test_usage_errors_of_the_machine(project, files, args, words):
    project.write(files, test_a="def test_a(): pass")
    result = project.local(*args)
    assert (result.code, result.report["exit_code"]) == (4, 4), result
    assert words in result.output


def test_an_internal_error_on_the_machine(project):
    project.write(conftest="def pytest_runtest_logstart(): 1 / 0", test_a="def test_a(): pass")
    result = project.local()
    assert (result.code, result.totals) == (3, {"error": 1}), result
    assert "ZeroDivisionError" in result.output


def test_a_conftest_may_change_the_exit_code(project):
    project.write(conftest="def pytest_sessionfinish(session): session.exitstatus = 9")
    assert project.local().code == 9
    project.write(test_a="def test_a(): pass")
    assert project.local().code == 9


def test_summaries_and_suite_properties_of_remote_plugins(project):
    project.write(
        conftest="def pytest_terminal_summary(terminalreporter): terminalreporter.line('peak: 3')",
        test_a="def test_a(record_testsuite_property): record_testsuite_property('cuda', 12)",
        test_b="def test_b(record_testsuite_property): record_testsuite_property('cuda', 12)",
    )
    plain, result = project.pytest(), project.local()
    assert result.output.count("peak: 3") == 1
    ours, theirs = ([(p.name, p.value) for p in run.suite.properties()] for run in (result, plain))
    assert ours == theirs == [("cuda", "12")] * 2


@pytest.mark.parametrize("launcher", [False, True])
def test_reruns_give_one_result(project, launcher):
    project.autoload_plugins()
    project.write(test_a="def test_a(): assert 0")
    if launcher:  # It does not load the plugin on this side.
        result = project.remotegpu("run", *LOCAL, "--reruns=2", outputs=True)
    else:
        result = project.local("--reruns=2")
    assert (result.code, result.totals) == (1, {"failed": 1}), result
    assert "1 failed, 2 rerun" in result.output
    assert result.cases == [("test_a", "test_a", [("Failure", "assert 0")])]


def test_a_failure_with_a_teardown_error_is_one_case(project):
    project.write(test_a="def test_a(request):\n request.addfinalizer(lambda: 1 / 0)\n assert 0")
    result = project.local()
    ((_, _, results),) = result.cases
    assert [kind for kind, _ in results] == ["Failure", "Error"]
    assert result.suite.tests == 1
    assert "1 failed, 1 error" in result.output


def test_the_launcher_covers_configs_that_cannot_load_here(project):
    log = project.base / "imports"
    project.write(
        {
            "pytest.ini": """
                [pytest]
                addopts = -p project_plugin -v --remote-gpu-provider=local
                filterwarnings =
                    error
                    ignore::library.Harmless
            """
        },
        project_plugin="import library",
        library=f"""
        import os
        with open({str(log)!r}, "a") as log: log.write(f"{{os.getpid()}} ")
        class Harmless(Warning): pass
        """,
        test_a="""
        import warnings, library
        def test_ignored(): warnings.warn("", library.Harmless)
        def test_error(): warnings.warn("loud")
        """,
    )
    run = project.spawn("remotegpu", "run", env={"PYTHONPATH": str(project.path)})
    result = run.finish()
    assert (result.code, result.totals) == (1, {"passed": 1, "failed": 1}), result
    assert "test_a.py::test_ignored PASSED" in result.output
    assert str(run.process.pid) not in log.read_text().split()


def test_the_launcher_refuses_an_open_quote(project):
    assert project.remotegpu("run", *LOCAL, env={"PYTEST_ADDOPTS": "-k 'a"}).code == 4
    project.write({"pytest.ini": "[pytest]\naddopts = -k 'a"})
    assert project.remotegpu("run", *LOCAL).code == 4


SESSION_HOOKS = {
    "no_items": "def pytest_collection_modifyitems(items): items or pytest.exit('none', 0)",
    "first_item": "def pytest_collection_finish(session): session.items[0]",
    "gate": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            yield
            session.testsfailed += 1
            return True
    """,
    "should_fail": "def pytest_runtest_call(item): item.session.shouldfail = 'too slow'",
    "twice": """
        from _pytest.runner import runtestprotocol
        def pytest_runtest_protocol(item, nextitem):
            for os.environ["FAIL"] in ("yes", ""):
                runtestprotocol(item, nextitem=nextitem)
            return True
    """,
    "own_word": """
        from _pytest.runner import runtestprotocol
        def pytest_runtest_protocol(item, nextitem):
            report = runtestprotocol(item, log=False, nextitem=nextitem)[1]
            report.outcome = "retried"
            item.ihook.pytest_runtest_logreport(report=report)
    """,
    "mocks": """
        from unittest import mock
        @pytest.fixture(scope="session", autouse=True)
        def mocks():
            with mock.patch("os.getpid"), mock.patch("json.dumps"), mock.patch("json.loads"):
                yield
    """,
}


@pytest.mark.parametrize("name", SESSION_HOOKS)
def test_unusual_hooks_give_the_same_exit_code(project, name):
    project.write(
        conftest="import os, pytest\n" + textwrap.dedent(SESSION_HOOKS[name]),
        test_a="import os\ndef test_a(): assert not os.getenv('FAIL')\ndef test_b(): pass",
        test_empty="",
    )
    plain, remote = project.pytest(), project.local()
    assert (remote.code, bool(remote.report["tests"])) == (plain.code, True), remote


def test_a_conftest_in_one_folder_marks_the_tests_of_another(project):
    mark = "def pytest_collection_modifyitems(items): [i.add_marker('gpu') for i in items]"
    project.write({"pytest.ini": "[pytest]\nmarkers = gpu", "a/conftest.py": mark})
    project.write({"*b/test_b.py": "def test_b(): assert 0", "test_c.py": "def test_c(): pass"})
    assert assert_same(project, "-m", "gpu").totals == {"failed": 1, "passed": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--stepwise", "--fixtures-per-test", "--markers", "--setup-only", "--setup-plan"]
)
def test_an_option_that_cannot_work_is_refused(project, option):
    project.write(test_a="def test_a(): pass")
    result = project.local(option)
    assert (result.code, f"{option} cannot work with" in result.output) == (4, True), result


@pytest.mark.slow
def test_new_first_says_that_it_has_no_effect(project):
    project.write(test_a="def test_a(): pass")
    result = project.local("--nf")
    assert (result.code, "--nf has no effect" in result.output) == (0, True), result


def test_quiet_setups_and_teardowns_are_kept_where_pytest_shows_them(project):
    project.write(
        test_it="""
        import pytest
        @pytest.fixture
        def talks(): yield; print("said in teardown")
        def test_a(talks): assert False
        def test_b(): pass
        """
    )
    assert "said in teardown" in assert_same(project).output
    rows = re.findall(r"s (\w+) +test_it.py::test_b", project.local("--durations=0", "-vv").output)
    assert sorted(rows) == ["call", "setup", "teardown"]
