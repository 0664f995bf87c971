"""Hooks, plugins and tests see the whole suite, and a process is replaced only for a reason."""

import resource
import subprocess
import sys

import pytest

from tests.e2e.suites import passing, tally
from tests.harness import LOCAL, SCRIPTS

FILE, TWO = "--remote-gpu-isolate=file", "--remote-gpu-shards=2"
LISTED = {
    "conftest.py": """
        import pytest
        class Listed(pytest.File):
            def collect(self):
                for name in self.path.read_text().split():
                    yield pytest.Module.from_parent(self, path=self.path.with_name(name))
        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".list": return Listed.from_parent(parent, path=file_path)
        """,
    "all.list": "good.py bad.py",
    "good.py": "def test_good(): pass",
    "bad.py": "def test_bad(): assert 0",
}
NO_SKIPS = """
    def pytest_sessionfinish(session):
        if session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped"):
            print("no skips allowed")
            session.exitstatus = 1
    """
FORKS = """
    import os, sys
    def test_forks():
        if not (pid := os.fork()): {}
        assert os.waitpid(pid, 0)[1] == 0
    """
EXITS_AT_TEARDOWN = """
    import pytest
    @pytest.fixture(scope="session", autouse=True)
    def server(): yield; pytest.exit("done", {})
    """
ONE_FAILS = {**passing(1), "test_z.py": "def test_z(): assert 0"}
# Each has a hook or a test that a process for each file used to fool.
PROJECTS = {
    "a collector of modules": LISTED,
    "empties and raises": {
        **passing(2),
        "conftest.py": "def pytest_collection_modifyitems(items):\n if items: items.clear(); 1 / 0",
    },
    "a loop that exits": {
        **passing(2),
        "conftest.py": "import pytest\ndef pytest_runtestloop(): pytest.exit('why', 1)",
    },
    "no skips": {
        **passing(1),
        "conftest.py": NO_SKIPS,
        "test_skips.py": "import pytest; pytest.importorskip('no_such_module')",
    },
    "a hook passes it": {
        **ONE_FAILS,
        "conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 0",
    },
    "exit 0 at teardown": {**ONE_FAILS, "conftest.py": EXITS_AT_TEARDOWN.format(0)},
    "exit 6 at teardown": {**ONE_FAILS, "conftest.py": EXITS_AT_TEARDOWN.format(6)},
    "a child fails": {"test_a.py": FORKS.format("assert 0")},
    "a child exits": {"test_a.py": FORKS.format("sys.exit(3)")},
}


