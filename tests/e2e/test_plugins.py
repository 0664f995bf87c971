"""Real plugins, whose work is divided between two processes."""

import html
import json
import re
from importlib import metadata

import pytest

from scripts.compare_suites import outcomes
from scripts.plugins import PLUGINS
from tests.e2e.suites import passing, tally
from tests.e2e.test_gpu_sharing import meeting
from tests.e2e.test_several_workers import TWO_SHARDS, TWO_WORKERS, until_shared
from tests.simulators.vast import Image

slow = pytest.mark.slow
# The pytest-benchmark that suits pytest 8.0 opens, and so empties, its file as options are parsed.
BENCHMARK_OPENS_EARLY = pytest.version_tuple < (8, 1)


@pytest.fixture
def image(images):
    plugins = ("pytest-benchmark", "allure-pytest", "pytest-bdd")
    return Image(images, packages=("pytest", "pip", "setuptools", *plugins))


def load(*distributions):
    """The arguments that load these plugins, and no others."""
    entries = (e for name in distributions for e in metadata.distribution(name).entry_points)
    return [f"-p{entry.module}" for entry in entries if entry.group == "pytest11"]


def two_processes(project):
    """Source for a conftest: no test begins before a second process has one too."""
    folder = project.base / "processes"
    folder.mkdir()
    return f"""
import os, time
def pytest_runtest_logstart():
    open({str(folder)!r} + f"/{{os.getpid()}}", "w").close()
    while "PYTEST_XDIST_WORKER" in os.environ and len(os.listdir({str(folder)!r})) < 2:
        time.sleep(0.02)
"""


def as_in_plain_pytest(project, run, name, *needs):
    plugin = PLUGINS[name]
    project.write({**plugin.files, "conftest.py": two_processes(project)})
    project.commit()
    args = (*load(name, *needs), *plugin.args)
    result = run(*args, *TWO_WORKERS)
    output = plugin.output(project.path, result.output)
    project.git("clean", "-fdxq")
    # Hypothesis would draw on the constants of this plugin, which is installed as editable.
    project.load = []
    plain = project.pytest(*args)
    assert (result.code, outcomes(result)) == (plain.code, outcomes(plain)), result
    assert output == plugin.output(project.path, plain.output), result
    assert output
    return result


@pytest.mark.parametrize(
    "name",
    ["pytest-benchmark", *(pytest.param(n, marks=slow) for n in ("pytest-bdd", "allure-pytest"))],
)
def test_an_output_file_is_the_one_that_plain_pytest_writes(project, remote, name):
    result = as_in_plain_pytest(project, remote, name)
    assert "merged from 2 parts" in result.output
    assert "remotegpu-output" not in result.output


@slow
@pytest.mark.parametrize(
    "names", ["pytest-mpl", "pytest-json-report", "pytest-html pytest-metadata", "hypothesis"]
)
def test_the_output_of(project, names):
    as_in_plain_pytest(project, project.local, *names.split())


@slow
def test_benchmarks_measure_on_several_machines_and_from_addopts(project):
    project.write(PLUGINS["pytest-benchmark"].files)
    ini = "[pytest]\naddopts = --benchmark-json out/all.json\nlog_file = out/tests.log"
    project.write({"pytest.ini": ini}, conftest=two_processes(project) + LOGS_EACH_TEST)
    if BENCHMARK_OPENS_EARLY:
        (project.path / "out").mkdir()
    result = project.local(*load("pytest-benchmark"), TWO_SHARDS)
    names = [f"test_{name}.py::test_it" for name in "abc"]
    written = json.loads((project.path / "out/all.json").read_text())["benchmarks"]
    assert [each["fullname"] for each in written] == names, result
    assert all(test["numbers"]["benchmark min (s)"] > 0 for test in result.report["tests"])
    assert sorted(re.findall(r"ran (\S+)", (project.path / "out/tests.log").read_text())) == names


LOGS_EACH_TEST = """
import logging
def pytest_runtest_call(item): logging.error("ran %s", item.nodeid)
"""


