"""What several workers keep together, what they tell plugins, and where machines disagree."""

from collections import Counter
from pathlib import Path

import pytest

from tests.e2e.suites import passing, tally
from tests.simulators.vast import Image

TWO_WORKERS = ("--remote-gpu-shards=1", "--remote-gpu-workers=2")
TWO_SHARDS = "--remote-gpu-shards=2"
# Long enough to be split.
SLOW_CASES = "@pytest.mark.parametrize('n', range(16))\ndef test_slow(n): time.sleep(0.15)\n"


def until_shared(project):
    """Source for 200 cases that are slow until a second process has taken some."""
    folder = project.base / "sharing"
    folder.mkdir()
    return f"""
import os, pytest, time
@pytest.mark.parametrize("n", range(200))
def test_slow(n):
    open({str(folder)!r} + f"/{{os.getpid()}}", "w").close()
    time.sleep(0.3 * (len(os.listdir({str(folder)!r})) < 2))
"""


def test_every_worker_helps_and_sets_up_the_session_once(project, remote):
    source, notes = tally(project)
    conftest = """
@pytest.fixture(scope="session", autouse=True)
def server(worker_id, testrun_uid, request, tmp_path_factory):
    assert worker_id == os.environ["PYTEST_XDIST_WORKER"] == request.config.workerinput["workerid"]
    count, shared = os.environ["PYTEST_XDIST_WORKER_COUNT"], tmp_path_factory.getbasetemp().parent
    note(f"{os.getpid()} {worker_id} {count} {testrun_uid} {shared}")
"""
    project.write(
        conftest=f"import os, pytest\n{source}{conftest}",
        test_a=until_shared(project),
    )
    result = remote(*TWO_WORKERS)
    assert result.totals == {"passed": 200}, result
    processes, names, counts, runs, folders = zip(*map(str.split, notes()), strict=True)
    assert len(processes) == len(set(processes))
    assert (set(names), set(counts)) == ({"gw0", "gw1"}, {"2"})
    assert len(set(runs)) == len(set(folders)) == 1


def test_what_a_conftest_leaves_to_the_controller_is_still_done(project):
    conftest = """
    import pytest, shared
    def pytest_sessionstart(session): shared.READY = not hasattr(session.config, "workerinput")
    def pytest_sessionfinish(session):
        if not hasattr(session.config, "workerinput"): session.exitstatus = 7
    """
    test = "import shared\ndef test_it(): assert shared.READY"
    project.write(conftest=conftest, shared="", test_a=test, test_b=test)
    result = project.local(*TWO_WORKERS)
    assert (result.code, result.totals) == (7, {"passed": 2}), result


def test_no_test_runs_after_a_file_that_comes_later(project):
    project.write(
        shared="",
        test_a=until_shared(project),
        test_z="import shared\ndef test_z(): shared.SPOILT = True",
        conftest="import shared\ndef pytest_runtest_call(): assert not hasattr(shared, 'SPOILT')",
    )
    result = project.local(TWO_SHARDS)
    assert result.totals == {"passed": 201}, result
    assert len({test["machine"] for test in result.report["tests"]}) == 2


def test_one_unstable_id_does_not_make_the_suite_serial(project):
    unstable = "@pytest.mark.parametrize('x', [random.random(), 0])\ndef test_x(x): pass"
    project.write(test_a=f"import pytest, random\n{unstable}{until_shared(project)}")
    result = project.local(TWO_SHARDS)
    assert (result.code, result.totals) == (0, {"passed": 202}), result
    assert len({test["machine"] for test in result.report["tests"]}) == 2
    assert "The ids of test_a.py::test_x differ" in result.output


@pytest.mark.parametrize("dist", ["loadfile", pytest.param("loadscope", marks=pytest.mark.slow)])
def test_dist_keeps_a_long_file_or_class_whole(project, dist):
    source, notes = tally(project)
    body = """
class TestOne:
    @pytest.mark.parametrize("n", range(16))
    def test_slow(self, n): note(os.getpid()); time.sleep(0.15)
"""
    project.write(test_a=f"import os, pytest, time\n{source}{body}")
    assert project.local("-n2", "--dist", dist).totals == {"passed": 16}
    assert len(set(notes())) == 1