@pytest.mark.parametrize("mode", [FILE, pytest.param(TWO, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROJECTS)
def test_as_in_plain_pytest_however_it_is_divided(project, name, mode):
    project.write(PROJECTS[name])
    plain, result = project.pytest(), project.local(mode)
    assert result.code == plain.code, result
    if plain.code != 3:
        assert [case[:2] for case in result.cases] == [case[:2] for case in plain.cases]
    assert name != "no skips" or "error" not in result.totals


REGISTERS = "import shared\nshared.NAMES.append('conv')\ndef test_it(): pass"
REFUSES_TWINS = """
    import pytest
    def pytest_collection_modifyitems(items):
        if len({item.name for item in items}) < len(items): raise pytest.UsageError("twins")
    """
# Only a process that collects the whole suite finds these faults. Each has its exit code.
ACROSS_FILES = {
    "a name that two imports register": (
        {
            "shared.py": "NAMES = []",
            "test_a.py": REGISTERS,
            "test_b.py": REGISTERS,
            "test_c.py": "from shared import NAMES\ndef test(): assert len({*NAMES}) == len(NAMES)",
        },
        1,
    ),
    "a hook that refuses twins": ({**passing(2), "conftest.py": REFUSES_TWINS}, 4),
}


@pytest.mark.parametrize("name", ACROSS_FILES)
def test_each_shard_sees_what_spans_files(project, name):
    files, code = ACROSS_FILES[name]
    project.write(files)
    plain, result = project.pytest(), project.local(TWO)
    assert (plain.code, result.code, result.cases) == (code, code, plain.cases), result


def test_hooks_see_the_arguments_and_all_the_tests(project, remote):
    source, notes = tally(project)
    conftest = """
def pytest_collection_modifyitems(config, items):
    note([arg for arg in config.invocation_params.args if "junit" not in arg])
    items[:] = items[::2]
def pytest_runtest_protocol(item, nextitem): note((item.nodeid, nextitem and nextitem.nodeid))
def pytest_sessionfinish(session, exitstatus):
    import os
    note((len(session.items), int(exitstatus), os.environ.get("PYTEST_XDIST_WORKER")))
"""
    project.write(passing(3), conftest=source + conftest)
    project.pytest("-k", "test")
    expected = notes()
    assert remote("-k", "test").totals == {"passed": 3}
    assert notes() == expected * 2


def test_two_modules_of_one_name_need_isolation(project):
    project.write({f"{folder}/test_x.py": "def test_x(): pass" for folder in "ab"})
    result = project.local()
    assert (result.code, "import file mismatch" in result.output) == (2, True), result
    assert "isolate=file" in result.output
    assert project.local(FILE).totals == {"passed": 2}


def test_a_test_that_the_projects_loop_leaves_out_is_an_error(project):
    loop = """
    def pytest_runtestloop(session):
        session.config.hook.pytest_runtest_protocol(item=session.items[0], nextitem=None)
        return True
    """
    project.write(passing(1), conftest=loop)
    result = project.local()
    assert (result.code, result.totals) == (3, {"passed": 1, "error": 1}), result
    assert "`pytest_runtestloop` did not run it" in result.output


def test_a_baseline_does_not_excuse_a_hook_that_fails_the_session(project):
    project.write(ONE_FAILS, conftest=NO_SKIPS)
    baseline = f"--remote-gpu-baseline={project.local().folder / 'report.json'}"
    assert project.local(baseline).code == 0
    project.write(test_skips="import pytest\ndef test_skips(): pytest.skip()")
    result = project.local(baseline)
    assert (result.code, "no skips allowed" in result.output) == (1, True), result


def test_a_module_that_hangs_on_import_is_named(project, remote):
    project.write(passing(1), test_hangs="import time\ntime.sleep(1000)")
    result = remote("--remote-gpu-test-timeout=2")
    assert (result.code, result.outcomes) == (2, {"test_hangs.py": "error"}), result
    assert "hit the test-timeout of 2 s" in result.output
    assert 'test_hangs.py", line 2' in result.output


@pytest.mark.slow
def test_an_import_that_is_busy_may_take_longer_than_a_test(project):
    busy = "import time\nwhile time.process_time() < 3: pass\ndef test_a(): pass"
    project.write(test_a=busy)
    assert project.local("--remote-gpu-test-timeout=1").totals == {"passed": 1}


def test_the_rest_runs_after_a_crash_on_import_if_asked_to(project):
    project.write(passing(2), test_01="import os; os.abort()", test_zz="def test_z(): pass")
    result = project.local("--continue-on-collection-errors")
    assert (result.code, result.totals) == (1, {"passed": 3, "error": 1}), result
    assert result.outcomes["test_01.py"] == "error"


def test_a_process_is_replaced_before_it_outgrows_the_machine(project):
    source, notes = tally(project)
    body = f"""{source}import os, pytest, leak
@pytest.mark.parametrize("n", range(6))
def test_grows(n):
    leak.HELD.append(b"x" * (30 << 20))
    note(f"{{os.getpid()}} {{int(open('/proc/self/statm').read().split()[1]) >> 8}}")
"""
    project.write(leak="HELD = []", test_a=body, test_b=body, test_c=body)

    def limit():
        resource.setrlimit(resource.RLIMIT_RSS, (400 << 20, -1))

    command = [SCRIPTS / "pytest", *project.load, *LOCAL]
    done = subprocess.run(command, cwd=project.path, env=project.environment, preexec_fn=limit)
    processes, megabytes = zip(*map(str.split, notes()), strict=True)
    assert (done.returncode, len(processes)) == (0, 18)
    assert max(map(int, megabytes)) < 400
    assert 1 < len(set(processes)) < 5


def test_openmp_threads_are_never_forked(project, tmp_path):
    library = tmp_path / "site/libsum.so"
    pragma = "#pragma omp parallel num_threads(2) reduction(+:n)"
    code = f"int sum(void) {{ int n = 0;\n{pragma}\nn++; return n; }}"
    module = f"import ctypes\ntotal = ctypes.CDLL({str(library)!r}).sum\ntotal()"
    project.write({"../site/sum.c": code, "../site/threaded.py": module})
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-fopenmp", "-o", library, tmp_path / "site/sum.c"]
    )
    project.write(test_a="import threaded\ndef test_a(): assert threaded.total() == 2")
    args = (FILE, "--remote-gpu-preload=threaded", "--remote-gpu-test-timeout=30")
    assert project.local(*args, env={"PYTHONPATH": str(library.parent)}).totals == {"passed": 1}


NOTES_MAIN = """
import __main__, multiprocessing, sys
def test_main():
    note((__main__.__file__, sys.argv[0]))
    with multiprocessing.get_context("spawn").Pool(1) as pool: assert pool.apply(abs, [-1]) == 1
"""


@pytest.mark.parametrize(
    "command",
    [(sys.executable, "-m", "pytest"), pytest.param((SCRIPTS / "pytest",), marks=pytest.mark.slow)],
    ids=["module", "script"],
)
def test_the_main_module_is_pytests(project, command):
    source, notes = tally(project)
    project.write(test_a=source + NOTES_MAIN)
    for args in ((), LOCAL):
        result = project.spawn(*command, *project.load, *args).finish()
        assert result.code == 0, result
    plain, remote = notes()
    assert remote == plain


def test_without_a_gpu_a_failure_starts_no_garbage_collection(project):
    project.write(
        test_a="""
        import gc
        gc.disable()
        before = None
        def test_fails():
            global before
            before = gc.get_stats()
            assert 0
        def test_next(): assert gc.get_stats() == before
        """
    )
    assert project.local().totals == {"failed": 1, "passed": 1}