def test_a_crash_keeps_the_log_but_leaves_no_benchmark_file(project):
    project.write(
        {"all.json": "of an earlier run"},
        conftest=LOGS_EACH_TEST,
        test_a="""
        import os
        def test_before(benchmark): benchmark.pedantic(int)
        def test_crashes(): os._exit(1)
        def test_after(benchmark): benchmark.pedantic(int)
        """,
    )
    result = project.local(*load("pytest-benchmark"), "--benchmark-json=all.json", "--log-file=log")
    assert "all.json was not written: a test process on m0 died" in result.output, result
    assert not (project.path / "all.json").exists()
    kept = project.path / "remote-gpu-artifacts/parts/all.json"
    assert "test_after" in (kept / "partial.all.json").read_text()
    earlier = "" if BENCHMARK_OPENS_EARLY else "of an earlier run"
    assert (kept / "earlier.all.json").read_text() == earlier
    logged = re.findall("::test_(.*)", (project.path / "log").read_text())
    assert logged == ["before", "crashes", "after"]


WRITES_A_LIST = """
seen = []
def pytest_addoption(parser): parser.addoption("--list")
def pytest_runtest_call(item): seen.append(item.nodeid)
def pytest_unconfigure(config): open(config.option.list, "w").write("\\n".join(seen))
"""


def test_the_file_of_an_unknown_option_comes_back_whole(project, remote):
    project.write(passing(3), conftest=WRITES_A_LIST)
    result = remote("--list", "lists/seen.txt", TWO_SHARDS, "--remote-gpu-workers=2")
    assert "--list seems to write lists/seen.txt, so one worker" in result.output, result
    assert (project.path / "lists/seen.txt").read_text().split() == list(result.outcomes)
    assert result.totals == {"passed": 6}


@slow
def test_an_unknown_file_comes_back_again_over_the_logs_link(project, sim):
    project.write(passing(2), conftest=WRITES_A_LIST)
    project.push()
    for selected in ("test_00.py", "test_01.py"):
        result = project.pytest("--remote-gpu", "--remote-gpu-link=logs", "--list=a.txt", selected)
        assert (project.path / "a.txt").read_text().startswith(selected), result


@slow
def test_an_unknown_file_of_several_processes_is_kept_in_parts(project):
    project.write(passing(2), conftest=WRITES_A_LIST)
    result = project.local("--list=seen.txt", "--remote-gpu-isolate=file")
    assert "seen.txt was not written: 2 processes wrote it" in result.output, result
    assert not (project.path / "seen.txt").exists()
    parts = project.path.glob("remote-gpu-artifacts/parts/seen.txt/*-m0.seen.txt")
    assert sorted(name for part in parts for name in part.read_text().split()) == sorted(
        result.outcomes
    )


@slow
def test_a_file_past_the_limit_costs_no_machine(project, sim):
    test = "import logging, os\ndef test_it(): logging.error(os.urandom(8 << 20).hex())"
    project.write(test_a=test)
    project.push()
    result = project.pytest("--remote-gpu", "--remote-gpu-link=logs", "--log-file=log")
    assert (result.code, len(sim.instances)) == (0, 1), result
    assert "log was not written: it is past the size limit" in result.output
    assert not (project.path / "log").exists()


def test_markup_from_a_machine_stays_text_in_the_html_report(project):
    project.write(
        test_a="""
        import pytest
        from pytest_html import extras as make
        @pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>"])
        def test_it(extras, json_metadata, name):
            extras += [make.html("<script>1</script>"), make.text(">>> 1", name), make.json([1])]
            json_metadata["shape"] = {"rows": [1, None]}
        """
    )
    plugins = load("pytest-html", "pytest-metadata", "pytest-json-report")
    result = project.local(*plugins, "--html=report.html", "--json-report")
    assert result.code == 0, result
    page = (project.path / "report.html").read_text()
    tests = json.loads(html.unescape(re.search('data-jsonblob="([^"]*)"', page)[1]))["tests"]
    ((row,),) = tests.values()
    markup, text, data = (extra["content"] for extra in row["extras"])
    assert markup == "<pre>&lt;script&gt;1&lt;/script&gt;</pre>"
    assert [(project.path / name).read_text() for name in (text, data)] == [">>> 1", "[1]"]
    assert not text.endswith(".txt")
    assert "".join(row["resultsTableRow"]).count("&lt;img") == 2
    (test,) = json.loads((project.path / ".report.json").read_text())["tests"]
    assert test["metadata"] == {"shape": {"rows": [1, None]}}