def test_a_dependency_at_the_end_of_a_long_file_is_not_skipped(project):
    first = "@pytest.mark.dependency()\ndef test_first(): pass"
    last = "@pytest.mark.dependency(depends=['test_first'])\ndef test_last(): assert 0"
    project.write(test_a=f"import pytest, time\n{first}\n{SLOW_CASES}{last}")
    result = project.local("-p", "pytest_dependency", *TWO_WORKERS)
    assert (result.code, result.totals) == (1, {"passed": 17, "failed": 1}), result


@pytest.fixture
def image(images):
    return Image(images, ("pytest", "pytest-dependency", "pytest-order"))


def test_dependencies_and_order_hold_across_files_and_a_crash(project, remote):
    source, notes = tally(project)
    head, dies = f"import os, pytest\n{source}", "def test_dies(): os._exit(1)"
    project.write(
        {"pytest.ini": "[pytest]\naddopts = -p pytest_dependency -p pytest_order.plugin"},
        test_a=f"{head}@pytest.mark.dependency(name='a')\ndef test_a(): pass\n{dies}",
        test_b=f"{head}@pytest.mark.dependency(depends=['a'], scope='session')\ndef test_b(): pass",
        test_c=f"{head}@pytest.mark.order(2)\ndef test_c(): note(f'c {{os.getpid()}}')",
        test_d=f"{head}@pytest.mark.order(1)\ndef test_d(): note(f'd {{os.getpid()}}')",
    )
    result = remote("--remote-gpu-shards=4")
    assert result.totals == {"passed": 4, "failed": 1}, result
    names, processes = zip(*map(str.split, notes()), strict=True)
    assert (names, len(set(processes))) == (("d", "c"), 1)


@pytest.mark.parametrize("odd_one", ["0", "1"])
def test_a_file_that_only_one_machine_has_is_not_lost(project, remote, odd_one):
    ignore = (
        f"collect_ignore_glob = ['test_gpu*'] * (os.environ['REMOTE_GPU_SHARD'] == {odd_one!r})"
    )
    project.write({f"test_gpu{n}.py": "def test(): assert 0" for n in range(4)})
    project.write(passing(2), conftest=f"import os\n{ignore}")
    result = remote(TWO_SHARDS)
    reported = Counter(outcome for name, outcome in result.outcomes.items() if "gpu" in name)
    # On the logs link a machine cannot take over what the other lacks.
    assert reported == {"failed": 4} or (remote != project.local and reported.total() == 4), result
    assert result.code in (1, 3)
    assert "than an earlier one: test_gpu0.py::test" in result.output


@pytest.mark.parametrize("shard", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_a_list_of_cases_that_is_longer_on_one_machine(project, shard):
    cases = f"range(2 + 2 * (os.environ['REMOTE_GPU_SHARD'] == {shard!r}))"
    test = f"@pytest.mark.parametrize('n', {cases})\ndef test_n(n): assert n < 3"
    project.write(passing(1), test_n=f"import os, pytest\n{test}")
    result = project.local(TWO_SHARDS)
    assert (result.code, result.totals) == (1, {"passed": 5, "failed": 1}), result
    assert "test_n.py::test_n[2], test_n.py::test_n[3]" in result.output


def test_each_summary_says_that_it_is_one_of_several(project):
    summary = "def pytest_terminal_summary(terminalreporter): terminalreporter.line('1 made')"
    slow = "import time\ndef test_it(): time.sleep(1.5)"
    project.write(conftest=summary, test_a=slow, test_b=slow)
    assert "from each of 2 processes on m0" in project.local(*TWO_WORKERS).output


def test_tmp_path_leaves_a_socket_as_much_room_as_in_plain_pytest(project):
    source, notes = tally(project)
    project.write(passing(1), test_a=f"{source}def test_it(tmp_path): note(tmp_path)")
    project.pytest()
    assert project.local(*TWO_WORKERS).code == 0
    plain, divided = notes()
    assert len(divided) <= len(plain)
    assert not Path(divided).parents[1].exists()
