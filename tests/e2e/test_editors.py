"""What the editors' plugins see, beside what they see in plain pytest."""

import json
import re

import pytest

from tests.harness import LOCAL, LOGS, SSH

# Reads what VS Code's plugin reads, in the same hooks. That plugin is on no package index.
VS_CODE = """
import inspect, json, os, pytest

paths, results, errors = {}, {}, []

def pytest_addoption(parser):
    parser.addoption("--seen")
    parser.addini("explorer_colour", "")

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    paths[item.nodeid] = str(item.path)
    return (yield)

@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report):
    if report.when == "call" or (report.when == "setup" and report.skipped):
        results.setdefault(report.nodeid, [paths[report.nodeid], report.outcome])
    return (yield)

def pytest_exception_interact(node, call, report):
    errors.append(call.excinfo.exconly())
    results.setdefault(node.nodeid, [str(node.path), call.excinfo.typename == "AssertionError"])

def parents(node):
    if isinstance(node, pytest.Class):
        line = inspect.getsourcelines(node.obj)[1]
        return [*parents(node.parent), [node.nodeid, node.name, line]]
    return [str(node.path), isinstance(node, pytest.File)]

def pytest_sessionfinish(session):
    tree = [
        [each.nodeid, each.name, each.location[1], parents(each.parent)]
        + ([each.originalname] if hasattr(each, "callspec") else [])
        for each in session.items
    ]
    with open(session.config.option.seen, "w") as file:
        json.dump({"tree": tree, "results": results, "errors": errors}, file)
"""
SUITE = {
    "lib.py": "SIZES = ['a::b', 'c[1]']",
    "tests/base.py": "class Base:\n    def test_inherited(self): pass",
    "tests/test_a.py": """
        import pytest
        import lib
        from base import Base

        @pytest.fixture
        def broken(): raise RuntimeError("no device")

        def test_pass(): print("hello")
        def test_fail(): raise ValueError("no")
        def test_setup(broken): pass
        @pytest.mark.skip(reason="later")
        def test_skip(): pass

        @pytest.mark.filterwarnings("ignore")
        class TestOuter(Base):
            class TestInner:
                @pytest.mark.parametrize("size", lib.SIZES)
                def test_size(self, size): pass
    """,
}
REMEMBERED = "No test file has changed, so this is the collection of"


@pytest.fixture
def vs_code(project):
    """Its plugin is outside the project, and no machine has it."""
    project.write(SUITE)
    (project.base / "vscode_pytest.py").write_text(VS_CODE)

    def run(*args):
        seen = project.base / "seen.json"
        seen.unlink(missing_ok=True)
        options = (
            *project.load,
            "-p",
            "vscode_pytest",
            "--seen",
            seen,
            f"--rootdir={project.path}",
        )
        command = ("python", "-m", "pytest", *options, *args)
        result = project.spawn(*command, env={"PYTHONPATH": str(project.base)}).finish()
        result.seen = json.loads(seen.read_text()) if seen.exists() else None
        return result

    return run


def test_vs_code_sees_a_plain_run(project, sim, vs_code):
    project.write({"pytest.ini": "[pytest]\naddopts = --strict-config\nexplorer_colour = red"})
    plain, remote = vs_code().seen, vs_code(*SSH, "--remote-gpu-reruns=1", "--remote-gpu-detach")
    assert len(plain["results"]) == 7
    assert (remote.seen["tree"], remote.seen["results"]) == (plain["tree"], plain["results"]), (
        remote
    )
    assert not any("vscode" in arg or "seen" in arg for arg in remote.report["job"]["args"])