SNAPSHOTS = "(n, snapshot):\n    assert n == snapshot"


def test_syrupy_finds_no_unused_snapshot_in_a_file_that_is_split(project):
    source = until_shared(project).replace("(n):", SNAPSHOTS)
    project.write(test_a=source.replace("0.3 *", "0 *"))
    assert project.pytest(*load("syrupy"), "--snapshot-update").code == 0
    project.write(test_a=source)
    for noted in (project.base / "sharing").iterdir():
        noted.unlink()
    result = project.local(*load("syrupy"), *TWO_WORKERS)
    assert (result.code, result.totals) == (0, {"passed": 200}), result
    assert len(list((project.base / "sharing").iterdir())) > 1


def test_syrupy_deletes_no_snapshot_of_another_worker(project):
    source = "def test_it(snapshot):\n    assert 1 == snapshot\n    {}"
    project.write(test_a=source.format(""), test_b=source.format(""))
    assert project.pytest(*load("syrupy"), "--snapshot-update").code == 0
    before = {path: path.read_text() for path in project.path.glob("__snapshots__/*.ambr")}
    together = source.format(meeting(project.base, "both"))
    project.write(test_a=together, test_b=together)
    result = project.local(*load("syrupy"), "--snapshot-update", *TWO_WORKERS)
    assert (result.code, result.totals, len(before)) == (0, {"passed": 2}, 2), result
    assert {path: path.read_text() for path in before} == before


@slow
def test_syrupy_deletes_no_snapshot_when_a_lone_process_is_replaced(project):
    crash = "    if n == 1 and 'REMOTE_GPU_WORKER' in os.environ: os._exit(1)\n"
    head = f"import os, pytest\n@pytest.mark.parametrize('n', range(4))\ndef test_it{SNAPSHOTS}\n"
    project.write(test_a=head + crash)
    project.pytest(*load("syrupy"), "--snapshot-update")
    before = (snapshots := project.path / "__snapshots__/test_a.ambr").read_text()
    result = project.local(*load("syrupy"), "--snapshot-update", "--remote-gpu-shards=1")
    assert result.totals == {"passed": 3, "failed": 1}, result
    assert snapshots.read_text() == before


@slow
def test_syrupy_still_finds_an_unused_snapshot_with_one_worker(project):
    project.write(test_a="".join(f"def test_{n}(snapshot): assert 1 == snapshot\n" for n in "ab"))
    project.pytest(*load("syrupy"), "--snapshot-update")
    project.write(test_a="def test_a(snapshot): assert 1 == snapshot")
    result = project.local(*load("syrupy"), "--remote-gpu-shards=1")
    assert (result.code, "1 snapshot unused" in result.output) == (1, True), result


@slow
def test_two_summaries_of_syrupy_do_not_read_as_one(project):
    test = "def test_it(snapshot): assert 1 == snapshot"
    project.write(test_a=test, test_b=test)
    apart = ("--remote-gpu-shards=1", "--remote-gpu-isolate=file")
    result = project.local(*load("syrupy"), "--snapshot-update", *apart)
    assert re.search("(?s)from each of 2 processes on m0.*1 snapshot gen", result.output), result


@slow
def test_a_process_for_each_file_finds_only_the_unused_snapshots(project):
    test = "def test_it(snapshot): assert 1 == snapshot\n"
    project.write(test_a=test, test_b=test + test.replace("test_it", "test_gone"))
    project.pytest(*load("syrupy"), "--snapshot-update")
    apart = (*load("syrupy"), "--remote-gpu-shards=1", "--remote-gpu-isolate=file")
    assert (result := project.local(*apart)).code == 0, result
    project.write(test_b=test)
    result = project.local(*apart)
    assert (result.code, re.findall(r"(\d+) snapshots? unused", result.output)) == (1, ["1"])


@pytest.mark.parametrize(
    ("args", "shown"),
    [((), None), (("-d", "--tx=popen"), None), (("-n1",), 0)],
    ids=["unused", "tx", "n"],
)
def test_xdist_starts_no_worker_and_shows_a_number_only_under_n(project, args, shown):
    project.write(
        test_a=f"def test_a(request): assert request.config.option.numprocesses == {shown}"
    )
    result = project.local(*load("pytest-xdist"), *args)
    assert (result.code, result.totals) == (0, {"passed": 1}), result
    assert "1 worker [" not in result.output


@slow
def test_pytest_split_divides_the_whole_suite(project):
    project.write(passing(4, 1))
    result = project.local(*load("pytest-split"), "--splits=2", "--group=2", *TWO_WORKERS)
    assert list(result.outcomes) == ["test_02.py::test_0", "test_03.py::test_0"], result


@slow
@pytest.mark.parametrize("args", [TWO_WORKERS, ("--remote-gpu-shards=1", "-n2")])
def test_workers_take_different_ports(project, args):
    source, notes = tally(project)
    test = f"{source}def test_it(worker_id): note(8000 + int(worker_id[2:]))"
    project.write(conftest=two_processes(project), test_a=test, test_b=test)
    result = project.local("-pxdist.plugin", *args)
    assert (result.code, sorted(notes())) == (0, ["8000", "8001"]), result


def test_a_crash_under_pytest_forked_costs_no_machine(project):
    tests = (
        "import os\ndef test_a(): pass\ndef test_b(): os.kill(os.getpid(), 11)\ndef test_c(): pass"
    )
    project.write(test_a=tests)
    result = project.local(*load("pytest-forked"), "--forked", "--remote-gpu-shards=1")
    # On pytest 9.2, pytest-forked 1.7 fails the other two as well.
    plain = project.pytest(*load("pytest-forked"), "--forked")
    assert (result.code, result.text.splitlines()[-1]) == (1, plain.text.splitlines()[-1]), result
    assert (len(result.outcomes), len(result.report["machines"])) == (3, 1)
    assert outcomes(result) == outcomes(plain)
    assert "CRASHED with signal 11" in result.output


@pytest.mark.parametrize("is_local", [True, pytest.param(False, marks=slow)])
def test_pytest_randomly_prints_one_seed_that_reproduces_the_run(project, is_local):
    source, notes = tally(project)
    test = f"import random\n{source}def test_it(): note((__name__, random.random()))"
    project.write(conftest=two_processes(project), test_a=test, test_b=test)
    plugin = load("pytest-randomly")
    if is_local:
        result = project.local(*plugin, *TWO_WORKERS)
    else:
        result = project.remotegpu("run", "--remote-gpu-provider=local", *plugin, *TWO_WORKERS)
    seeds = re.findall(r"--randomly-seed=\d+", result.output)
    assert len(seeds) == 1, result
    project.pytest(*plugin, *seeds)
    assert sorted(notes()[:2]) == sorted(notes()[2:])


@slow
def test_the_ids_of_a_module_outside_the_rootdir_are_unchanged(project):
    (project.base / "site").mkdir()
    (project.base / "site/far.py").write_text("def test_it(): pass\ndef test_fails(): assert 0")
    project.write({"pytest.ini": "[pytest]"})
    args, env = ("--pyargs", "far"), {"PYTHONPATH": str(project.base / "site")}
    result = project.local(*args, env=env)
    listed = project.pytest(*args, "--collect-only", "-q", env=env).output.splitlines()[:2]
    assert list(result.outcomes) == listed, result
    assert result.cases == project.pytest(*args, env=env).cases


def test_pytest_django_imports_the_settings_only_on_the_machine(project):
    source, notes = tally(project)
    stand_in = """
    def pytest_addoption(parser): parser.addoption("--ds")
    def pytest_load_initial_conftests(): __import__("settings")
    def pytest_configure(config): __import__(config.option.ds)
    """
    settings = f"import os\n{source}note('REMOTE_GPU_SHARD' in os.environ)"
    project.write({"../site/django.py": stand_in, "../site/settings.py": settings, **passing(1)})
    env = {"PYTHONPATH": str(project.base / "site")}
    result = project.local("-pdjango", "--ds", "settings", env=env)
    assert (result.code, set(notes())) == (0, {"True"}), result


def test_each_annotation_comes_once(project):
    project.write(test_a="def test_a(): assert 0\ndef test_b(): assert 0")
    plugin = load("pytest-github-actions-annotate-failures")
    result = project.local(*plugin, env={"GITHUB_ACTIONS": "true"})
    lines = re.findall(r": ?:error file=test_a.py,line=(\d)", result.output)
    assert lines == ["1", "2"], result