def test_discovery_rents_again_only_when_a_test_file_has_changed(project, sim, vs_code):
    first = vs_code(*SSH, "--collect-only")
    project.write(lib=SUITE["lib.py"] + " # edited")
    again = vs_code(*SSH, "--collect-only")
    assert (again.code, again.seen, len(sim.instances)) == (0, first.seen, 1), again
    assert (REMEMBERED in first.output, REMEMBERED in again.output) == (False, True)
    project.write({"tests/test_b.py": "def test_new(): pass"})
    changed = vs_code(*SSH, "--collect-only")
    assert (len(changed.seen["tree"]), len(sim.instances), sim.billing()) == (8, 2, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "args"),
    [
        ({"tests/base.py": SUITE["tests/base.py"] + "\n    def test_more(self): pass"}, ()),
        ({"conftest.py": "collect_ignore = []"}, ()),
        ({}, ("-k", "pass")),
        ({}, ("--remote-gpu-env=A=1",)),
        ({}, ("--cache-clear",)),
    ],
)
def test_what_else_makes_discovery_collect_again(project, vs_code, files, args):
    vs_code(*LOCAL, "--collect-only")
    project.write(files)
    again = vs_code(*LOCAL, "--collect-only", *args)
    assert (again.code, REMEMBERED in again.output) == (0, False), again


@pytest.mark.slow
def test_an_error_of_collection_is_remembered_until_any_file_changes(project, vs_code):
    project.write(lib="raise OSError('broken')")
    first, again = (vs_code(*LOCAL, "--collect-only", "--junitxml=out.xml") for _ in range(2))
    assert (again.code, again.seen, REMEMBERED in again.output) == (2, first.seen, True), again
    assert "broken" in again.seen["errors"][0]
    project.write(SUITE)
    assert vs_code(*LOCAL, "--collect-only", "--junitxml=out.xml").code == 0


@pytest.mark.slow
def test_a_failed_set_up_is_the_error_of_each_test_and_is_not_remembered(project, vs_code):
    failing = (*LOCAL, "--remote-gpu-build=false")
    run = vs_code(*failing, f"{project.path}/tests/test_a.py::test_pass")
    assert (run.code, list(run.seen["results"])) == (3, ["tests/test_a.py::test_pass"]), run
    for _ in range(2):
        discovery = vs_code(*failing, "--collect-only")
        assert (discovery.code, REMEMBERED in discovery.output) == (3, False), discovery
        assert discovery.seen["errors"] == ["RemoteError: not run: `build` failed on m0"]


def service_messages(result):
    found = re.findall(r"##teamcity\[.*", result.output)
    return [re.sub(r" (timestamp|duration)='[^']*'", "", each) for each in found]


def test_pycharm_sees_a_plain_run(project):
    project.write(SUITE)
    options = ("-p", "teamcity.pytest_plugin", "--jb-swapdiff", "--no-header", "--no-summary", "-q")

    def run(*args):
        command = ("python", "-m", "pytest", *project.load, *options, *args)
        return project.spawn(*command, env={"TEAMCITY_VERSION": "LOCAL"}).finish()

    plain, remote = run(), run(*LOCAL)
    assert sum("testFinished" in each for each in service_messages(plain)) == 7
    assert (remote.code, service_messages(remote)) == (1, service_messages(plain))
    assert (
        "the compiler is missing"
        in run(*LOCAL, "--remote-gpu-build=echo the compiler is missing; false").output
    )


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [False, True], ids=["pytest", "remotegpu run"])
def test_a_plugin_in_addopts_runs_only_here(project, sim, launcher):
    log = project.base / "log"
    (project.base / "mine.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--tone')\n"
        f"def pytest_runtest_logfinish(nodeid): open({str(log)!r}, 'a').write(nodeid)\n"
    )
    config = "[pytest]\naddopts = -p mine --tone loud"
    project.write({"pytest.ini": config}, test_a="def test_a(): pass")
    project.push()
    start = ("remotegpu", "run") if launcher else ("pytest", *project.load)
    command = (*start, *LOGS, "--remote-gpu-local-plugins=mine")
    result = project.spawn(*command, env={"PYTHONPATH": str(project.base)}).finish()
    assert (result.code, log.read_text()) == (0, "test_a.py::test_a"), result


def test_what_cannot_work_is_refused(project, vs_code):
    assert "a matrix has several" in vs_code(*LOCAL, "--remote-gpu-matrix=T4,L4").output
    assert "no run can do without" in project.local("--remote-gpu-local-plugins=terminal").output
